"""A replica joins, leaves and fails as one, and the others train on."""

import signal

import pytest

import elf
from elf._client import replica
from elf._comm.group import Group
from support import replicas
from support.harness import Trap, await_go, freeze, kill, leave, pause, prepared, use_several_buckets, wait_until
from support.regression import sizes
from support.replicas import STEPS, Recipe, assert_finished, train


def steps_of(process):
    return [index for index, _ in process.told("step")]


def hurry_exit(actor):
    replica.EXIT_SECONDS = 1


@pytest.mark.parametrize(("place", "replicas_in_step"), [("forward", 1), ("backward", 1), ("committed", 2)])
def test_a_step_commits_on_every_shard_or_on_none(any_cluster, place, replicas_in_step):
    a, b = replicas.start(any_cluster, prepared, [{0: {(place, 3): kill}}, {}], [use_several_buckets], train)
    assert_finished([b])
    assert steps_of(b[0]) == steps_of(b[1]) == list(range(STEPS))
    assert [dict(process.told("step"))[3] for process in b] == [replicas_in_step] * 2
    assert a[1].exit_code() == 1
    assert ("A0", "A0") in [(event.worker, event.replica) for event in any_cluster.events("failure")]


def test_a_frozen_processs_sibling_exits_from_inside_fsdp(make_cluster, device):
    cluster = make_cluster(device=device, lease=4)
    a, b = replicas.start(cluster, prepared, [{}, {1: {("backward", 3): freeze}}], [hurry_exit], train)
    assert_finished([a])
    assert b[0].exit_code() == 1
    assert "the job went on without this replica" in b[0].output
    b[1].signal(signal.SIGCONT)
    assert b[1].exit_code() == 1


def test_a_joiner_gets_each_shard_from_its_counterpart(any_cluster):
    recipe = Recipe(frozen=("blocks.0",))
    (a,) = replicas.start(any_cluster, train, [{0: {("after", 2): await_go, ("before", 8): kill}}], recipe)
    a[0].reached("after", 2)
    b = replicas.spawn(any_cluster, train, recipe)
    assert_finished([b], recipe)
    assert sizes(b[0]) == [2, 1]


def test_a_kill_in_a_transfer_costs_only_the_joiner(cluster):
    (a,) = replicas.start(cluster, train, [{0: {("after", 2): await_go}}])
    a[0].reached("after", 2)
    b = replicas.spawn(cluster, die_in_transfer)
    assert_finished([a])
    assert [process.exit_code() for process in b] == [1, -9]


def die_in_transfer(actor):
    if actor.name.endswith("1"):
        Trap(Group, "receive", kill)(actor)
    return train(actor)


def test_one_processs_leave_takes_its_replica_out_and_drops_no_step(cluster):
    a, b = replicas.start(cluster, train, [{1: {("after", 3): leave}}, {}])
    assert_finished([b])
    assert [process.exit_code() for process in a] == [0, 0]
    assert steps_of(a[0]) == steps_of(a[1])
    assert not cluster.events("recovery")


def test_the_status_groups_workers_by_replica(cluster):
    a, b = replicas.start(cluster, train, [{0: {("after", 1): pause}}, {}])
    a[0].reached("after", 1)
    wait_until(lambda: all(each.state == "training" for each in cluster.job().workers))
    shown = [(each.rank, each.replica, each.name) for each in cluster.job().workers]
    assert shown == [(0, "A0", "A0"), (1, "A0", "A1"), (2, "B0", "B0"), (3, "B0", "B1")]
    odd = replicas.spawn(cluster, train, size=3)
    whole = cluster.spawn(train, name="W")
    for process, size in [(odd[0], 3), (whole, 1)]:
        assert isinstance(process.error(), elf.Refused)
        assert f"is {size} here, but 2 in the job" in str(process.error())
    a[0].resume()
    assert_finished([a, b])
