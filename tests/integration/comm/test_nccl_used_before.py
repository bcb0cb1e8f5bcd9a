"""NCCL keeps some settings from its first use in a process, and ranks that differ in them hang."""

import pytest
import torch
import torch.distributed as dist

from support.harness import await_go, kill, pause, prepared
from support.regression import assert_finished, sizes, train

pytestmark = pytest.mark.gpu


@pytest.fixture
def cluster(make_cluster):
    return make_cluster(device="cuda:0")


def use_nccl(actor):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, device=actor.device))
    dist.destroy_process_group()


def test_a_join_and_a_recovery(cluster):
    first = cluster.spawn(train, script={("after", 2): await_go, ("after", 8): await_go})
    first.wait_for("step")
    second = cluster.spawn(prepared, [use_nccl], train)
    second.wait_for("step")
    cluster.spawn(train, script={("inside", 14): kill})
    assert_finished([first, second])
    assert sizes(first) == [1, 2, 3, 2]


def test_a_joiner_with_another_setting_is_refused_with_the_cause(cluster):
    members = cluster.start(train, [{("after", 2): pause}] * 2)
    members[0].reached("after", 2)
    joiner = cluster.spawn(train, env={"NCCL_RUNTIME_CONNECT": "1"})
    assert "differ in NCCL_RUNTIME_CONNECT" in str(joiner.error())
    for member in members:
        member.resume()
    assert_finished(members)
