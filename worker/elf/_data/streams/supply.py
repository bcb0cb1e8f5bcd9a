"""Keeps the lanes supplied: who reads which, and what the members tell each other of it.

All members make the same calls, and from what they have in common each can tell when an exchange is due. Every lane
has a member that should read it. Until that one has found its place, whoever has the lane open reads on.
"""

import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from structlog.typing import FilteringBoundLogger

from elf._base.warnings import Warnings
from elf._data.streams.feed import Feed
from elf._data.streams.lane_reader import REPEATABLE, cut_short
from elf._data.streams.readers import Readers
from elf._data.streams.rotation import Lane, Piece, Position, Rotation
from elf._data.streams.shard import Reading
from elf._data.streams.windows import WindowId, WindowInfo
from elf._data.streams.wire import KnownClasses
from elf_proto._errors import DataError

_ROUND_SECONDS = 0.25  # of reading between two exchanges, so that a long replay is never taken for a hang
_CATCH_UP_SHARE = 0.15  # of the time, for a member that has no loader process
_LONGEST_CATCH_UP_SECONDS = 1.0
_MOST_WINDOWS = 3  # of a lane that such a member reads ahead


class Peers(Protocol):
    """As a `Group` has it."""

    rank: int
    size: int

    def exchange(self, call: str, payload: bytes = b"") -> list[bytes]: ...

    def exchange_each(self, call: str, payloads: Sequence[bytes]) -> list[bytes]: ...


