"""Members that freeze, dawdle, or die in the middle of elf's own work."""

import functools
import itertools
import math
import os
import random
import signal
import threading
import time

import pytest
import torch.nn.functional as F

import elf
from elf._client.rendezvous import RendezvousStore
from elf._comm import transfer
from elf._comm.backends.gloo import Gloo
from elf._comm.control_channel import ControlChannel
from elf._comm.group import Group
from elf.testing import FaultPlan
from support.devices import also_on_fake_nccl
from support.harness import Trap, await_go, await_workers, freeze, kill, pause, prepared, protocol_state, wait_until
from support.regression import (
    SAMPLES,
    SCHEDULE,
    STEPS,
    assert_close,
    assert_finished,
    batches,
    build,
    dataset,
    plain,
    sizes,
    train,
)

LEASE = 2


def freeze_and_tell_when(actor, trainer):
    actor.tell("frozen", time.time())
    freeze(actor, trainer)


def hang(actor, trainer):
    threading.Event().wait()


# Frozen and slow members


@pytest.mark.parametrize("place", ["inside", "committed"])
@also_on_fake_nccl
def test_a_frozen_member_is_evicted_within_the_lease_and_a_second(make_cluster, device, place):
    cluster = make_cluster(device=device, lease=LEASE)
    a, b, c = cluster.start(train, [{(place, 3): freeze_and_tell_when}, {}, {}])
    assert_finished([b, c])
    assert cluster.failures() == [(a.name, "lease_expired")]
    assert cluster.events("recovery")[0].time - a.wait_for("frozen") < LEASE + 1
    a.signal(signal.SIGCONT)
    assert a.exit_code() == 0
    assert isinstance(a.error(), SystemExit)  # so it never ran the code after its loop
    assert "already finished" in a.output


def test_members_that_all_freeze_at_once_keep_their_job(make_cluster):
    cluster = make_cluster(lease=LEASE)
    workers = cluster.start(train, [{("after", 3): freeze}] * 2)
    wait_until(lambda: [worker.state for worker in cluster.job().workers] == ["silent"] * 2)
    for worker in workers:
        worker.signal(signal.SIGCONT)
    assert_finished(workers)
    assert not cluster.failures()


def dawdle(actor, trainer):
    time.sleep(2 * LEASE + 1)  # longer than the lease, and than the control channel's patience


def test_a_slow_member_is_waited_for(make_cluster):
    cluster = make_cluster(lease=LEASE)
    assert_finished(cluster.start(train, [{}, {("inside", 3): dawdle}]))
    assert not cluster.events("failure", "recovery")


@pytest.mark.parametrize("place", ["inside", "after"])
def test_a_member_slower_than_the_step_timeout_is_left_out_and_comes_back(cluster, place):
    waits = {("after", 6): await_workers(3)}
    a, b, c = cluster.start(train, [{(place, 3): pause}, waits, waits], step_timeout=3)
    b.reached("after", 6)
    a.resume()
    assert_finished([a, b, c])
    assert cluster.failures() == [(a.name, "stalled")]
    assert sizes(b) == [3, 2, 3]


def set_rate(optimizer, step):
    for group in optimizer.param_groups:
        group["lr"] = 0.02 / (1 + step)


def train_with_a_rate_set_by_hand(actor):
    model, optimizer, _ = build(actor.device)
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset(), **SCHEDULE):
            began = step.index
            set_rate(optimizer, began)
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
                actor.at("inside", step.index, trainer)
            optimizer.step()
            actor.tell("step", (began, step.index))
            actor.at("after", step.index, trainer)
    return model.state_dict()


@also_on_fake_nccl
def test_an_evicted_worker_comes_back_inside_its_inner_loop_with_the_right_rate(make_cluster, device):
    cluster = make_cluster(device=device, lease=LEASE)
    a, b = cluster.start(train_with_a_rate_set_by_hand, [{("inside", 3): freeze}, {("after", 6): await_workers(2)}])
    b.reached("after", 6)
    a.signal(signal.SIGCONT)

    model, optimizer, _ = build()
    for step, indices in enumerate(batches(SAMPLES, **SCHEDULE)):
        set_rate(optimizer, step)
        x, y = dataset()[indices]
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    for worker in (a, b):
        assert_close(worker.result(), model.state_dict())
    assert a.told("step") == [(0, 0), (1, 1), (2, 2), (3, 8), *((step, step) for step in range(9, STEPS))]


def test_an_evicted_worker_carries_the_job_on_from_its_memory_when_the_others_die(make_cluster):
    cluster = make_cluster(lease=LEASE)
    a, b = cluster.start(train, [{("inside", 3): freeze}, {("after", 6): kill}])
    b.exit_code()
    a.signal(signal.SIGCONT)
    assert_finished([a])
    assert [step for step, _ in a.told("step")] == list(range(STEPS))


