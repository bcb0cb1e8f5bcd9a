"""Runs lanes' readers in this process, for a while at a time. A loader process has one of these too."""

import time
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from elf._client.watchdog import Watchdog
from elf._data.streams.lane_reader import LaneReader
from elf._data.streams.shard import Pulse, Reading, Work
from elf._data.streams.windows import Window, WindowId, WindowInfo
from elf_proto._errors import DataError, ElfError

_T = TypeVar("_T")

_LONGEST_TICK = 0.25  # in a longer one the whole process stood still


class Order(NamedTuple):
    """To read that many windows of a lane, fewer if it ends at the place `stop`. With no `start`, that many more."""

    ticket: int
    windows: int
    start: WindowId | None = None
    anchor: WindowInfo | None = None
    stop: int = 0
    may_block: bool = True


class Delivery(NamedTuple):
    key: Hashable
    ticket: int
    result: Window | ElfError  # nothing follows an error


class Readers(Protocol):
    """Each `key` has a reader of its own."""

    works_ahead: bool  # whether they read while this process does other things

    def order(self, key: Hashable, order: Order | None) -> None:
        """None closes that reader."""

    def collect(self, keys: Collection[Hashable], seconds: float) -> list[Delivery]:
        """What is ready. Spends up to about that long, until one of `keys` has something."""

    def call(self, function: Callable[[Reading, Pulse], Work[_T]]) -> _T:
        """Runs it where the readers run."""

    def close(self) -> None: ...


class Deadline:
    """For the user's code to get one record further."""

    def __init__(self, reading: Reading, pulse: Pulse, seconds: float) -> None:
        self._spec, self._pulse, self._seconds = reading.spec, pulse, seconds
        self._seen: list[int] = []
        self._waited, self._checked_at = 0.0, time.monotonic()

    def check(self, *, is_reading: bool = True) -> DataError | None:
        now, cells = time.monotonic(), self._pulse.cells[:]
        elapsed, self._checked_at = min(now - self._checked_at, _LONGEST_TICK), now
        self._waited, self._seen = self._waited + elapsed if is_reading and cells == self._seen else 0.0, list(cells)
        if self._waited <= self._seconds:
            return None
        return DataError(
            f"reading or transforming hangs at {self._pulse.place(self._spec)}: it has got no further in "
            f"{self._seconds:g} s. If it is only slow, pass a longer timeout="
        )


@dataclass
class _Task:
    reader: LaneReader
    order: Order
    count: int
    work: Work[Window] | None = None


class LocalReaders:
    """`Readers`. After `watch`, a read that hangs is ended through `throw`, from another thread."""

    works_ahead = False

    def __init__(self, reading: Reading, pulse: Pulse) -> None:
        self._reading, self._pulse = reading, pulse
        self._tasks: dict[Hashable, _Task] = {}
        self._watchdog: Watchdog | None = None
        self._is_reading = False
        self._hang: DataError | None = None

    def watch(self, seconds: float, throw: Callable[[BaseException], None]) -> None:
        deadline = Deadline(self._reading, self._pulse, seconds)

        def tick() -> None:
            self._hang = self._hang or deadline.check(is_reading=self._is_reading)
            if self._hang and self._is_reading:
                throw(self._hang)

        self._watchdog = Watchdog(tick)

    @property
    def busy(self) -> list[Hashable]:
        return [key for key, task in self._tasks.items() if task.count]

    def order(self, key: Hashable, order: Order | None) -> None:
        task = self._tasks.get(key)
        if order is None:
            self._tasks.pop(key, None)
        elif order.start:
            reader = task.reader if task else LaneReader(self._reading, self._pulse)
            self._tasks[key] = _Task(reader, order, order.windows)
        elif task and task.order.start:
            task.count += order.windows

    def collect(self, keys: Collection[Hashable], seconds: float) -> list[Delivery]:
        until = time.monotonic() + seconds
        for key in keys:
            while (task := self._tasks.get(key)) and task.count:
                if result := self._advance(task):
                    return [Delivery(key, task.order.ticket, result)]
                if time.monotonic() > until:
                    return []
        return []

    def _advance(self, task: _Task) -> Window | ElfError | None:
        order = task.order
        assert order.start
        task.work = task.work or task.reader.read(order.start, order.anchor, may_block=order.may_block)
        try:
            self._step(task.work)
            return None
        except StopIteration as done:
            window: Window = done.value
        except ElfError as error:
            if self._hang:
                raise self._hang from None
            task.order, task.count, task.work = order._replace(start=None), 0, None
            return error
        following = window.info.next_id if window.info.next_id.place < order.stop else None
        task.order, task.work = order._replace(start=following, anchor=window.info), None
        task.count = task.count - 1 if following else 0
        return window

    def call(self, function: Callable[[Reading, Pulse], Work[_T]]) -> _T:
        work = function(self._reading, self._pulse)
        try:
            while True:
                self._step(work)
        except StopIteration as done:
            result: _T = done.value
            return result
        finally:
            work.close()

    def _step(self, work: Work[Any]) -> None:
        self._is_reading = True
        try:
            next(work)
        finally:
            self._is_reading = False
            if self._hang:  # even if the user's code has caught it, and passed over a record
                raise self._hang

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.close()
        self._tasks.clear()
