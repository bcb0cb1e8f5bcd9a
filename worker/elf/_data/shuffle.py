"""A shuffle that is computed where it is looked at, so that its length costs no memory.

It is a Feistel network on the smallest even number of bits that holds every index, applied again to any value that
falls outside the range. For a given seed it must give the same order in every release.
"""

from typing import Any

import numpy as np

from elf._base.seeding import derive_seed

_ROUNDS = 8
_WINDOW = 8192  # positions computed at a time, since NumPy's cost is in the calls
_LEAST_HALF_BITS = 4  # narrower halves mix too little to reach every order of a tiny data set


class Shuffle:
    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        self._half_bits = max(_LEAST_HALF_BITS, ((length - 1).bit_length() + 1) // 2)
        self._keys = [np.uint64(derive_seed(seed, "shuffle", epoch, round_)) for round_ in range(_ROUNDS)]
        self._start = 0
        self._window: list[int] = []

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, positions: slice) -> list[int]:
        start, stop, _ = positions.indices(self._length)
        if start < self._start or stop > self._start + len(self._window):
            self._start, self._window = start, self._compute(start, min(self._length, max(stop, start + _WINDOW)))
        return self._window[start - self._start : stop - self._start]

    def _compute(self, start: int, stop: int) -> list[int]:
        permute, domain = self._permute, 1 << 2 * self._half_bits
        if domain <= _WINDOW:  # a tiny data set may take hundreds of applications, which a table makes cheap
            permute = self._permute(np.arange(domain, dtype=np.uint64)).__getitem__
        values = permute(np.arange(start, stop, dtype=np.uint64))
        while (outside := np.flatnonzero(values >= self._length)).size:
            values[outside] = permute(values[outside])
        indices: list[int] = values.tolist()
        return indices

    def _permute(self, values: Any) -> Any:
        bits, mask = np.uint64(self._half_bits), np.uint64((1 << self._half_bits) - 1)
        left, right = values >> bits, values & mask
        for key in self._keys:
            left, right = right, left ^ (_mix(right + key) & mask)
        return left << bits | right


def _mix(x: Any) -> Any:
    """SplitMix64's finaliser."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def permutation(length: int, seed: int) -> list[int]:
    """A whole one, for a short length. This too must stay the same in every release."""
    order: list[int] = np.argsort(_mix(np.arange(length, dtype=np.uint64) + np.uint64(seed)), kind="stable").tolist()
    return order
