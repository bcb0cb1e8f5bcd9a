"""`elf.Worker` refuses bad input with the cause named. These workers live in the test's own process."""

import re
import socket

import numpy as np
import pytest
import torch

import elf
from support.batches import next_batch


@pytest.fixture
def controller():
    with elf.create_controller() as controller:
        yield controller


@pytest.fixture
def worker(controller):
    with elf.Worker(controller) as worker:
        yield worker


def refused(cause, kind=elf.UsageError):
    return pytest.raises(kind, match=re.escape(cause))


@pytest.mark.parametrize("listening", [False, True], ids=["closed port", "silent server"])
def test_no_controller_at_the_address(listening):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        if listening:
            taken.listen()
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with elf.Worker(address, connect_timeout=0.3) as worker, refused(address, elf.ControllerError):
            worker.commit_and_join()


def test_a_port_in_use(controller):
    with refused(f"cannot listen on {controller.address}: the port is in use", elf.ControllerError):
        elf.create_controller(controller.address)


def test_defaults_come_from_the_environment(monkeypatch, cluster):
    monkeypatch.setenv("ELF_CONTROLLER", f" {cluster.address}\n")
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    monkeypatch.setenv("ELF_INITIAL_WORKERS", "two")
    with refused("ELF_INITIAL_WORKERS must be a whole number, 1 or more, not 'two'"):
        elf.Worker()
    monkeypatch.setenv("ELF_INITIAL_WORKERS", " 1 ")
    with elf.Worker() as worker:
        worker.commit_and_join()
        assert cluster.job().name == "77"


def test_calls_out_of_order(worker):
    total, x = worker.add_weight_variable("total"), np.ones(1)
    in_a_batch = [worker.end_batch, worker.barrier, worker.load_checkpoint, lambda: total.execute_async(x)]

    def all_refused(calls, cause):
        for call in calls:
            with refused(cause):
                call()

    all_refused([worker.begin_batch, worker.finish, *in_a_batch], "call commit_and_join() before")
    worker.commit_and_join()
    all_refused([worker.commit_and_join], "can be called once")
    all_refused([lambda: worker.rank, lambda: worker.shards], "is not known before the first begin_batch()")
    all_refused(in_a_batch, "needs an open batch: call begin_batch() first")
    assert worker.begin_batch() == (True, False, 0) and worker.end_batch()
    all_refused(in_a_batch, "needs an open batch")
    assert worker.finish() and worker.finish()
    assert worker.begin_batch() == (False, False, -1)
    worker.close()
    worker.leave()
    all_refused([worker.begin_batch, worker.finish, *in_a_batch], "a worker that is closed")


def test_bad_variables(worker):
    total = worker.add_weight_variable("w")
    for name, kind, cause in [
        ("w", "weight", "the weight variable 'w' was added twice"),
        ("w", "local", "'global' or 'weight', not 'local'"),
        ("", "global", "the variable's name is empty"),
        (1, "global", "must be a string, not 1"),
    ]:
        with refused(cause):
            worker.add_variable(name, kind)
    worker.commit_and_join()
    with refused("add variables before commit_and_join()"):
        worker.add_global_variable("late")
    worker.begin_batch()
    for arguments, cause in [
        ((torch.ones(2), torch.ones(3)), "src is float32[2], but dst is float32[3]"),
        ((torch.ones(2), np.ones(2)), "src is float32[2], but dst is float64[2]"),
        ((np.ones(1), np.frombuffer(bytes(8))), "dst is read-only"),
        ((np.ones(1), None, "later"), "done must be a function"),
    ]:
        with refused(cause):
            total.execute_async(*arguments)
    assert total.execute(np.frombuffer(np.ones(1).tobytes()), torch.zeros(1, dtype=torch.float64)) == 1
    assert worker.end_batch()


def test_a_joiner_that_differs_is_refused_and_the_job_is_undisturbed(controller, worker):
    worker.add_weight_variable("w")
    worker.commit_and_join()
    worker.begin_batch()
    generation = worker.generation
    for variables, options, cause in [
        ([], {}, "the weight variable 'w' is missing here, but present in the job"),
        (["weight", "global"], {}, "the global variable 'w' is present here, but missing in the job"),
        (["weight"], {"shards_per_batch": 4}, "shards_per_batch is 4 here, but one a member in the job"),
    ]:
        with elf.Worker(controller, **options) as joiner, refused(cause, elf.Refused):
            for kind in variables:
                joiner.add_variable("w", kind)
            joiner.commit_and_join()
        next_batch(worker)
    assert (worker.generation, worker.world_size, worker.step) == (generation, 1, 3)


def test_a_done_callback_can_start_an_operation_but_not_wait_for_one(worker):
    total, outcomes = worker.add_weight_variable("total"), []
    worker.commit_and_join()
    worker.begin_batch()

    def done():
        for call in (worker.barrier, worker.end_batch, worker.begin_batch, worker.close):
            with refused("a done callback cannot wait for its worker"):
                call()
        total.execute_async(np.ones(1), done=lambda: outcomes.append("chained"))
        raise ValueError("which is logged, and spoils nothing")

    future = total.execute_async(np.ones(1), done=done)
    assert worker.end_batch()
    assert outcomes == ["chained"] and future.result(0) == 1


@pytest.mark.parametrize("when", ["before joining", "while waiting for others", "as the only member"])
def test_a_leave_with_nobody_to_hand_over_to(controller, when):
    with elf.Worker(controller, initial_workers=2 if when == "while waiting for others" else 1) as worker:
        if when == "before joining":
            worker.leave()
        worker.commit_and_join()
        if when == "as the only member":
            worker.begin_batch()
        worker.leave()
        while worker.begin_batch().should_continue:
            assert when == "as the only member"
        assert not worker.finish()


def test_a_checkpoint_is_a_copy_and_counts_from_its_commit(worker):
    worker.commit_and_join()
    worker.begin_batch()
    centres = np.zeros(3)
    worker.checkpoint("replaced within its batch")
    worker.checkpoint(centres)
    centres += 1
    assert worker.load_checkpoint() == (0, None)
    for _ in range(2):
        next_batch(worker)
        version, value = worker.load_checkpoint()
        assert (version, value.tolist()) == (1, [0, 0, 0])
        value += 1
