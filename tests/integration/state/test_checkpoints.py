"""Durable checkpoints: what they hold, when they are written, and how a job resumes from them."""

import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import elf
from elf._state.checkpoints import Checkpointer
from support.harness import (
    Trap,
    await_workers,
    freeze,
    kill,
    pause,
    prepared,
    protocol_state,
    terminate,
    wait_until,
)
from support.regression import STEPS, assert_close, assert_finished, plain, saved_steps, train

FORMAT_1 = Path(__file__).parents[2] / "data" / "checkpoints-1"
EMBEDDED = {"ELF_CONTROLLER": ""}
LEASE = 2


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "my checkpoints"


def files(folder):
    return sorted(folder.glob("step-*.pt"))


def first_step(process):
    return process.told("step")[0][0]


def await_the_disk(actor, trainer):
    trainer._checkpointer.wait()


def run_until_killed(cluster, folder, step, every):
    """One worker, with no standing controller, that has written each checkpoint that was due when it is killed."""
    script = {("before", index): await_the_disk for index in range(STEPS)} | {("after", step): kill}
    worker = cluster.spawn(train, script=script, env=EMBEDDED, checkpoint_dir=folder, checkpoint_every=every)
    assert worker.exit_code() == -signal.SIGKILL


# Writing


def test_the_newest_three_are_kept_and_the_last_holds_the_final_state(any_cluster, folder):
    script = {("before", index): await_the_disk for index in range(STEPS)}
    workers = any_cluster.start(train, [script] * 3, checkpoint_dir=folder, checkpoint_every=4)
    assert_finished(workers)
    assert saved_steps(folder) == [16, 20, STEPS]
    checkpoint = elf.load_checkpoint(folder)
    assert_close(checkpoint["model"], plain())
    assert all(tensor.device.type == "cpu" for tensor in checkpoint["model"].values())
    assert checkpoint["step"] == checkpoint["state"]["warm_up"]["last_epoch"] == STEPS
    assert checkpoint["optimizer"]["state"][0]["step"] == STEPS
    assert (checkpoint["epoch"], checkpoint["run_id"]) == (3, workers[0].result()["run_id"])


def test_training_goes_on_during_a_write_which_holds_a_snapshot_and_is_invisible_until_whole(cluster, folder):
    script = {("before", 0): Trap(Path, "replace", pause), ("after", 7): freeze_training}
    (a,) = cluster.start(train, [script], checkpoint_dir=folder, checkpoint_every=5)
    a.reached("trap", "replace")
    a.reached("after", 7)
    with pytest.raises(elf.CheckpointError, match="there is no checkpoint"):
        elf.load_checkpoint(folder)
    a.resume()
    wait_until(lambda: files(folder))
    assert_close(elf.load_checkpoint(folder)["model"], plain(max_steps=5))


def freeze_training(actor, trainer):
    wait_until(lambda: False)


def test_a_kill_during_a_write_leaves_the_one_before_and_its_litter_is_cleared(cluster, folder):
    script = {("before", 4): await_the_disk, ("before", 5): Trap(Path, "replace", kill), ("after", 6): freeze_training}
    options = {"env": EMBEDDED, "checkpoint_dir": folder, "checkpoint_every": 3}
    assert cluster.spawn(train, script=script, **options).exit_code() == -signal.SIGKILL
    assert saved_steps(folder) == [3]
    assert list(folder.glob(".*.partial"))
    resumed = cluster.spawn(train, script={("before", index): await_the_disk for index in range(STEPS)}, **options)
    assert_finished([resumed])
    assert first_step(resumed) == 3
    assert not list(folder.glob(".*.partial"))


def fill_the_disk(actor, trainer):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))  # its log still fits


def free_the_disk(actor, trainer):
    await_the_disk(actor, trainer)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.parametrize("width", [16, 1000], ids=["buffered", "in a tensor"])
def test_a_failed_write_is_reported_and_training_goes_on(cluster, folder, width):
    script = {("before", 0): fill_the_disk, ("before", 12): free_the_disk}
    (a,) = cluster.start(train, [script], width=width, checkpoint_dir=folder, checkpoint_every=11)
    assert_finished([a], width=width)
    assert "checkpoint failed, and training goes on" in a.output
    assert "File too large" in a.output
    assert {path.name for path in folder.iterdir()} == {".lock", files(folder)[0].name}
    assert saved_steps(folder) == [STEPS]


