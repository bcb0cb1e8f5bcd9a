"""What a release stored opens, whole, under today's code."""

import pytest
import torch

import elf
from support.harness import ControllerProcess, wait_until
from support.release_jobs import Job, assert_same, assert_trained_as_plain
from support.release_programs import command, save_objects, train
from support.releases import without_actor


def test_a_checkpoint_resumes(cluster, spawn_released, tmp_path):
    folder = tmp_path / "checkpoints"
    undisturbed = spawn_released(train, tmp_path, founder=True, max_steps=12)
    stopped = spawn_released(train, tmp_path, founder=True, max_steps=6, checkpoint_dir=folder).result()
    checkpoint = elf.load_checkpoint(folder)
    assert (checkpoint["step"], checkpoint["epoch"], checkpoint["run_id"]) == (6, 1, stopped["run_id"])
    assert_same(checkpoint["model"], stopped["weights"])

    resumed = cluster.spawn(without_actor, train, tmp_path, max_steps=12, checkpoint_dir=folder).result()
    assert (resumed["run_id"], resumed["batches"]) == (stopped["run_id"], undisturbed.result()["batches"])
    assert_trained_as_plain(resumed)


def test_a_job_goes_on_from_the_state_file_of_a_killed_controller(make_cluster, spawn_released, tmp_path):
    todays = ControllerProcess(tmp_path, lease=10)
    released = spawn_released(command, "controller", "--listen", todays.address, "--state", todays.state)
    wait_until(lambda: "listening" in released.output or not released.alive, "the release's controller to listen")
    assert released.alive, released.output
    cluster = make_cluster(address=todays.address)
    job = Job(cluster, spawn_released, "old old new new", train).start()
    generation, events = cluster.job().generation, cluster.events()
    released.kill()

    todays.start()
    try:
        assert (cluster.job().generation, list(cluster.workers())) == (generation, ["w1"])
        assert cluster.events() == events
        assert_trained_as_plain(job.finish())
        assert cluster.job().state == "finished"
    finally:
        todays.kill()
        print(f"--- today's controller\n{todays.output}")


@pytest.fixture(scope="module")
def saved(release, tmp_path_factory):
    """A function that loads what the release's `trainer.save` wrote, by its class's name; and the errors' names."""
    folder = tmp_path_factory.mktemp("saved")
    with release.processes(folder) as spawn:
        errors = spawn(save_objects, folder).result()
    return lambda name: torch.load(folder / f"{name}.pt", weights_only=False), errors


def test_a_pickled_state_loads(saved):
    load, _ = saved
    state = load("State")
    assert type(state) is elf.State
    assert_same(state.state_dict(), {"best": 0.25, "weights": torch.arange(3)})


def test_a_pickled_batch_loads(saved):
    load, _ = saved
    batch = load("Batch")
    assert type(batch) is elf.Batch
    assert (batch.should_continue, batch.needs_broadcast, batch.shard_number) == (True, False, 7)


def test_a_pickled_fault_plan_keeps_its_outcomes(saved):
    load, _ = saved
    with elf.Worker(faults=load("FaultPlan")) as worker:
        worker.commit_and_join()
        worker.begin_batch()
        worker.allreduce(torch.ones(1))
        with pytest.raises(elf.CollectiveError):
            worker.allreduce(torch.ones(1))


def test_pickled_errors_load(saved):
    load, names = saved
    assert "ElfError" in names
    for name in names:
        error = load(name)
        assert (type(error), str(error)) == (getattr(elf, name), "the reason")
