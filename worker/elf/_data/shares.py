"""How a batch is divided among the members: evenly, or by their speed once one of them keeps the rest waiting."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_WINDOW = 10  # steps between two looks at the members' speeds
_TOLERANCE = 1.2  # how much longer the slowest may take than it would with perfect shares
_WORTHWHILE_SECONDS = 0.01
_LEAST_SPEED = 1 / 8  # of the fastest, so that a member that was held up once is still measured


class Share(NamedTuple):
    """One member's parts of a batch, as ranges of places in it. `first` and `total` count all members' parts.

    `fillers` follow them, so that all processes of a replica run as many passes. They count for nothing.
    """

    parts: list[range]
    first: int
    total: int
    fillers: Sequence[range] = ()


def even_share(count: int, rank: int, world_size: int) -> range:
    each, extra = divmod(count, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def siblings(rank: int, replica_size: int) -> range:
    """The ranks of its replica."""
    return range(first := rank - rank % replica_size, first + replica_size)


class LoadBalancer:
    """One generation's division. Every member feeds it the same measurements, so all reach the same result."""

    def __init__(
        self, rank: int, ranks: Sequence[int], micro_batch_size: int | None, *, balance: bool, replica_size: int = 1
    ) -> None:
        """The batch is divided among `ranks`. A member that is not one of them gets nothing."""
        self._replica_size = replica_size
        self._rank, self._ranks = ranks.index(rank) if rank in ranks else None, ranks
        self._world_size, self._micro_batch_size = len(ranks), micro_batch_size
        self._balance = balance and len(ranks) > replica_size
        self._bounds: list[float] | None = None  # running totals of the members' fractions
        self._edges: dict[int, list[int]] = {}  # the same in whole units, for each size of batch
        self._seconds: list[float] = []
        self._correct_next = False

    def share(self, batch_size: int) -> Share:
        unit = self._micro_batch_size or 1
        units = -(-batch_size // unit)
        if self._rank is None:
            return Share([], 0, units if self._micro_batch_size else min(self._world_size, batch_size))
        mine = self._units(units, self._rank)
        if self._micro_batch_size:
            share = Share([range(i * unit, min(i * unit + unit, batch_size)) for i in mine], mine.start, units)
        else:
            share = Share([mine] if mine else [], self._rank, min(self._world_size, batch_size))
        if self._replica_size == 1:
            return share
        filler = share.parts[-1] if share.parts else range(batch_size)[:unit]
        return share._replace(fillers=[filler] * (self._passes(units, self._rank) - len(share.parts)))

    def _passes(self, count: int, rank: int) -> int:
        """The most parts that a process of that rank's replica has."""
        most = max(len(self._units(count, each)) for each in siblings(rank, self._replica_size))
        return most if self._micro_batch_size else min(most, 1)

    def spans(self, batch_size: int) -> dict[int, range]:
        """Every member's places in the batch, by rank. Those of one that has only fillers are another's too."""
        unit = self._micro_batch_size or 1
        count = -(-batch_size // unit)
        units = (
            self._units(count, place) or range(min(self._passes(count, place), 1)) for place in range(self._world_size)
        )
        return {
            rank: range(batch_size)[u.start * unit : u.stop * unit] for rank, u in zip(self._ranks, units, strict=True)
        }

    def _units(self, count: int, rank: int) -> range:
        if self._bounds is None or count < self._world_size:
            return even_share(count, rank, self._world_size)
        if count not in self._edges:
            edges = self._edges[count] = [0]
            for left, bound in zip(reversed(range(self._world_size)), self._bounds, strict=True):
                edges.append(min(max(round(bound * count), edges[-1] + 1), count - left))  # at least one each
        return range(*self._edges[count][rank : rank + 2])

    def record(self, seconds: float) -> None:
        """How long this member computed in a committed step."""
        if self._balance:
            self._seconds.append(seconds)

    def pace(self) -> float:
        """This member's time if it is time to compare, which is so on all at once. Otherwise 0."""
        # The lower quartile, since a disturbance only ever adds time, and a passing one should change no shares.
        return statistics.quantiles(self._seconds)[0] if len(self._seconds) >= _WINDOW else 0.0

    def rebalance(self, paces: Sequence[float], batch_size: int) -> bool:
        """Takes every member's pace, and says whether the shares have changed."""
        if not all(paces):
            return False
        self._seconds.clear()
        count = -(-batch_size // (self._micro_batch_size or 1))
        before = [self._units(count, rank) for rank in range(self._world_size)]
        if not all(before):
            return False
        # Siblings wait for each other, so they have one speed.
        replicas = (siblings(rank, self._replica_size) for rank in range(self._world_size))
        speeds = [statistics.fmean(len(before[r]) for r in each) / max(paces[r] for r in each) for each in replicas]
        ideal = count / sum(speeds)
        # Part of a step's time does not shrink with the share, so each change gets one correction.
        correcting, self._correct_next = self._correct_next, False
        if not correcting and max(paces) < max(ideal * _TOLERANCE, ideal + _WORTHWHILE_SECONDS):
            return False
        self._correct_next = not correcting
        least = max(speeds) * _LEAST_SPEED
        totals = list(itertools.accumulate(max(speed, least) for speed in speeds))
        self._bounds, self._edges = [total / totals[-1] for total in totals], {}
        return before != [self._units(count, rank) for rank in range(self._world_size)]