class Supply:
    """Call `begin` first, and again in each new group. `progress` is called while it reads."""

    def __init__(
        self, reading: Reading, readers: Readers, prefetch: int, progress: Callable[[], None], log: FilteringBoundLogger
    ) -> None:
        self.classes = KnownClasses()
        self.lengths = np.zeros(reading.spec.shards if reading.spec.has_fixed_lengths else 0, np.int64)  # in records
        self.warnings, self._log = Warnings(log), log
        self._reading, self._spec, self._readers = reading, reading.spec, readers
        self._prefetch, self._progress = prefetch, progress
        self._feeds: dict[Hashable, Feed] = {}
        self._tickets = itertools.count(1)
        self._duties: list[Lane] = []  # the lanes whose next window this member has to read
        self._behind: list[Lane] = []  # those in which it is finding its place
        self._windows_a_batch = 1
        self._overtime, self._caught_up_at = 0.0, time.monotonic()

    @property
    def position(self) -> Position:
        return self._rotation.position

    def begin(self, peers: Peers, position: Position) -> None:
        self.peers, self._rotation = peers, Rotation(position, self._spec.shards)
        self._has_logged_replay = False
        self.release(position)
        self._exchange()

    def begin_next_epoch(self) -> None:
        start = Position.at_start(self._rotation.epoch + 1, self._spec.shards, self._spec.lanes)
        self._rotation, self._duties, self._behind = Rotation(start, self._spec.shards), [], []

    def has(self, count: int) -> bool:
        """Whether the epoch has that many samples left."""
        if self._rotation.left < count:
            self._fill(count)
        return self._rotation.left >= count

    def cut(self, count: int) -> list[Piece]:
        """The next batch. Its windows are kept until `release`."""
        self._fill(count)
        pieces = self._rotation.take(count)
        if any(piece.stop == piece.info.samples for piece in pieces):
            self._windows_a_batch = len(pieces) // len({piece.lane for piece in pieces})
            self._direct()
        self._work_on_the_side()
        return pieces

    def release(self, position: Position) -> None:
        """Nothing before that position will be needed, unless the job goes back."""
        for number, lane in enumerate(position.lanes):
            if feed := self._feeds.get(number):
                feed.drop_before(lane.window)

    def samples(self, piece: Piece) -> list[Any]:
        """If this member does not have their window, it reads that now, however long it takes."""
        window = self._feed(piece.lane).windows.get(piece.info.id)
        while window is None:
            feed = self._feed(("for itself", piece.lane))
            feed.drop_before(piece.info.id)
            if (window := feed.windows.get(piece.info.id)) is None:
                feed.ask(piece.info.id, piece.info, 1, self._spec.shards, may_block=True)
                self._collect([feed.key], _ROUND_SECONDS)
                if feed.failure:
                    raise feed.failure[1]
            else:
                self._require_same(window.info, piece.info)
        return window.samples[piece.start : piece.stop]

    # Who reads what

    def _readers_of(self, lane: Lane) -> range:
        """Those that should. If a replay would have to go through all of the data, each is a standby for the rest."""
        if self._spec.shards == 1 and not self._spec.can_seek:
            return range(self.peers.size)
        rank = lane.number * self.peers.size // self._spec.lanes
        return range(rank, rank + 1)

    def _reader_of_next(self, lane: Lane) -> int:
        """One that is certain to read the lane's next window."""
        wanted = self._readers_of(lane)
        if not lane.windows or lane.windows[-1].ends_shard:
            return wanted[0]
        holders = lane.holders[lane.windows[-1].id]
        return next((rank for rank in holders if rank in wanted), holders[0])

    def _direct(self) -> None:
        """Brings this member's readers into line with what is known."""
        self._duties, self._behind, rank = [], [], self.peers.rank
        depth = 1 + self._prefetch * self._windows_a_batch if self._readers.works_ahead else 0
        for lane in self._rotation.lanes:
            feed = self._feed(lane.number)
            if feed.failure and feed.failure[0] in lane.holders:  # another member could read it
                raise feed.failure[1]
            if lane.has_ended or not (rank in self._readers_of(lane) or rank == self._reader_of_next(lane)):
                feed.stop()
            elif lane.next_id.number and lane.windows and lane.windows[-1].id not in feed.windows:
                self._behind.append(lane)
                self._ask(lane, lane.windows[-1].id, max(depth, 1), is_urgent=False)
            else:
                self._duties.append(lane)
                if (held := sum(each >= lane.position.window for each in feed.windows)) < depth:
                    self._ask(lane, lane.next_id, depth - held, is_urgent=True)

    def _ask(self, lane: Lane, start: WindowId, count: int, *, is_urgent: bool) -> None:
        feed = self._feed(lane.number)
        wanted, before = feed.first_missing(start)
        if not lane.includes(wanted):
            return
        anchor = lane.known(wanted) or ((before or lane.windows[-1]) if wanted.number else None)
        # While this process is in one long call, the others would wait for it.
        may_block = is_urgent or self._readers.works_ahead
        if feed.ask(wanted, anchor, count, lane.stop, may_block=may_block) and anchor and anchor.state is None:
            self._log_replay(anchor)

    def _log_replay(self, anchor: WindowInfo) -> None:
        if self._has_logged_replay:
            return
        self._has_logged_replay, records = True, anchor.id.number * self._spec.window + anchor.records
        if self._spec.shards > 1:
            self._log.info("reading shards from their start, since the reader cannot seek", records_in_first=records)
        else:
            advice = (
                "each join and resume reads the epoch so far again. To avoid that, give the dataset state_dict and "
                "load_state_dict, or pass its shards to elf.Stream. Of Hugging Face's, leave out .shuffle(), and draw "
                "no random numbers if there is a batched map"
            )
            self._log.warning("replaying a dataset that cannot seek", records=records, advice=advice)

    # Reading

    def _fill(self, count: int) -> None:
        while short := self._rotation.short_lanes(count):
            self._progress()
            self._direct()
            self._read_for_a_round(short)
            self._exchange()

    def _read_for_a_round(self, short: list[Lane]) -> None:
        until, lanes = time.monotonic() + _ROUND_SECONDS, [lane for lane in short if lane in self._duties]
        if not self._readers.works_ahead:
            # While it would wait for a member that reads, it reads as much. Otherwise they would take turns at waiting.
            spare = max(Counter(map(self._reader_of_next, short)).values()) - len(lanes)
            others = [lane for lane in self._duties if lane not in lanes and len(lane.windows) < _MOST_WINDOWS]
            lanes += sorted(others, key=lambda lane: lane.left)[: max(spare, 0)]
        self._collect((), 0)
        for lane in lanes:
            feed = self._feed(lane.number)
            while lane.next_id not in feed.windows and (left := until - time.monotonic()) > 0:
                self._ask(lane, lane.next_id, 1, is_urgent=True)
                if feed.failure and lane in short:
                    raise feed.failure[1]
                if feed.failure:
                    break
                self._collect([feed.key], left)

    def _work_on_the_side(self) -> None:
        if self._readers.works_ahead:
            if any(feed.is_awaited for feed in self._feeds.values()) and self._collect((), 0):
                self._direct()
            return
        now = time.monotonic()
        until = now + min((now - self._caught_up_at) * _CATCH_UP_SHARE, _LONGEST_CATCH_UP_SECONDS) - self._overtime
        while self._behind and (left := until - time.monotonic()) > 0:
            self._collect([lane.number for lane in self._behind], left)
            self._direct()
        self._caught_up_at = time.monotonic()
        self._overtime = max(self._caught_up_at - until, 0) if self._behind else 0

    def _collect(self, keys: Sequence[Hashable], seconds: float) -> bool:
        deliveries = self._readers.collect(keys, seconds)
        for delivery in deliveries:
            if window := self._feeds[delivery.key].take(delivery):
                self.classes.learn(window.samples)
                for event, advice in window.warnings:
                    self.warnings.once(event, advice)
        return bool(deliveries)

    def _feed(self, key: Hashable) -> Feed:
        if key not in self._feeds:
            self._feeds[key] = Feed(key, self._readers, self._tickets)
        return self._feeds[key]

    # Telling the others

    def _exchange(self) -> None:
        lanes = self._rotation.lanes
        own = [[lane.number, info.plain()] for lane in lanes for info in self._news(lane)]
        for rank, message in enumerate(self.peers.exchange("the windows of a stream", json.dumps(own).encode())):
            for number, fields in json.loads(message):
                lane, info = lanes[number], WindowInfo.of(fields)
                if info.id in lane.holders:
                    self._require_same(info, lane.known(info.id))
                lane.hear(rank, info)
                if self._has_fixed_length(info):
                    self.lengths[self._reading.shard_of(info.id)] = self._length(info)
        for lane in lanes:
            lane.settle()
        self._direct()

    def _news(self, lane: Lane) -> Iterator[WindowInfo]:
        """What is wrong with a window is raised here, so that it costs only the member that has read it."""
        windows, following = self._feed(lane.number).windows, lane.next_id
        for known in lane.windows:
            if known.id in windows and self.peers.rank not in lane.holders[known.id]:
                self._require_same(windows[known.id].info, known)
                yield windows[known.id].info
        while window := windows.get(following):
            info, following = window.info, window.info.next_id
            if self._has_fixed_length(info):
                shard = self._reading.shard_of(info.id)
                if self._length(info) < self.lengths[shard]:
                    raise cut_short(self._spec.name(shard, None), self._length(info), self.lengths[shard])
            yield info

    def _has_fixed_length(self, info: WindowInfo) -> bool:
        return info.ends_shard and self._spec.has_fixed_lengths and not info.has_drawn

    def _length(self, last: WindowInfo) -> int:
        return last.id.number * self._spec.window + last.records

    def _require_same(self, own: WindowInfo, known: WindowInfo | None) -> None:
        assert known
        if not (own.matches(known) if self._reading.check else own[:4] == known[:4]):
            raise DataError(f"{self._reading.describe(known)} differ from one worker to another. {REPEATABLE}")
