"""NCCL's ways of failing, each brought about at an exact place on the fake back end.

Where a test takes `bugs`, it runs once more with a safeguard taken out of elf, and must then get wrong numbers.
"""

import signal
from contextlib import contextmanager

import pytest
import torch

import elf
from elf._comm import group as group_module
from elf._comm.backends.nccl import Nccl
from elf._comm.group import Group
from elf._sync.bucketed import BucketedReducer
from elf._sync.buckets import GradBucket
from support.batches import member
from support.devices import FAKE_NCCL
from support.fake_nccl import ProcessGroupNCCL, Work
from support.harness import DEADLINE, Trap, await_go, kill, pause, prepared, session_of, wait_until
from support.regression import STEPS, assert_close, assert_finished, plain, saved_steps, sizes, train

STEP_TIMEOUT = 3


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(device=FAKE_NCCL)


# Planted bugs


def vote_before_the_wait(actor):
    Group.wait = lambda group, works: None


def commit_without_the_ballot(actor):
    exchange = Group.exchange

    def skip_ballots(group, call, payload=b"", timeout=None):
        return [payload] * group.size if call == "the end of the batch" else exchange(group, call, payload, timeout)

    Group.exchange = skip_ballots


def reuse_abandoned_buckets(actor):
    lay_out = BucketedReducer._lay_out

    def forget_the_works(reducer, indices):
        reducer._works = []
        lay_out(reducer, indices)

    BucketedReducer._lay_out = forget_the_works
    GradBucket.references = lambda bucket: ()  # the fake's work holds a view of the memory, which the real one does not


def trust_an_aborted_collective(actor):
    guard = Group._guard

    @contextmanager
    def without_the_last_check(group, timeout=None):
        returned = False
        try:
            with guard(group, timeout):
                yield
                returned = True
        except elf.CollectiveError:
            if not returned:
                raise

    Group._guard = without_the_last_check


def without_and_with(bug):
    return pytest.mark.parametrize("bugs", [[], [bug]], ids=["as shipped", bug.__name__])


def assert_right_unless(bugs, workers):
    if bugs:
        weights = workers[0].result()["weights"]
        with pytest.raises(AssertionError, match="not close"):
            assert_close(weights, plain())
    else:
        assert_finished(workers)


# Actions


def nothing(actor, member):
    """The test waits for the worker to get here."""


def stall(actor, member):
    ProcessGroupNCCL.newest.stalled = True


def stall_and_wait(actor, member):
    """So that every member comes to wait for a collective that cannot end."""
    stall(actor, member)
    Trap(Nccl, "poll", pause)(actor)


def poll_during_the_abort(actor, member):
    aborting = ProcessGroupNCCL.newest.aborting
    Trap(Work, "is_completed", lambda *_: aborting.wait(DEADLINE))(actor)


def spoil_and_die(actor, trainer):
    """Its abort reaches its peer before the news does. It dies once that peer has gone on to its next message."""
    ProcessGroupNCCL.newest.abort()
    channel = trainer._engine.round.group._channel
    try:
        wait_until(lambda: channel.probe() or any(channel._unread), "the peer's next message")
    finally:
        kill(actor, trainer)


# Late results


def count_calls(actor, trainer):
    actor.tell("calls", ProcessGroupNCCL.newest.calls)


@without_and_with(vote_before_the_wait)
def test_gradients_cross_the_back_end_and_are_waited_for(cluster, bugs):
    workers = cluster.start(prepared, [{("after", STEPS - 1): count_calls}] * 2, bugs, train)
    assert_right_unless(bugs, workers)
    assert workers[0].wait_for("calls")["allreduce"] == 3 * STEPS


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_a_member_is_lost_while_the_others_wait_for_its_gradients(make_cluster, number):
    cluster = make_cluster(device=FAKE_NCCL, lease=2)
    waits = {("before", 3): Trap(Nccl, "poll", nothing)}
    a, b, c = cluster.start(train, [waits, {("before", 3): stall_and_wait}, waits])
    for worker in (a, b, c):
        worker.reached("trap", "poll")
    b.signal(number)
    assert_finished([a, c])
    assert dict(a.told("step"))[3] == 2
    assert [worker for worker, _ in cluster.failures()] == [b.name]


