"""A sampler's order in any epoch, the same on a worker that has not been through the earlier ones."""

import copy
import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from elf._frameworks.attributes import are_equal, is_plain, snapshot

_GENERATORS = random.Random | np.random.Generator | np.random.RandomState | torch.Generator


class Orders:
    """The global generators are seeded with `seed` plus the epoch, as in `DistributedSampler`.

    A sampler that changes as it is iterated over is taken through the earlier epochs first.
    """

    def __init__(self, sampler: Any, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        self._first = self._copy(sampler)
        self._sampler, self._next_epoch = self._first, 0
        self._keeps_state = True  # until an epoch shows otherwise

    def of_epoch(self, epoch: int, most: int | None = None) -> list[int]:
        if not 0 < self._next_epoch <= epoch:
            self._sampler, self._next_epoch = self._copy(self._first), 0
        while self._keeps_state and self._next_epoch < epoch:
            self._draw(self._next_epoch, most)
        return self._draw(epoch, most)

    def _draw(self, epoch: int, most: int | None) -> list[int]:
        sampler, seed, self._next_epoch = self._sampler, self._seed + epoch, epoch + 1
        before = vars(self._copy(sampler)) if epoch == 0 else {}
        if is_unseeded := getattr(self._first, "generator", False) is None:
            sampler.generator = torch.Generator().manual_seed(seed)
        with _generators_seeded(seed):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            order = list(itertools.islice(sampler, most))
        if is_unseeded:
            sampler.generator = None
        if epoch == 0:
            self._keeps_state = not all(_is_same(each, before.get(name)) for name, each in vars(sampler).items())
        return order

    def _copy(self, sampler: Any) -> Any:
        """What it draws from is copied. The rest, such as the dataset, is shared."""
        own = copy.copy(sampler)
        for name, value in list(getattr(own, "__dict__", {}).items()):
            if isinstance(value, Sampler):
                vars(own)[name] = self._copy(value)
            elif value is not self._dataset and (isinstance(value, _GENERATORS) or is_plain(value)):
                vars(own)[name] = snapshot(value)
        return own if hasattr(own, "__dict__") else _Listed(own)


class _Listed:
    """A list or a range of indices will do as a sampler."""

    def __init__(self, indices: Any) -> None:
        self._indices = tuple(indices)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices)


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (is_plain(now) and are_equal(now, before))


@contextmanager
def _generators_seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