def test_an_evicted_worker_in_a_long_computation_still_obeys_sigterm(cluster):
    a, b = cluster.start(train, [{}, {("inside", 3): pause}], step_timeout=3, leave_timeout=0.5)
    assert_finished([a])
    b.signal(signal.SIGTERM)
    assert b.exit_code() == 143


# Deaths in a transfer


def send_tensors_one_by_one(actor):
    transfer._SMALL_BYTES = 1
    transfer.groupby = lambda chunks, key: ((key(chunk), [chunk]) for chunk in chunks)


def start_a_join(cluster, first, second, joiner=(), prepare=(send_tensors_one_by_one,)):
    """Two members with those scripts, and after their step 2 a joiner that has run the actions in `joiner`."""
    a, b = cluster.start(prepared, [first, second], prepare, train)
    for member in (a, b):
        member.reached("after", 2)
    return a, b, cluster.spawn(prepared, [*prepare, *joiner], train)


@pytest.mark.parametrize("fault", [kill, freeze])
@also_on_fake_nccl
def test_the_sender_is_lost_in_a_transfer(make_cluster, device, fault):
    cluster = make_cluster(device=device, lease=LEASE)
    sender = {("before", 2): Trap(Group, "send", fault, skip=3), ("after", 2): await_go}
    a, b, c = start_a_join(cluster, sender, {("after", 2): await_go, ("after", 8): await_workers(2)})
    assert_finished([b, c])
    a.reached("trap", "send")
    assert "evicted, and joining again" in c.output


@pytest.mark.parametrize("fault", [kill, freeze])
@also_on_fake_nccl
def test_the_receiver_is_lost_in_a_transfer(make_cluster, device, fault):
    cluster = make_cluster(device=device, lease=LEASE)
    waits = {("after", 2): await_go}
    a, b, c = start_a_join(cluster, waits, waits, [Trap(Group, "receive", fault, skip=3)])
    assert_finished([a, b])
    c.reached("trap", "receive")
    assert sizes(a) == [2]
    assert [worker for worker, _ in cluster.failures()] == [c.name]


def test_half_a_transfer_is_never_taken_for_the_jobs_state(make_cluster):
    cluster = make_cluster(lease=LEASE)
    script = {("before", 2): Trap(Group, "send", kill, skip=3), ("after", 2): await_go}
    (a,) = cluster.start(prepared, [script], [send_tensors_one_by_one], train)
    a.reached("after", 2)
    assert isinstance(cluster.spawn(prepared, [send_tensors_one_by_one], train).error(), elf.JobFailed)


# Deaths in a build


def kill_soon(actor, trainer):
    threading.Timer(0.03 if actor.device.type == "cuda" else 0.001, kill, (actor, trainer)).start()


def before_the_back_ends_build(action, actor, trainer=None):
    """Not a `Trap` itself, since a module cannot be pickled."""
    Trap(elf._comm.group, "build_backend", action)(actor, trainer)


def trap_in_a_build(moment):
    return {
        "before the control channel": Trap(ControlChannel, "connect", kill),
        "with the others in the back end": functools.partial(before_the_back_ends_build, kill),
        "inside the back end": functools.partial(before_the_back_ends_build, kill_soon),
    }[moment]


MOMENTS = ["before the control channel", "with the others in the back end", "inside the back end"]


@pytest.mark.parametrize("moment", MOMENTS)
@also_on_fake_nccl
def test_a_member_dies_while_the_next_group_is_built(any_cluster, moment):
    doomed = {("before", 2): trap_in_a_build(moment), ("after", 2): pause}
    a, b, c = start_a_join(any_cluster, {("after", 2): pause, ("after", 8): await_workers(2)}, doomed)
    assert b.exit_code() == -signal.SIGKILL
    a.resume()
    assert_finished([a, c])


@pytest.mark.parametrize("moment", MOMENTS)
@also_on_fake_nccl
def test_a_joiner_dies_while_its_group_is_built(any_cluster, moment):
    waits = {("after", 2): pause}
    a, b, c = start_a_join(any_cluster, waits, waits, [trap_in_a_build(moment)])
    assert c.exit_code() == -signal.SIGKILL
    a.resume()
    b.resume()
    assert_finished([a, b])


@also_on_fake_nccl
def test_a_member_dies_while_a_recovery_builds_its_group(any_cluster):
    trap = trap_in_a_build("with the others in the back end")
    a, _, _, d = any_cluster.start(train, [{}, {("inside", 3): kill}, {("before", 2): trap}, {}])
    assert_finished([a, d])
    assert sizes(a) == [4, 2]


def kill_after_go(actor, trainer):
    await_go(actor, trainer)
    kill(actor, trainer)


@pytest.mark.parametrize("death", [{("after", 2): kill_after_go}, {("after", 2): await_go, ("committed", 3): kill}])
@also_on_fake_nccl
def test_a_member_dies_just_after_go(any_cluster, death):
    _, b, c = start_a_join(any_cluster, death, {("after", 2): await_go, ("after", 8): await_workers(2)})
    assert_finished([b, c])


