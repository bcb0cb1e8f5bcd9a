"""Descriptors, threads and memory stay flat, however often groups are built and broken."""

import gc
import os
import queue
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import elf
from elf._base.settings import resolve
from elf._comm.backends.gloo import Gloo
from elf._comm.group import Group, GroupCallbacks
from elf.testing import FaultPlan
from elf_proto import elf_pb2 as pb
from support.devices import also_on_fake_nccl
from support.harness import DEADLINE, await_go, pause, prepared, protocol_state, use_several_buckets, wait_until
from support.regression import train

WARM_UP = 10
# Gloo holds on to the odd failed group until twice the step timeout has passed.
STUCK = 5
SLACK = {
    "descriptors": 6 + 3 * STUCK,
    "threads": 8 + 3 * STUCK,
    "groups": 2 + STUCK,
    "host bytes": 48 << 20,
    "GPU bytes": 1 << 20,
}


def rounds(cluster):
    return 200 if cluster.device == "cpu" else 24


def measure(actor, member=None):
    most = 1 + STUCK if actor.device.type == "cpu" else 1
    wait_until(lambda: [thread.name for thread in threading.enumerate()].count("elf-group") <= most, "freed groups")
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    usage = {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "groups": sum(type(each) is Group for each in gc.get_objects()),
        "host bytes": resident,
        "GPU bytes": torch.cuda.memory_allocated() if actor.device.type == "cuda" else 0,
    }
    actor.tell("usage", usage)


def assert_flat(process):
    while process.alive:  # on a busy machine this takes long, so the deadline is for progress
        seen = len(process.output)
        wait_until(lambda seen=seen: len(process.output) > seen or not process.alive, "the next generation")
    process.result()
    before, after = process.told("usage")
    assert all(after[name] - before[name] <= SLACK[name] for name in before), f"{before} {after}"


@also_on_fake_nccl
@pytest.mark.long
def test_failed_steps_leak_nothing(any_cluster):
    steps = WARM_UP + rounds(any_cluster)
    faults = FaultPlan().on("allreduce", rank=1, outcomes=[False, True] * steps)
    script = {("after", WARM_UP - 1): measure, ("after", steps - 1): measure}
    # The gradients take 0.5 MB, so one copy kept from each round would show.
    options = {"schedule": {"epochs": None, "max_steps": steps + 1}, "width": 10_000, "faults": faults}
    for worker in any_cluster.start(prepared, [script] * 2, [use_several_buckets], train, **options):
        assert_flat(worker)
    assert len(any_cluster.events("recovery")) == steps


def note_the_buckets(actor, trainer):
    buckets = trainer._engine._context.reducer._buckets
    actor.buckets = getattr(actor, "buckets", list(buckets))
    actor.tell("same buckets", buckets == actor.buckets)


@pytest.mark.parametrize("width", [16, 10_000])
def test_steady_steps_allocate_no_bucket(any_cluster, width):
    script = {("after", 0): note_the_buckets, ("after", 20): note_the_buckets}
    for worker in any_cluster.start(train, [script] * 2, width=width):
        worker.result()
        assert worker.told("same buckets") == [True, True]


def batches(worker, device):
    worker.commit_and_join()
    while worker.begin_batch().should_continue:
        worker.allreduce(torch.ones(1 << 17, device=device))
        assert worker.end_batch()
        yield


def stay(actor, visits):
    with elf.Worker(device=actor.device) as worker:
        visited, sizes = 0, [1]
        for _ in batches(worker, actor.device):
            if len(sizes) == 1:
                actor.tell("step")
            sizes.append(worker.world_size)
            if sizes[-2:] == [2, 1]:
                visited += 1
                if visited in (WARM_UP, visits):
                    measure(actor)
                if visited == visits:
                    return
            if protocol_state(worker)._agreed_go is None:
                await_go(actor, worker)  # in place of spinning through batches


def visit(actor, visits):
    for number in range(1, visits + 1):
        with elf.Worker(device=actor.device) as worker:
            for _ in batches(worker, actor.device):
                worker.leave()
        if number in (WARM_UP, visits):
            measure(actor)
        if number == WARM_UP:
            pause(actor, None)  # the host waits for its groups to be freed, and a new visit would build another


def test_joins_and_leaves_leak_nothing_on_either_side(any_cluster):
    visits = WARM_UP + rounds(any_cluster) // 2
    host = any_cluster.spawn(stay, visits)
    host.wait_for("step")
    visitor = any_cluster.spawn(visit, visits)
    host.wait_for("usage")
    visitor.resume()
    assert_flat(visitor)
    assert_flat(host)


def abandon_work(actor, call, step_timeout):
    """Two groups, of which one starts work that the other never joins. Returns how long that work lives on."""
    Gloo.abort = lambda backend: None  # as when it has lost a send, and closing the connections does not end that
    store, built, settings = dist.HashStore(), queue.SimpleQueue(), resolve(step_timeout=step_timeout)
    callbacks = GroupCallbacks(lambda group, failure: built.put(failure), lambda group, failure: None)
    groups = [Group(pb.Seat(generation=1, rank=rank, size=2), settings, None, callbacks) for rank in range(2)]
    for group in groups:
        group.start(store, "127.0.0.1", DEADLINE)
    assert [built.get(timeout=DEADLINE) for _ in groups] == [None, None]
    began, backend = time.monotonic(), weakref.ref(groups[0]._backend)
    with pytest.raises(elf.CollectiveError, match="did not answer in time"):
        groups[0].allreduce(torch.ones(1)) if call == "allreduce" else groups[0].send([torch.ones(1)], 1)
    wait_until(lambda: groups[0].freed() and backend() is None, "the group to be freed", DEADLINE / 4)
    return time.monotonic() - began


@pytest.mark.parametrize("call", ["allreduce", "send"])
def test_a_gloo_group_whose_abort_ends_nothing_is_freed_after_twice_the_step_timeout(cluster, call):
    assert cluster.spawn(abandon_work, call, step_timeout=0.5).result() >= 1
