"""Workers join, leave and crash, and the weights come out as from one process."""

import os
import signal

import pytest

import elf
from elf_proto import elf_pb2 as pb
from support.devices import also_on_fake_nccl
from support.harness import await_go, kill, leave, pause, terminate, wait_until
from support.regression import STEPS, assert_close, assert_finished, plain, sizes, train


def stop(actor, trainer):
    return "break"


def interrupt(actor, trainer):
    os.kill(os.getpid(), signal.SIGINT)
    await_go(actor, trainer)


def hang_after_sigterm(actor, trainer):
    os.kill(os.getpid(), signal.SIGTERM)
    pause(actor, trainer)


def steps_of(process):
    return [index for index, _ in process.told("step")]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_an_undisturbed_job(any_cluster, count):
    workers = any_cluster.start(train, [{}] * count)
    assert_finished(workers)
    assert all(sizes(worker) == [count] and steps_of(worker) == list(range(STEPS)) for worker in workers)
    assert not any_cluster.events("failure", "recovery")


def test_a_script_with_no_controller_starts_its_own(cluster):
    assert_finished([cluster.spawn(train, env={"ELF_CONTROLLER": ""})])


@also_on_fake_nccl
def test_rank_0_is_killed_and_then_each_successor(any_cluster):
    workers = any_cluster.start(train, [{("inside", 2): kill}, {("inside", 5): kill}, {("before", 9): kill}, {}])
    assert_finished(workers[3:])
    assert sizes(workers[3]) == [4, 3, 2, 1]
    assert [(event.worker, event.cause) for event in any_cluster.events("failure")] == [
        (name, "disconnected") for name in ("w0", "w1", "w2")
    ]


@pytest.mark.parametrize("place", ["inside", "committed"])
@also_on_fake_nccl
def test_a_kill_next_to_a_commit_neither_skips_nor_repeats_a_step(any_cluster, place):
    a, _, c = any_cluster.start(train, [{}, {(place, 4): kill}, {}])
    assert_finished([a, c])
    assert steps_of(a) == steps_of(c) == list(range(STEPS))
    assert dict(a.told("step"))[4] == (2 if place == "inside" else 3)


@also_on_fake_nccl
def test_three_then_two_then_four_workers_with_a_last_batch_of_two(any_cluster):
    a, b, _ = any_cluster.start(train, [{("after", 5): await_go, ("after", 9): await_go}, {}, {("inside", 3): kill}])
    a.reached("after", 5)
    d = any_cluster.spawn(train)
    a.reached("after", 9)
    e = any_cluster.spawn(train)
    assert_finished([a, b, d, e])
    assert sizes(a) == [3, 2, 3, 4]
    assert dict(a.told("step"))[13] == 4


def test_a_join_during_warm_up_brings_the_scheduler_and_the_optimizers_state(any_cluster):
    (a,) = any_cluster.start(train, [{("after", 1): await_go}])
    a.reached("after", 1)
    b = any_cluster.spawn(train)
    assert_finished([a, b])
    assert steps_of(b) == list(range(3, STEPS))


@pytest.mark.parametrize("place", ["inside", "committed", "after"])
def test_a_kill_during_the_last_step(any_cluster, place):
    _, b, c = any_cluster.start(train, [{(place, STEPS - 1): kill}, {}, {}])
    assert_finished([b, c])


@also_on_fake_nccl
def test_sigterm_is_a_leave_that_drops_no_step(any_cluster):
    a, b, c = any_cluster.start(train, [{("after", 3): terminate}, {("after", 3): await_go}, {("after", 3): await_go}])
    assert_finished([b, c])
    assert a.exit_code() == 143
    assert steps_of(a) == list(range(5))
    assert [(event.kind, event.reason) for event in any_cluster.events("leave", "recovery")] == [
        ("leave", "it got SIGTERM")
    ]


def test_sigint_is_a_leave_that_ends_in_keyboard_interrupt(cluster):
    a, b = cluster.start(train, [{}, {("after", 3): interrupt}])
    assert_finished([a])
    assert isinstance(b.error(), KeyboardInterrupt)


