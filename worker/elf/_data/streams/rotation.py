"""Which samples make up a batch: one from each lane in turn. This is what all members know, and it does no I/O.

For a given seed it must give the same batches in every release.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from elf._data.streams.windows import WindowId, WindowInfo


class LanePosition(NamedTuple):
    """A place in a window. If that has never been read, it is the start of a shard, and there is no `info`."""

    window: WindowId
    info: WindowInfo | None = None
    used: int = 0


class Position(NamedTuple):
    epoch: int
    turn: int  # the lane that gives the next sample
    lanes: tuple[LanePosition, ...]

    @classmethod
    def at_start(cls, epoch: int, shards: int, lanes: int) -> "Position":
        return cls(epoch, 0, tuple(LanePosition(WindowId(epoch, lane * shards // lanes, 0)) for lane in range(lanes)))

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "Position":
        lanes = (LanePosition(WindowId(*at), info and WindowInfo.of(info), used) for at, info, used in fields[2])
        return cls(fields[0], fields[1], tuple(lanes))

    def plain(self) -> list[Any]:
        return [self.epoch, self.turn, [[list(at), info and info.plain(), used] for at, info, used in self.lanes]]


class Piece(NamedTuple):
    """Consecutive samples of one window."""

    lane: int
    info: WindowInfo
    start: int
    stop: int
    holders: list[int]  # the ranks that have that window


class Lane:
    """The windows that have been announced, from the lane's position on. Its shards end at the place `stop`."""

    def __init__(self, number: int, position: LanePosition, stop: int) -> None:
        self.number, self.position, self.stop = number, position, stop
        self.windows: deque[WindowInfo] = deque()
        self.holders: dict[WindowId, list[int]] = {}
        self.next_id = position.window  # the first that has not
        self.left = 0  # samples in them
        self.has_ended = not self.includes(self.next_id)

    def includes(self, window: WindowId) -> bool:
        return window.place < self.stop

    def known(self, window: WindowId) -> WindowInfo | None:
        if window in self.holders:
            return next(each for each in self.windows if each.id == window)
        return self.position.info if window == self.position.window else None

    def hear(self, rank: int, info: WindowInfo) -> None:
        """That member has this window. Call `settle` once all are heard."""
        if info.id == self.next_id:
            if not self.windows:  # mended data may have fewer samples there
                self.position = LanePosition(info.id, info, min(self.position.used, info.samples))
                self.left = -self.position.used
            self.windows.append(info)
            self.holders[info.id], self.next_id, self.left = [], info.next_id, self.left + info.samples
            self.has_ended = not self.includes(self.next_id)
        if info.id in self.holders:
            self.holders[info.id].append(rank)

    def settle(self) -> None:
        """Moves past the windows that are spent. The last stays unless it ends its shard: no other leads here."""
        windows = self.windows
        while windows and self.position.used == windows[0].samples and (len(windows) > 1 or windows[0].ends_shard):
            del self.holders[windows.popleft().id]
            self.position = LanePosition(windows[0].id, windows[0]) if windows else LanePosition(self.next_id)

    def take(self, count: int) -> list[Piece]:
        pieces, self.left = [], self.left - count
        while count:
            info, start = self.windows[0], self.position.used
            stop = min(start + count, info.samples)
            pieces.append(Piece(self.number, info, start, stop, self.holders[info.id]))
            count, self.position = count - (stop - start), LanePosition(info.id, info, stop)
            self.settle()
        return pieces


class Rotation:
    def __init__(self, position: Position, shards: int) -> None:
        self.epoch, self._turn, count = position.epoch, position.turn, len(position.lanes)
        self.lanes = [Lane(n, each, (n + 1) * shards // count) for n, each in enumerate(position.lanes)]

    @property
    def position(self) -> Position:
        return Position(self.epoch, self._turn, tuple([lane.position for lane in self.lanes]))

    @property
    def left(self) -> int:
        """Samples that are known of."""
        return sum([lane.left for lane in self.lanes])

    def short_lanes(self, count: int) -> list[Lane]:
        """Those of which more must be known before that many samples can be taken."""
        return [lane for lane, wanted in zip(self.lanes, self._deal(count)[0], strict=True) if wanted > lane.left]

    def take(self, count: int) -> list[Piece]:
        """Fewer at the epoch's end. They are listed lane by lane, so that a share has few lanes' samples."""
        counts, self._turn = self._deal(count)
        return [piece for lane, wanted in zip(self.lanes, counts, strict=True) if wanted for piece in lane.take(wanted)]

    def _deal(self, count: int) -> tuple[list[int], int]:
        """How many each lane gives, supposing that those that are not known to end never do; and whose turn follows."""
        room = [lane.left if lane.has_ended else math.inf for lane in self.lanes]
        counts, turn = [0] * len(room), self._turn
        live = [*range(turn, len(room)), *range(turn)]
        while count and (live := [lane for lane in live if counts[lane] < room[lane]][:count]):
            rounds = int(min(count // len(live), *[room[lane] - counts[lane] for lane in live]))
            for lane in live:
                counts[lane] += rounds
            count, turn = count - rounds * len(live), (live[-1] + 1) % len(room)
        return counts, turn
