"""One lane as this member reads it: the windows that it holds, and those that it has asked its reader for."""

import itertools
from collections.abc import Hashable

from elf._data.streams.readers import Delivery, Order, Readers
from elf._data.streams.windows import Window, WindowId, WindowInfo
from elf_proto._errors import ElfError


class Feed:
    def __init__(self, key: Hashable, readers: Readers, tickets: "itertools.count[int]") -> None:
        self.key, self._readers, self._tickets = key, readers, tickets
        self.windows: dict[WindowId, Window] = {}
        self.failure: tuple[WindowId, ElfError] | None = None
        self._ticket = 0
        self._next: WindowId | None = None  # what the reader will deliver
        self._due = 0  # how many

    @property
    def is_awaited(self) -> bool:
        return self._next is not None and self._due > 0

    def first_missing(self, start: WindowId) -> tuple[WindowId, WindowInfo | None]:
        """From `start` on. Also the window before it, if that is here."""
        before = None
        while window := self.windows.get(start):
            start, before = window.info.next_id, window.info
        return start, before

    def ask(self, start: WindowId, anchor: WindowInfo | None, count: int, stop: int, *, may_block: bool) -> bool:
        """Has `count` windows read. Returns whether the reader has to find that place first."""
        # A reader that is stopped within a window would have to begin its shard again.
        is_on_its_way = self._next and self._due and self._next.shares_shard(start) and self._next < start
        if self.failure and self.failure[0] == start:
            return False
        if self._next == start or is_on_its_way:
            if not is_on_its_way and count > self._due:
                self._readers.order(self.key, Order(self._ticket, count - self._due))
                self._due = count
            return False
        self._ticket, self._next, self._due, self.failure = next(self._tickets), start, count, None
        self._readers.order(self.key, Order(self._ticket, count, start, anchor, stop, may_block))
        return True

    def take(self, delivery: Delivery) -> Window | None:
        if delivery.ticket != self._ticket or self._next is None:
            return None
        if isinstance(result := delivery.result, ElfError):
            self.failure, self._next = (self._next, result), None
            return None
        self.windows[result.info.id] = result
        self._next, self._due = result.info.next_id, self._due - 1
        return result

    def stop(self) -> None:
        """It keeps its windows."""
        if self._ticket:
            self._readers.order(self.key, None)
        self._ticket, self._next, self.failure = 0, None, None

    def drop_before(self, first: WindowId) -> None:
        for each in [each for each in self.windows if each < first]:
            del self.windows[each]