def test_another_member_writes_the_final_one_if_the_writer_dies(cluster, folder):
    doomed = {("before", 0): Trap(Path, "replace", kill)}
    a, b = cluster.start(train, [doomed, {("before", 0): Trap(Checkpointer, "ensure", pause)}], checkpoint_dir=folder)
    assert a.exit_code() == -signal.SIGKILL
    b.resume()
    assert_finished([b])
    assert_close(elf.load_checkpoint(folder)["model"], plain())


# Resuming


@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3)])
def test_with_every_worker_killed_new_ones_resume_within_three_leases(make_cluster, device, folder, before, after):
    cluster = make_cluster(device=device, lease=LEASE)
    options = {"checkpoint_dir": folder, "checkpoint_every": 5}
    old = cluster.start(train, [{("before", 6): await_the_disk, ("after", 12): pause}] * before, **options)
    wait_until(lambda: saved_steps(folder) == [5, 10] and cluster.job().step)
    script = {("after", 10): await_workers(after)}
    new = [cluster.spawn(prepared, [wait_for_the_test], train, script=script, **options) for _ in range(after)]
    for worker in new:
        worker.wait_for("ready")
    killed_at = time.time()
    for worker in old:
        worker.signal(signal.SIGKILL)
    for worker in new:
        worker.resume()
    assert_finished(new)
    assert min(map(first_step, new)) == 10
    assert cluster.events("resume")[0].time - killed_at < 3 * LEASE
    assert new[0].result()["run_id"] == files(folder)[0].name.split("-")[2]


def wait_for_the_test(actor):
    torch.zeros(1, device=actor.device)  # a GPU takes seconds to start
    actor.tell("ready")
    pause(actor, None)


def test_the_last_holder_writes_one_before_it_leaves(any_cluster, folder):
    (a,) = any_cluster.start(train, [{("after", 8): terminate}], checkpoint_dir=folder)
    assert a.exit_code() == 143
    assert saved_steps(folder) == [9]
    b = any_cluster.spawn(train, checkpoint_dir=folder)
    assert_finished([b])
    assert first_step(b) == 9


@pytest.mark.parametrize("slow_save", [False, True])
def test_sigterm_to_all_at_once_leaves_a_whole_checkpoint_where_they_stopped(cluster, folder, slow_save):
    stop = {("after", 8): terminate_with_the_others}
    leader = stop | {("before", 6): await_the_disk}
    if slow_save:
        leader |= {("before", 0): Trap(Path, "replace", pause), ("before", 6): await_the_write}
    options = {"checkpoint_dir": folder, "checkpoint_every": 5}
    workers = cluster.start(train, [leader, stop, stop], **options)
    if slow_save:
        workers[0].reached("trap", "replace")
        assert [worker.exit_code() for worker in workers[1:]] == [143, 143]
        workers[0].signal(signal.SIGTERM)  # another does not cut the write short
        workers[0].resume()
    assert [worker.exit_code() for worker in workers] == [143] * 3
    assert saved_steps(folder) == [5, 9]
    assert_close(elf.load_checkpoint(folder)["model"], plain(max_steps=9))
    resumed = cluster.spawn(train, **options)
    assert_finished([resumed])
    assert first_step(resumed) == 9


def await_the_write(actor, trainer):
    wait_until(lambda: list(trainer._checkpointer.folder.glob(".*.partial")))


def terminate_with_the_others(actor, trainer):
    os.kill(os.getpid(), signal.SIGTERM)
    wait_until(lambda: protocol_state(trainer).disband)


