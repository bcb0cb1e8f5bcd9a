"""Gets a member its parts of each step, and tells the loader which will follow so that it can work ahead."""

from collections.abc import Iterator
from typing import Any

from elf._base.seeding import derive
from elf._data.loader import Loader, Request
from elf._data.schedule import Cursor, Plan
from elf._data.shares import Shares


class Feed:
    def __init__(self, plan: Plan, loader: Loader) -> None:
        self._plan, self._loader = plan, loader

    def load(self, cursor: Cursor, shares: Shares, place: int, part: range) -> Any:
        """`part` is at `place` in this member's share of the step."""
        return self._loader.load(self._request(cursor, part), self._requests(cursor, shares, place + 1))

    def preload(self, cursor: Cursor, shares: Shares) -> None:
        """Loads this member's first part from that step on."""
        if request := next(self._requests(cursor, shares, 0), None):
            self._loader.preload(request)

    def _request(self, cursor: Cursor, part: range) -> Request:
        return Request(derive(self._plan.seed, "load", cursor.step, part.start), self._plan.indices(cursor, part))

    def _requests(self, cursor: Cursor, shares: Shares, skip: int) -> Iterator[Request]:
        """This member's parts from there to the job's end, if its share stays as it is."""
        plan = self._plan
        while not plan.is_over(cursor) and shares.of(plan.batch_size).parts:
            parts = shares.of(plan.size(cursor)).parts
            yield from (self._request(cursor, part) for part in parts[skip:])
            if not parts and cursor.offset == 0:
                return  # a whole epoch is too small to give it any
            cursor, skip = plan.after(cursor), 0
