"""The pages that are open, so that a controller which shuts down can tell them how their jobs ended."""

import asyncio
import socket
import time
from typing import NamedTuple

# A page polls every second, but later in a hidden tab or on a busy machine.
PATIENCE_SECONDS = 5.0
_MAX_PAGES = 256
_MAX_ID_CHARS = 32
_CHECK_SECONDS = 0.01


class _Poll(NamedTuple):
    time: float
    farewell: socket.socket | None  # the connection on which the page is told of the shutdown

    @property
    def is_awaited(self) -> bool:
        is_told = self.farewell is not None and self.farewell.fileno() == -1  # it is closed once all is sent
        return not is_told and time.monotonic() < self.time + PATIENCE_SECONDS


class Viewers:
    def __init__(self) -> None:
        self.closing = False
        self.run_error = ""  # with which the `elf run` that owns this controller ends
        self._polls: dict[str, _Poll] = {}  # each page's last, oldest first

    def note_poll(self, page: str, connection: socket.socket) -> None:
        page = page[:_MAX_ID_CHARS]
        self._polls.pop(page, None)
        self._polls[page] = _Poll(time.monotonic(), connection if self.closing else None)
        if len(self._polls) > _MAX_PAGES:
            del self._polls[next(iter(self._polls))]

    async def see_off(self) -> None:
        """Waits until each page that has polled lately has had one more answer, or is overdue."""
        self.closing, deadline = True, time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and any(poll.is_awaited for poll in self._polls.values()):
            await asyncio.sleep(_CHECK_SECONDS)
