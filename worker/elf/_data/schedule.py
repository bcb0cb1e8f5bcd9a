"""Which indices make up each step. This depends on the arguments of `steps()` alone, never on the members."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import Subset

from elf._base.seeding import derive_seed
from elf._base.settings import optional_limit, whole_number
from elf._data.shuffle import Shuffle
from elf_proto._errors import UsageError
from elf_proto._limits import MAX_COUNT

Order: TypeAlias = Callable[[int, torch.Generator], Iterable[int]]


class Cursor(NamedTuple):
    """The start of a step."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # in the epoch's order
    samples: int = 0  # in all earlier steps


class BatchSchedule:
    def __init__(
        self,
        length: int,
        *,
        batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        order: Order | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        self.seed = whole_number("seed", seed, least=0)
        self._epochs = optional_limit("epochs", epochs)
        self._max_steps = optional_limit("max_steps", max_steps)
        self._length, self._shuffle, self._order, self._drop_last = length, bool(shuffle), order, bool(drop_last)
        if order is not None and not callable(order):
            raise UsageError("order must be a function (epoch, generator) that returns that epoch's indices")
        # Prefetching looks ahead, into later epochs if they are short.
        self._epoch_order = functools.lru_cache(maxsize=3)(self._make_order)
        steps_an_epoch = -(-self._epoch_length(0) // self.batch_size)
        limits = [limit for limit in (self._max_steps, self._epochs and self._epochs * steps_an_epoch) if limit]
        # Exact, unless `order` gives epochs of different lengths or it is too large ever to be reached.
        self.total_steps = min(min(limits, default=0), MAX_COUNT)

    def describe(self) -> dict[str, str]:
        return {
            "the dataset's length": str(self._length),
            "batch_size": str(self.batch_size),
            "seed": str(self.seed),
            "shuffle": "replaced by order" if self._order else str(self._shuffle),
            "drop_last": str(self._drop_last),
        }

    def describe_order(self) -> dict[str, str]:
        """Exposes an `order` that ignores its generator. Only live members must agree on this."""
        return {"the first epoch's order": _fingerprint(self._epoch_order(0))} if self._order else {}

    def is_over(self, cursor: Cursor) -> bool:
        return cursor.epoch >= (self._epochs or math.inf) or cursor.step >= (self._max_steps or math.inf)

    def size(self, cursor: Cursor) -> int:
        return min(self.batch_size, self._epoch_length(cursor.epoch) - cursor.offset)

    def after(self, cursor: Cursor) -> Cursor:
        step, epoch, offset, samples = cursor
        size = self.size(cursor)
        if offset + size == self._epoch_length(epoch):
            return Cursor(step + 1, epoch + 1, 0, samples + size)
        return Cursor(step + 1, epoch, offset + size, samples + size)

    def indices(self, cursor: Cursor, part: range) -> list[int]:
        """The dataset indices at those places in the step's batch."""
        return list(self._epoch_order(cursor.epoch)[cursor.offset + part.start : cursor.offset + part.stop])

    def spot_checks(self, count: int) -> list[int]:
        """A few indices that the first epoch will use, from all over the dataset."""
        length, shuffled = self._epoch_length(0), self._shuffle and not self._order
        places = range(min(count, length)) if shuffled else [(2 * n + 1) * length // (2 * count) for n in range(count)]
        return list(dict.fromkeys(index for p in places for index in self.indices(Cursor(), range(p, p + 1))))

    def _epoch_length(self, epoch: int) -> int:
        length = len(self._epoch_order(epoch)) if self._order else self._length
        if length < (self.batch_size if self._drop_last else 1):
            why = f"has {length} samples, fewer than batch_size, and drop_last is set" if length else "has no samples"
            raise UsageError(f"epoch {epoch} {why}")
        return length - length % self.batch_size if self._drop_last else length

    def _make_order(self, epoch: int) -> Shuffle | range | memoryview:
        if self._order is None:
            return Shuffle(self._length, self.seed, epoch) if self._shuffle else range(self._length)
        given = self._order(epoch, torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch)))
        if isinstance(given, torch.Tensor):
            given = given.cpu().numpy()
        indices = np.asarray(
            list(given) if isinstance(given, Iterable) and not isinstance(given, np.ndarray) else given
        )
        if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
            raise UsageError(f"order must return a flat sequence of whole numbers, which it did not for epoch {epoch}")
        if (outside := indices[(indices < 0) | (indices >= self._length)]).size:
            raise UsageError(f"order gave the index {outside[0]}, but the dataset has {self._length} samples")
        return indices.astype(np.int64).data


def describe_split(dataset: object) -> dict[str, str]:
    """Exposes a `random_split` without a seed, which would give each worker other samples."""
    return {"the Subset's indices": _fingerprint(dataset.indices)} if isinstance(dataset, Subset) else {}


def _fingerprint(indices: Any) -> str:
    if isinstance(indices, torch.Tensor):
        indices = indices.cpu().numpy()
    if isinstance(indices, range):  # it may be too long to spell out
        return str(indices)
    return f"{zlib.crc32(np.ascontiguousarray(indices, np.int64).data):08x} by fingerprint"
