"""A healthy worker is not put out for another's fault."""

import functools

import pytest

import elf
from support.devices import FAKE_NCCL
from support.fake_nccl import ProcessGroupNCCL
from support.harness import Trap, await_workers, kill, pause, prepared, protocol_state, wait_until
from support.regression import assert_finished, sizes, train

CAUSE = "Cuda failure 2 'out of memory'"
ERROR = f"""NCCL error in: NCCLUtils.cpp:94, unhandled cuda error (run with NCCL_DEBUG=INFO for details)
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
{CAUSE}
Exception raised from create at NCCLUtils.cpp:94 (most recent call first):
frame #0: c10d::Timeout"""


# A host's fault


def raise_at_size(size, actor, trainer):
    """Once a verdict has left that many members, so that each crash is reported in another generation."""
    pause(actor, trainer)
    wait_until(lambda: protocol_state(trainer).assignment.size == size)
    raise OSError("a stale file handle")


def test_three_workers_that_raise_in_one_attempt_do_not_stop_the_job(cluster):
    scripts = [{("inside", 3): functools.partial(raise_at_size, size)} for size in (4, 3, 2)]
    *host, well = cluster.start(train, [*scripts, {}])
    for worker in host:
        worker.reached("inside", 3)
    for worker in host:
        worker.resume()
    assert_finished([well])
    assert cluster.failures() == [(worker.name, "exception") for worker in host]


# One worker's own build


@pytest.fixture
def nccl(make_cluster):
    return make_cluster(device=FAKE_NCCL)


def break_builds(actor, trainer=None):
    ProcessGroupNCCL.build_error = ERROR


def report_errors(actor):
    ProcessGroupNCCL.reports_errors = True


def assert_put_out(cluster, broken):
    assert isinstance(error := broken.error(), elf.Refused)
    assert CAUSE in str(error) and "frame #0" not in str(error)
    assert [event.worker for event in cluster.events("refusal")] == [broken.name]


def assert_evicted_alone(cluster, broken):
    (event,) = [event for event in cluster.events("failure") if event.cause != "disconnected"]
    assert (event.worker, event.cause) == (broken.name, "breaks_group")
    assert CAUSE in event.reason


def finish(healthy):
    for worker in healthy:
        worker.resume()
    assert_finished(healthy)
    assert not any("evicted" in worker.output for worker in healthy)


def test_a_joiner(nccl):
    healthy = nccl.start(prepared, [{("after", 2): pause}] * 2, [report_errors], train)
    healthy[0].reached("after", 2)
    assert_put_out(nccl, nccl.spawn(prepared, [break_builds], train))
    finish(healthy)
    assert not nccl.events("recovery")


@pytest.mark.parametrize(("rank", "prepare"), [(0, []), (1, [report_errors])], ids=["rank 0", "rank 1, reported"])
def test_an_initial_worker(nccl, rank, prepare):
    workers = []
    for place in range(3):
        actions = [break_builds] if place == rank else prepare
        workers.append(nccl.spawn(prepared, actions, train, script={("after", 2): pause}, initial_workers=3))
        wait_until(lambda: workers[-1].name in nccl.workers())
    broken = workers.pop(rank)
    assert_put_out(nccl, broken)
    finish(workers)
    assert_evicted_alone(nccl, broken)
    assert sizes(workers[0]) == [2]


def test_a_holder_at_a_recovery(nccl):
    waits = {("after", 5): pause}
    scripts = [{("before", 2): break_builds}, waits, waits, {("inside", 3): kill}]
    broken, *healthy, _ = nccl.start(prepared, scripts, [report_errors], train)
    assert_put_out(nccl, broken)
    finish(healthy)
    assert_evicted_alone(nccl, broken)


def test_a_holder_while_another_joins(nccl):
    waits = {("after", 2): pause, ("after", 8): await_workers(2)}
    broken, healthy = nccl.start(train, [{("before", 2): break_builds}, waits])
    healthy.reached("after", 2)
    joiner = nccl.spawn(train)
    wait_until(nccl.failures)
    finish([healthy, joiner])
    assert_evicted_alone(nccl, broken)


def test_a_build_that_a_peers_death_fails_is_not_blamed_on_its_reporter(nccl):
    dies = {("before", 2): Trap(ProcessGroupNCCL, "finish_build", kill)}
    dies_next = {("before", 2): Trap(ProcessGroupNCCL, "finish_build", kill, skip=1)}
    a, b, *_ = nccl.start(prepared, [{}, {}, dies_next, dies, {("inside", 3): kill}], [report_errors], train)
    assert_finished([a, b])
    assert [cause for _, cause in nccl.failures()] == ["disconnected"] * 3