def interrupt_a_leave_twice(actor, trainer):
    signal.raise_signal(signal.SIGTERM)
    for count in (1, 2):
        signal.raise_signal(signal.SIGINT)
        actor.tell("outlived", count)


def test_a_second_ctrl_c_cuts_short_a_leave_that_sigterm_began(cluster):
    a, b = cluster.start(train, [{}, {("inside", 3): interrupt_a_leave_twice}])
    assert isinstance(b.error(), KeyboardInterrupt)
    assert b.told("outlived") == [1]
    assert_finished([a])


def test_a_removed_worker_exits_with_75(cluster):
    a, b = cluster.start(train, [{}, {("after", 3): await_go}])
    b.reached("after", 3)
    cluster.call("RemoveWorker", pb.RemoveWorkerRequest(name=b.name))
    assert_finished([a])
    assert b.exit_code() == 75


def test_after_its_own_leave_the_loop_just_ends(cluster):
    a, b = cluster.start(train, [{("after", 3): leave}, {}])
    assert_finished([b])
    assert not a.result()["leader"]


def test_a_finish_overrides_a_pending_leave(cluster):
    assert_finished(cluster.start(train, [{("after", STEPS - 1): terminate}, {("after", STEPS - 1): await_go}]))


def test_a_leaver_in_a_long_computation_goes_at_its_timeout(cluster):
    a, b = cluster.start(train, [{}, {("inside", 3): hang_after_sigterm}], leave_timeout=0.5)
    assert b.exit_code() == 143
    assert_finished([a])


def test_the_last_holder_hands_over_before_it_leaves(cluster):
    (a,) = cluster.start(train, [{("after", 2): await_go, ("before", 3): hang_after_sigterm, ("after", 5): await_go}])
    a.reached("after", 2)
    b = cluster.spawn(train)
    a.reached("before", 3)
    a.resume()
    assert_finished([b])
    assert a.exit_code() == 143


@pytest.mark.parametrize("breakers", [1, 3])
def test_a_break_finishes_the_job_there_for_all(cluster, breakers):
    workers = cluster.start(train, [{}] * (3 - breakers) + [{("after", 4): stop}] * breakers)
    assert_finished(workers, max_steps=5)
    assert all(steps_of(worker) == list(range(5)) for worker in workers)


def test_a_worker_that_comes_after_the_end_says_so_and_exits_with_0(cluster):
    assert_finished(cluster.start(train, [{}]))
    late = cluster.spawn(train)
    assert isinstance(late.error(), SystemExit)
    assert late.exit_code() == 0
    assert "already finished" in late.output


def test_a_job_that_has_lost_its_state_does_not_start_afresh(make_cluster):
    cluster = make_cluster(lease=2)
    (a,) = cluster.start(train, [{("after", 3): pause}])
    wait_until(lambda: cluster.job().step == 4)
    a.signal(signal.SIGKILL)
    error = cluster.spawn(train).error()
    assert isinstance(error, elf.JobFailed)
    assert "checkpoint" in str(error)


def test_joiners_that_differ_are_refused_and_the_job_is_undisturbed(cluster):
    (a,) = cluster.start(train, [{("after", 2): pause}])
    a.reached("after", 2)
    for options, cause in [
        ({"width": 17}, "the parameter 0.bias is float64[17] here, but float64[16] in the job"),
        ({"schedule": {"batch_size": 4}}, "batch_size is 4 here, but 8"),
        ({"schedule": {"seed": 1}}, "seed is 1 here, but 0"),
        ({"schedule": {"epochs": 4}}, "epochs"),
        ({"samples": 51}, "the dataset's length is 51 here, but 50"),
    ]:
        error = cluster.spawn(train, **options).error()
        assert isinstance(error, elf.Refused)
        assert cause in str(error)
    a.resume()
    assert_finished([a])
    assert cluster.job().generation == 2  # its first, and the verdict that finished it


def test_the_comparison_notices_a_missing_step():
    with pytest.raises(AssertionError):
        assert_close(plain(max_steps=STEPS - 1), plain())