@pytest.mark.parametrize("env", [EMBEDDED, {}], ids=["embedded", "standing"])
def test_a_finished_job_goes_on_if_its_epochs_are_raised(cluster, folder, env):
    first = cluster.spawn(train, schedule={"epochs": 2}, env=env, checkpoint_dir=folder)
    assert_finished([first], epochs=2)
    again = cluster.spawn(train, schedule={"epochs": 2}, env=env, checkpoint_dir=folder)
    assert again.exit_code() == 0
    assert not again.told("step")
    raised = cluster.spawn(train, env=env, checkpoint_dir=folder)
    assert_finished([raised])
    assert first_step(raised) == 14
    assert raised.result()["run_id"] == first.result()["run_id"]


def test_the_highest_step_wins_over_the_latest_write(cluster, folder):
    run_until_killed(cluster, folder, step=11, every=5)
    older = files(folder)[0]
    shutil.copy(older, older.with_stem(older.stem + "f"))  # as an evicted worker might publish it, late
    assert elf.load_checkpoint(folder)["step"] == 10


def test_a_damaged_newest_one_gives_a_warning_and_the_one_before(cluster, folder):
    run_until_killed(cluster, folder, step=11, every=5)
    newest = files(folder)[-1]
    os.truncate(newest, newest.stat().st_size // 2)
    resumed = cluster.spawn(train, checkpoint_dir=folder)
    assert_finished([resumed])
    assert first_step(resumed) == 5
    assert "damaged checkpoint" in resumed.output
    assert newest.with_suffix(".damaged").exists()


def test_a_worker_prefers_its_memory_to_what_is_behind_a_damaged_one(make_cluster, folder):
    cluster = make_cluster(lease=LEASE)
    scripts = [{("before", 11): await_the_disk, ("after", 11): kill}, {("inside", 7): freeze}]
    a, b = cluster.start(train, scripts, checkpoint_dir=folder, checkpoint_every=5)
    a.exit_code()
    files(folder)[-1].write_bytes(b"")
    b.signal(signal.SIGCONT)
    assert_finished([b])
    assert [step for step, _ in b.told("step")] == list(range(STEPS))


def test_if_all_are_damaged_the_job_does_not_start_afresh(cluster, folder):
    run_until_killed(cluster, folder, step=6, every=5)
    files(folder)[0].write_bytes(b"not a checkpoint")
    for _ in range(2):
        error = cluster.spawn(train, checkpoint_dir=folder).error()
        assert isinstance(error, elf.CheckpointError)
        assert "is damaged" in str(error)


def test_a_job_whose_folder_is_empty_when_it_must_resume_says_so(make_cluster, folder):
    cluster = make_cluster(lease=LEASE)
    (a,) = cluster.start(train, [{("after", 3): pause}], checkpoint_dir=folder)
    wait_until(lambda: cluster.job().step == 4)
    a.signal(signal.SIGKILL)
    error = cluster.spawn(train, checkpoint_dir=folder).error()
    assert isinstance(error, elf.JobFailed)
    assert "there is no checkpoint" in str(error)


# One job a folder


def test_another_jobs_folder_is_refused_and_left_as_it_was(cluster, folder):
    run_until_killed(cluster, folder, step=6, every=5)
    before = files(folder)
    error = cluster.spawn(train, schedule={"seed": 1}, checkpoint_dir=folder).error()
    assert isinstance(error, elf.Refused)
    assert "one job a folder" in str(error) and "seed is 1 here, but 0" in str(error)
    assert files(folder) == before


def test_of_two_jobs_that_start_in_one_empty_folder_the_second_cannot_write(cluster, folder):
    second = cluster.spawn(train, script={("after", 0): pause}, env=EMBEDDED, checkpoint_dir=folder)
    second.reached("after", 0)
    run_until_killed(cluster, folder, step=6, every=5)
    second.resume()
    assert isinstance(second.error(), elf.CheckpointError)
    assert "one job a folder" in str(second.error())
    assert saved_steps(folder) == [5]


# The format


def test_format_1_always_loads_and_resumes(cluster, folder):
    """Never write this fixture again: it stands for the files that users have."""
    checkpoint = elf.load_checkpoint(FORMAT_1)
    assert checkpoint["step"] == 10
    assert_close(checkpoint["model"], plain(max_steps=10))
    shutil.copytree(FORMAT_1, folder)
    resumed = cluster.spawn(train, checkpoint_dir=folder)
    assert_finished([resumed])
    assert first_step(resumed) == 10