# Aborts that never return


def shorten_the_waits_for_an_abort(actor):
    elf._client.session._FREE_SECONDS = elf._comm.group._ABORT_SECONDS = 0.2


def test_recovery_does_not_need_an_abort_to_return(make_cluster):
    cluster = make_cluster(lease=LEASE)
    stuck = {("before", 2): Trap(Gloo, "abort", hang)}
    a, _, c = cluster.start(prepared, [stuck, {("before", 3): freeze}, stuck], [shorten_the_waits_for_an_abort], train)
    assert_finished([a, c])
    a.reached("trap", "abort")


def test_a_receiver_that_cannot_stop_its_receive_exits_with_the_reason(make_cluster):
    cluster = make_cluster(lease=LEASE)
    sender = {("before", 2): Trap(Group, "send", freeze, skip=1), ("after", 2): await_go}
    stuck = [shorten_the_waits_for_an_abort, Trap(Gloo, "abort", hang)]
    _, b, c = start_a_join(cluster, sender, {("after", 2): await_go}, stuck)
    assert "a failed receive cannot be stopped" in str(c.error())
    assert_finished([b])


# Many rebuilds


def delay_and_stamp_keys(actor):
    """Each rendezvous value carries its generation, and whoever reads it tells what it found."""
    put, get, rng = RendezvousStore.set, RendezvousStore.get, random.Random(actor.name)

    def stamped(store, key, value):
        time.sleep(rng.expovariate(500))
        value = value.encode() if isinstance(value, str) else bytes(value)
        put(store, key, value + b"%8d" % store._rendezvous.generation)

    def checked(store, key):
        value = get(store, key)
        if int(value[-8:]) != store._rendezvous.generation:
            os.write(2, b"a stale key\n")
        return value[:-8]

    RendezvousStore.set, RendezvousStore.get = stamped, checked


def test_100_rebuilds_with_delays_and_a_controller_restart_read_no_stale_key(standing):
    controller, cluster = standing()
    schedule = {"epochs": None, "max_steps": 100}
    faults = FaultPlan().on("allreduce", rank=1, outcomes=[False, True] * 100)
    scripts = [{("after", 98): pause}, {}, {}]
    workers = cluster.start(prepared, scripts, [delay_and_stamp_keys], train, schedule=schedule, faults=faults)
    workers[0].wait_for("step", lambda told: told[0] == 40)
    controller.kill()
    controller.start()
    workers[0].resume()
    assert_finished(workers, **schedule)
    assert len(cluster.events("recovery")) >= 100
    assert all(sizes(worker) == [3] and "a stale key" not in worker.output for worker in workers)


def test_a_member_that_keeps_breaking_its_group_is_left_out(cluster):
    always = FaultPlan().on("allreduce", rank=1, outcomes=[True] * 3 + [False] * 1000)
    a = cluster.spawn(train, initial_workers=2)
    wait_until(lambda: a.name in cluster.workers())
    b = cluster.spawn(train, faults=always)
    assert_close(a.result()["weights"], plain())
    event = cluster.events("failure")[0]
    assert (event.worker, event.cause) == (b.name, "breaks_group")
    assert "a scripted failure" in event.reason


# Joins that come to nothing


def lose_transfers(actor, count):
    receive, lost = Group.receive, itertools.count()

    def failing(group, tensors, peer):
        if next(lost) < count:
            group.fail("the transfer failed")
        receive(group, tensors, peer)

    Group.receive = failing


def await_the_joiner(actor, trainer):
    """While it is alone, it trains no further than a join needs, until the test resumes it."""
    wait_until(lambda: trainer.world_size > 1 or protocol_state(trainer).go or actor.is_resumed(), "the joiner")


def start_failing_joins(cluster, count, **options):
    script = {("after", step): await_the_joiner for step in range(2, 41)}
    holder = cluster.spawn(train, script=script, schedule={"epochs": 6})
    holder.reached("after", 2)
    prepare = [functools.partial(lose_transfers, count=count)]
    return holder, cluster.spawn(prepared, prepare, train, schedule={"epochs": 6}, **options)


def test_a_joiner_that_never_gets_the_state_gives_up_at_its_tenth_eviction(cluster):
    holder, joiner = start_failing_joins(cluster, math.inf)
    assert isinstance(joiner.error(), elf.Refused)
    assert "evicted 10 times before it had the state" in str(joiner.error())
    holder.resume()
    assert_finished([holder], epochs=6)
    assert len(cluster.events("recovery")) == 10


def test_an_eviction_of_a_member_that_had_the_state_does_not_count_towards_those_ten(cluster):
    breaks = FaultPlan().on("allreduce", rank=1, outcomes=[True] + [False] * 10)
    holder, joiner = start_failing_joins(cluster, 9, faults=breaks)
    assert_finished([holder, joiner], epochs=6)
    assert joiner.output.count("evicted, and joining again") == 10
