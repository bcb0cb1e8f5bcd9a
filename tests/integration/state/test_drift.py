"""Members whose weights have drifted apart are found and repaired."""

import re

import torch

from support.devices import also_on_fake_nccl
from support.regression import assert_finished, train


def flip_a_bit(actor, trainer):
    trainer._training.model[2].weight.detach().view(torch.int64)[0, 3] ^= 1


@also_on_fake_nccl
def test_drift_by_one_bit_is_named_and_repaired_from_the_oldest(any_cluster):
    workers = any_cluster.start(train, [{}, {}, {("after", 7): flip_a_bit}], drift_every=5)
    assert_finished(workers)
    (line,) = [line for line in workers[0].output.splitlines() if "drifted" in line]
    assert re.search(r"drifted=w2 tensors=2.weight count=1 source=w0", line)
    assert "drifted" in workers[2].output and "drifted" not in workers[1].output
