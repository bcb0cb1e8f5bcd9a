"""On the CPU a lone bucket is summed round the control channel, and several by gloo."""

import pytest

from elf._comm.backends.gloo import Gloo
from elf._comm.control_channel import ControlChannel
from support.harness import Trap, freeze, kill, prepared, use_several_buckets
from support.regression import assert_finished, sizes, train

WAYS = {"ring": ([], ControlChannel, "pass_on", 2), "gloo": ([use_several_buckets], Gloo, "start", 1)}


@pytest.mark.parametrize("fault", [kill, freeze])
@pytest.mark.parametrize("way", WAYS)
def test_a_member_is_lost_halfway_through_one(make_cluster, way, fault):
    actions, owner, method, skip = WAYS[way]
    scripts = [{}, {("before", 3): Trap(owner, method, fault, skip)}, {}]
    a, _, c = make_cluster(lease=2).start(prepared, scripts, actions, train, width=1000)
    assert_finished([a, c], width=1000)
    assert sizes(a) == [3, 2]
