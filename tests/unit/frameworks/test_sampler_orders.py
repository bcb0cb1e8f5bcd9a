"""A worker that begins at any epoch gets the order that a plain loop has there."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, Sampler, WeightedRandomSampler

from elf._frameworks.samplers import Orders

DATA = range(20)


class Counting(Sampler):
    calls = 0

    def __iter__(self):
        self.calls += 1
        return iter(random.Random(self.calls).sample(DATA, 9))


class InPlace(Sampler):
    def __init__(self):
        self.indices = list(DATA)

    def __iter__(self):
        random.Random(0).shuffle(self.indices)
        return iter(self.indices)


class OwnGenerator(Sampler):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(len(DATA)).tolist())


class Wrapping(Sampler):
    def __init__(self):
        self.inner = InPlace()

    def __iter__(self):
        return iter(self.inner)


SAMPLERS = {
    **{kind.__name__: kind for kind in (Counting, InPlace, OwnGenerator, Wrapping)},
    "seeded": lambda: WeightedRandomSampler([1] * 20, 9, generator=torch.Generator().manual_seed(3)),
    "set_epoch": lambda: DistributedSampler(DATA, 1, 0),
    "a list": lambda: [3, 1, 2],
}


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_in_any_order_of_asking(make):
    plain, expected = make(), []
    for epoch in range(5):
        getattr(plain, "set_epoch", int)(epoch)
        expected.append(list(plain))
    orders, asked = Orders(make(), DATA, seed=0), [3, 0, 1, 1, 4, 2]
    assert [orders.of_epoch(epoch) for epoch in asked] == [expected[epoch] for epoch in asked]