def report_errors(actor):
    ProcessGroupNCCL.reports_errors = True


def cut_links(actor, trainer):
    ProcessGroupNCCL.newest.cut_links()


@pytest.mark.parametrize(
    ("prepare", "options"),
    [([report_errors], {}), ([], {"step_timeout": STEP_TIMEOUT})],
    ids=["reported", "silent"],
)
def test_a_failure_of_nccls_own_links_costs_one_attempt(cluster, prepare, options):
    torchrun = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}  # with which torch would end the process
    workers = cluster.start(prepared, [{("before", 3): cut_links}, {}], prepare, train, env=torchrun, **options)
    assert_finished(workers)
    assert len(cluster.events("recovery")) == 1
    assert not cluster.failures()


# Wrong data after an abort


def add_ones(actor):
    with member(actor) as worker:
        actor.at("before", 0, worker)
        try:
            return worker.allreduce(torch.ones(1)).item()
        except elf.CollectiveError as error:
            return error


@without_and_with(trust_an_aborted_collective)
def test_a_collective_that_its_own_abort_has_ended_raises(cluster, bugs):
    a, b = cluster.start(prepared, [{("before", 0): poll_during_the_abort}, {("before", 0): stall}], bugs, add_ones)
    a.reached("trap", "is_completed")
    b.signal(signal.SIGKILL)
    if bugs:
        assert a.result() == pytest.approx(torch.nan, nan_ok=True)
    else:
        assert isinstance(a.result(), elf.CollectiveError)


def spoil_the_gradients(actor, trainer):
    stall(actor, trainer)
    Trap(Nccl, "poll", spoil_and_die)(actor, trainer)


@without_and_with(commit_without_the_ballot)
def test_gradients_that_a_peers_abort_has_spoiled_are_not_committed(cluster, bugs):
    a, _ = cluster.start(prepared, [{}, {("before", 3): spoil_the_gradients}], bugs, train)
    assert_right_unless(bugs, [a])
    assert sizes(a) == [2, 1]


def spoil_the_transfer(actor, trainer):
    trainer._checkpointer.wait()
    stall(actor, trainer)
    Trap(Nccl, "poll_transfer", spoil_and_die)(actor, trainer)


@pytest.mark.parametrize("sends", [0, 1], ids=["the skeleton", "the tensors"])
def test_state_that_the_senders_abort_has_spoiled_is_not_taken_for_the_jobs(make_cluster, tmp_path, sends):
    cluster = make_cluster(device=FAKE_NCCL, lease=2)
    options = {"checkpoint_dir": tmp_path / "saved", "checkpoint_every": 3}
    script = {("before", 2): Trap(Group, "send", spoil_the_transfer, skip=sends), ("after", 2): await_go}
    script["inside", 4] = kill  # should it get past the transfer before that trap has killed it
    cluster.spawn(train, script=script, **options).reached("after", 2)
    joiner = cluster.spawn(train, **options)
    assert_finished([joiner])
    assert "resumed from a checkpoint" in joiner.output


def drift(actor, trainer):
    with torch.no_grad():
        trainer._training.parameters[0].add_(1)


def test_a_repair_that_the_senders_abort_has_spoiled_is_not_trained_on(make_cluster, tmp_path):
    cluster = make_cluster(device=FAKE_NCCL, lease=2)
    scripts = [{("after", 3): Trap(Group, "send", spoil_the_transfer, skip=1)}, {("after", 3): drift}]
    _, drifted = cluster.start(train, scripts, drift_every=4, checkpoint_dir=tmp_path)
    assert isinstance(drifted.error(), elf.JobFailed)
    assert "a failed transfer has overwritten" in str(drifted.error())
    assert not saved_steps(tmp_path)


# Slow aborts


def hold_the_abort(actor, trainer):
    actor.aborted_group = ProcessGroupNCCL.newest
    actor.aborted_group.may_end_abort.clear()


