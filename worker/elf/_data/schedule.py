"""Which indices make up each step. This depends on the arguments of `steps()` alone, never on the members."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable

import torch
from torch.utils.data import Subset

from elf._base.seeding import derive_seed
from elf._data.orders import Batches, GivenOrder, Order, check_batches, check_order, fingerprint
from elf._data.plan import Cursor, StepPlan
from elf._data.shuffle import Shuffle
from elf_proto._errors import UsageError
from elf_proto._limits import MAX_COUNT


class BatchSchedule(StepPlan):
    def __init__(
        self,
        length: int,
        *,
        batch_size: int | Callable[[int], int] | None = None,
        batches: Batches | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        shuffle: bool = True,
        order: Order | None = None,
        skip: Iterable[int] | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if batches is None and batch_size is None:
            raise UsageError("steps() needs a batch_size, or batches")
        if batches is not None and (batch_size is not None or order is not None or drop_last):
            raise UsageError("batches takes the place of batch_size, order and drop_last: leave those out")
        for name, function, result in (("order", order, "indices"), ("batches", batches, "batches")):
            if function is not None and not callable(function):
                raise UsageError(f"{name} must be a function (epoch, generator) that returns that epoch's {result}")
        super().__init__(
            batch_size=batch_size, epochs=epochs, max_steps=max_steps, skip=skip, seed=seed, drop_last=drop_last
        )
        self._length, self._shuffle, self._order, self._batches = length, bool(shuffle), order, batches
        self._is_given = order is not None or batches is not None
        # Prefetching looks ahead, into later epochs if they are short.
        self._given = functools.lru_cache(maxsize=3)(self._ask_for_order)
        self._shuffled = functools.lru_cache(maxsize=3)(lambda epoch: Shuffle(length, self.seed, epoch))
        self._pass_over = functools.lru_cache(maxsize=3)(self._walk)
        self._epoch_length(0)
        self.total_steps = self._count_steps()

    def _count_steps(self) -> int:
        """Exact, unless `order` gives epochs of different lengths. 0 if it would take going through every step."""
        if self.epochs and not self._fixed_size:
            return 0
        by_epochs = self.epochs and self.epochs * -(-self._epoch_length(0) // self._fixed_size)
        return min(min(filter(None, (self.max_steps, by_epochs)), default=0), MAX_COUNT)

    # What workers compare

    def describe(self) -> dict[str, str]:
        shuffle = "replaced by order" if self._is_given else str(self._shuffle)
        description = super().describe() | {"the dataset's length": str(self._length), "shuffle": shuffle}
        return description | ({"batch_size": "replaced by batches"} if self._batches else {})

    def describe_order(self) -> dict[str, str]:
        """Exposes an `order` that ignores its generator. Only live members must agree on this."""
        return {"the first epoch's order": self._given(0).fingerprint} if self._order else {}

    def describe_plan(self, *, is_first: bool, is_only: bool) -> dict[str, str]:
        plan = super().describe_plan(is_first=is_first, is_only=is_only)
        return plan | (self.describe_batch(Cursor(), 0) if self._batches else {})

    def describe_batch(self, cursor: Cursor, size: int) -> dict[str, str]:
        """What the user's functions have decided for this step, which may differ where nothing before it did."""
        if self._batches:
            return {f"the list of batches of epoch {cursor.epoch}": self._given(cursor.epoch).fingerprint}
        return {f"the batch of step {cursor.step}": f"{size} samples from place {cursor.offset}"} if self._ramp else {}

    # From cursor to cursor

    def upcoming(self, cursor: Cursor) -> Cursor:
        """The first step from there on that is trained, or else the end."""
        if cursor.offset and not self._fixed_size and not self.is_over(cursor):
            cursor = self._wrap(cursor)  # a resume may have changed the function, or raised max_steps
        stop = self.skips.next_kept(cursor.step)
        return cursor if stop == cursor.step else self._pass_over(cursor, int(min(stop, self.last_step(cursor))))

    def size(self, cursor: Cursor) -> int:
        if self._batches is not None and (ends := self._given(cursor.epoch).ends):
            return ends[bisect.bisect_right(ends, cursor.offset)] - cursor.offset
        wanted, left = self.wanted_size(cursor.step), self._epoch_length(cursor.epoch) - cursor.offset
        if left < wanted and self.drop_last:
            raise UsageError(f"epoch {cursor.epoch} has {left} samples, fewer than batch_size, and drop_last is set")
        return min(wanted, left)

    def after(self, cursor: Cursor, size: int | None = None) -> Cursor:
        step, epoch, offset, samples, first_step = cursor
        size = size or self.size(cursor)
        return self._wrap(Cursor(step + 1, epoch, offset + size, samples + size, first_step))

    def _wrap(self, cursor: Cursor) -> Cursor:
        """Moves on to the next epoch if this one has no batch left."""
        left = self._epoch_length(cursor.epoch) - cursor.offset
        is_asked = left > 0 and self._ramp and self.drop_last and not self.is_over(cursor)
        if left < (self.wanted_size(cursor.step) if is_asked else 1):
            return cursor._replace(epoch=cursor.epoch + 1, offset=0)
        return cursor

    def _walk(self, start: Cursor, stop: int) -> Cursor:
        cursor = start
        if self._fixed_size and not self._is_given and not self.is_over(start):
            an_epoch = -(-self._epoch_length(0) // self._fixed_size)
            done = start.epoch * an_epoch + start.offset // self._fixed_size
            count = int(min(stop - start.step, (self.epochs or math.inf) * an_epoch - done))
            epoch, batch = divmod(done + count, an_epoch)
            return start._replace(step=start.step + count, epoch=epoch, offset=batch * self._fixed_size)
        while cursor.step < stop and not self.is_over(cursor):
            cursor = self.after(cursor)
        return cursor._replace(samples=start.samples)

    # The samples

    def indices(self, cursor: Cursor, part: range) -> list[int]:
        """The dataset indices at those places in the step's batch."""
        places = slice(cursor.offset + part.start, cursor.offset + part.stop)
        if self._is_given:
            return list(self._given(cursor.epoch).indices[places])
        return self._shuffled(cursor.epoch)[places] if self._shuffle else list(range(self._length)[places])

    def spot_checks(self, count: int) -> list[int]:
        """A few indices that the first epoch will use, from all over the dataset."""
        length, shuffled = self._epoch_length(0), self._shuffle and not self._is_given
        places = range(min(count, length)) if shuffled else [(2 * n + 1) * length // (2 * count) for n in range(count)]
        return list(dict.fromkeys(index for p in places for index in self.indices(Cursor(), range(p, p + 1))))

    def _epoch_length(self, epoch: int) -> int:
        length = len(self._given(epoch).indices) if self._is_given else self._length
        unit = self._fixed_size if self.drop_last and self._fixed_size else 1
        if length < unit:
            why = f"has {length} samples, fewer than batch_size, and drop_last is set" if length else "has no samples"
            raise UsageError(f"epoch {epoch} {why}")
        return length - length % unit

    def _ask_for_order(self, epoch: int) -> GivenOrder:
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
        if self._batches:
            return check_batches(self._batches(epoch, generator), epoch, self._length)
        assert self._order
        return check_order(self._order(epoch, generator), epoch, self._length)


def describe_split(dataset: object) -> dict[str, str]:
    """Exposes a `random_split` without a seed, which would give each worker other samples."""
    return {"the Subset's indices": fingerprint(dataset.indices)} if isinstance(dataset, Subset) else {}
