"""The controller is killed: it comes back with its file, without it, or not at all."""

import signal

import pytest

import elf
from support.harness import await_go, await_workers, is_evicted, kill, pause, wait_until
from support.regression import STEPS, assert_close, assert_finished, plain, sizes, train


def steps_of(process):
    return [index for index, _ in process.told("step")]


def kill_the_controller_at(place, step, controller, workers):
    """The workers' scripts pause there."""
    for worker in workers:
        worker.reached(place, step)
    controller.kill()
    for worker in workers:
        worker.resume()


def test_steps_go_on_without_the_controller_and_joins_work_after_its_restart(standing):
    controller, cluster = standing()
    a, b = cluster.start(train, [{("inside", 2): pause, ("after", 12): await_go}] * 2)
    kill_the_controller_at("inside", 2, controller, [a, b])
    a.reached("after", 12)
    controller.start()
    c = cluster.spawn(train)
    assert_finished([a, b, c])
    assert sizes(a) == [2, 3]
    assert not cluster.events("failure", "recovery")


def test_a_recovery_waits_for_the_controller(standing):
    controller, cluster = standing(lease=2)
    a, b = cluster.start(train, [{("after", 2): pause}, {("after", 2): pause, ("inside", 5): kill}])
    kill_the_controller_at("after", 2, controller, [a, b])
    b.exit_code()
    controller.start()
    assert_finished([a])
    assert steps_of(a) == list(range(STEPS))


def test_a_recovery_with_no_controller_ends_in_a_checkpoint_and_the_reason(standing, tmp_path):
    controller, cluster = standing()
    scripts = [{("after", 2): pause}, {("after", 2): pause, ("inside", 5): kill}]
    a, b = cluster.start(train, scripts, checkpoint_dir=tmp_path / "saved", controller_timeout=0.5)
    kill_the_controller_at("after", 2, controller, [a, b])
    assert isinstance(a.error(), elf.ControllerError)
    assert f"no controller answers at {controller.address}" in str(a.error())
    assert_close(elf.load_checkpoint(tmp_path / "saved")["model"], plain(max_steps=5))


def test_a_finish_with_no_controller_ends_in_a_checkpoint_and_no_leader(standing, tmp_path):
    controller, cluster = standing()
    options = {"checkpoint_dir": tmp_path / "saved", "controller_timeout": 0.5}
    workers = cluster.start(train, [{("after", 2): pause}] * 2, **options)
    kill_the_controller_at("after", 2, controller, workers)
    assert all(isinstance(worker.error(), elf.ControllerError) for worker in workers)
    assert_close(elf.load_checkpoint(tmp_path / "saved")["model"], plain())


def test_a_leave_with_no_controller_ends_in_a_checkpoint_at_its_timeout(standing, tmp_path):
    controller, cluster = standing()
    options = {"checkpoint_dir": tmp_path / "saved", "leave_timeout": 0.5, "schedule": {"epochs": None}}
    (a,) = cluster.start(train, [{("after", 2): pause, ("inside", 6): pause}], **options)
    kill_the_controller_at("after", 2, controller, [a])
    a.reached("inside", 6)
    a.signal(signal.SIGTERM)
    assert a.exit_code() == 143
    assert_close(elf.load_checkpoint(tmp_path / "saved")["model"], plain(max_steps=6))


def test_a_worker_that_finds_no_controller_says_where_it_looked(standing):
    controller, cluster = standing()
    controller.kill()
    error = cluster.spawn(train, connect_timeout=0.5).error()
    assert isinstance(error, elf.ControllerError)
    assert controller.address in str(error)


# A lost state file


def lose_the_file(controller):
    controller.kill()
    for path in controller.state.parent.glob(f"{controller.state.name}*"):
        path.unlink()
    controller.start()


def await_eviction(actor, trainer):
    wait_until(lambda: is_evicted(trainer))


@pytest.mark.parametrize("place", ["inside", "after"])
def test_after_a_lost_file_the_workers_go_on_from_their_memory(standing, place):
    controller, cluster = standing()
    workers = cluster.start(train, [{(place, 5): await_eviction, ("after", 8): await_workers(2)}] * 2)
    for worker in workers:
        worker.reached(place, 5)
    lose_the_file(controller)
    assert_finished(workers)
    assert list(range(STEPS)) in map(steps_of, workers)


def test_a_worker_that_was_waiting_for_others_builds_its_group_under_the_new_controller(standing):
    controller, cluster = standing()
    first = cluster.spawn(train, initial_workers=2)
    wait_until(lambda: first.name in cluster.workers())
    lose_the_file(controller)
    wait_until(lambda: first.name in cluster.workers())
    assert_finished([first, cluster.spawn(train, initial_workers=2)])
    assert sizes(first) == [2]
    assert not cluster.events("failure", "recovery")


def test_after_a_lost_file_the_jobs_own_workers_overrule_one_that_began_anew(standing):
    controller, cluster = standing()
    (old,) = cluster.start(train, [{("after", 9): await_eviction, ("after", 12): await_workers(2)}])
    old.reached("after", 9)
    old.signal(signal.SIGSTOP)
    lose_the_file(controller)
    new = cluster.spawn(train, script={("after", 2): await_eviction})
    new.reached("after", 2)
    old.signal(signal.SIGCONT)
    assert_finished([old, new])
    assert steps_of(old) == list(range(STEPS))


def test_after_a_lost_file_and_lost_workers_the_job_resumes_from_its_checkpoint(standing, tmp_path):
    controller, cluster = standing()
    options = {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 5}
    (old,) = cluster.start(train, [{("after", 7): pause}], **options)
    wait_until(lambda: list((tmp_path / "saved").glob("step-*")))
    old.signal(signal.SIGKILL)
    lose_the_file(controller)
    new = cluster.spawn(train, **options)
    assert_finished([new])
    assert steps_of(new) == list(range(5, STEPS))
