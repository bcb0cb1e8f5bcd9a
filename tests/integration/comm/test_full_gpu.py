"""NCCL needs memory outside torch's allocator, whose cache may have taken it all."""

import pytest
import torch

from support.harness import await_go, kill, pause, prepared
from support.regression import assert_finished, sizes, train

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]


def get_ready(actor):
    """What a joiner needs for itself, it would have on a GPU of its own."""
    weight = torch.ones(8, 8, dtype=torch.float64, device=actor.device, requires_grad=True)
    (weight @ weight).tanh().sum().backward()
    actor.tell("ready")
    pause(actor, None)


def fill_the_cache(actor, trainer):
    torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device=actor.device)


def fill_and_await_the_joiner(actor, trainer):
    fill_the_cache(actor, trainer)
    actor.tell("full")
    await_go(actor, trainer)


def test_a_join_and_a_recovery(make_cluster):
    cluster = make_cluster(device="cuda:0")
    joiner = cluster.spawn(prepared, [get_ready], train)
    joiner.wait_for("ready")
    scripts = [{("after", 3): fill_and_await_the_joiner, ("after", 9): fill_the_cache}, {("inside", 12): kill}]
    first, _ = cluster.start(train, scripts)
    first.wait_for("full")
    joiner.resume()
    assert_finished([first, joiner])
    assert sizes(first) == [2, 3, 2]
    assert len(cluster.failures()) == 1