def end_the_abort(actor, trainer):
    actor.aborted_group.may_end_abort.set()
    assert actor.aborted_group.aborted.wait(DEADLINE)


@without_and_with(reuse_abandoned_buckets)
def test_an_abandoned_collective_that_writes_after_the_retry_spoils_nothing(cluster, bugs):
    late = {("before", 3): hold_the_abort, ("inside", 3): nothing, ("committed", 3): end_the_abort}
    a, b, c = cluster.start(prepared, [late, late, {("before", 3): pause}], bugs, train)
    for worker in (a, b):
        worker.reached("inside", 3)
    c.signal(signal.SIGKILL)
    assert_right_unless(bugs, [a, b])


def hold_the_back_end(actor, trainer):
    """As a traceback in a reference cycle does, until the garbage collector runs on whichever thread."""
    actor.backend = trainer._engine.round.group._backend


def await_its_groups_end(actor, trainer):
    wait_until(lambda: not hasattr(actor.backend, "process_group"), "the old process group to be let go")


def test_an_old_process_group_does_not_wait_for_the_garbage_collector(cluster):
    script = {("before", 3): hold_the_back_end, ("after", 4): await_its_groups_end}
    assert_finished(cluster.start(train, [script, {("inside", 3): kill}])[:1])


def await_the_abort_before_polling(actor, trainer):
    hold_the_abort(actor, trainer)
    Trap(Nccl, "poll", lambda *_: actor.aborted_group.aborting.wait(DEADLINE))(actor)


def hold_the_abort_and_cut_links(actor, trainer):
    hold_the_abort(actor, trainer)
    cut_links(actor, trainer)


def test_the_training_thread_makes_no_call_that_would_wait_for_the_abort(cluster):
    held = {("before", 3): await_the_abort_before_polling, ("after", 3): end_the_abort}
    a, b = cluster.start(train, [held, {("before", 3): stall_and_wait}])
    a.reached("trap", "poll")
    b.signal(signal.SIGKILL)
    assert_finished([a])


def test_nor_does_it_abort_a_group_whose_work_has_failed(cluster):
    held = {("before", 3): hold_the_abort_and_cut_links, ("after", 3): end_the_abort}
    assert_finished(cluster.start(prepared, [held, held], [report_errors], train))


def hold_the_abort_in_a_receive(actor, trainer):
    group_module._ABORT_SECONDS = 1
    hold_the_abort(actor, trainer)


def test_a_joiner_whose_receive_no_abort_ends_does_not_go_on(cluster):
    script = {("before", 2): Trap(Group, "send", kill, skip=1), ("after", 2): await_go}
    cluster.spawn(train, script=script).reached("after", 2)
    joiner = cluster.spawn(prepared, [Trap(Group, "receive", hold_the_abort_in_a_receive)], train)
    assert "a failed receive cannot be stopped" in str(joiner.error())


def never_end_the_abort(actor, trainer):
    Nccl.abort_seconds = 1
    hold_the_abort(actor, trainer)


def poll_during_an_endless_abort(actor, trainer):
    never_end_the_abort(actor, trainer)
    poll_during_the_abort(actor, trainer)


def test_a_member_that_is_caught_in_an_endless_abort_exits(cluster):
    scripts = [{("before", 3): poll_during_an_endless_abort}, {("before", 3): stall_and_wait}, {}]
    a, b, c = cluster.start(train, scripts)
    a.reached("trap", "is_completed")
    b.signal(signal.SIGKILL)
    assert_finished([c])
    assert a.exit_code() == 1 and "NCCL's abort has not returned" in a.output


def await_the_deadline(actor, trainer):
    wait_until(lambda: session_of(trainer)._abort_hangs)


def test_a_member_whose_abort_never_returns_saves_and_exits_between_two_steps(cluster, tmp_path):
    script = {("before", 3): never_end_the_abort, ("after", 5): await_the_deadline}
    a, _ = cluster.start(train, [script, {("inside", 3): kill}], checkpoint_dir=tmp_path)
    assert "NCCL's abort has not returned" in str(a.error())
    assert saved_steps(tmp_path)[-1] == 6
