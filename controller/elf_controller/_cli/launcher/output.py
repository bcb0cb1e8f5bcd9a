"""A launcher's standard output and error. Threads do the writing, so that a reader who stops cannot stop it."""

import io
import math
import os
import select
import sys
import threading
import time
from contextlib import redirect_stderr, suppress
from typing import Self

# Unwritten bytes beyond which workers must wait. Those that are told to stop get more room, to leave in good order.
_BACKLOG_BYTES = 1 << 20
_STOPPING_BACKLOG_BYTES = 16 << 20
_LOG_BACKLOG_BYTES = 32 << 20  # beyond which our own lines are dropped: the controller cannot wait
_WRITE_BYTES = 1 << 16

_STALL_SECONDS = 600.0  # for a reader that takes nothing once the workers have ended, such as a pager
_LAST_LINES_SECONDS = 1.0
_POLL_SECONDS = 0.01


class Outlet:
    """Bytes on their way to one descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.limit = _BACKLOG_BYTES
        self.written_at = 0.0
        self._descriptor = descriptor
        self._backlog = bytearray()
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._run, name="elf-output", daemon=True).start()

    @property
    def backlog(self) -> int:
        return len(self._backlog)

    @property
    def is_full(self) -> bool:
        return self.backlog >= self.limit

    def put(self, data: bytes) -> None:
        """Never waits. The caller holds back while this is full."""
        with self._changed:
            self._backlog += data
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while chunk := self._next_chunk():
            count = self._write(chunk)
            with self._changed:
                del self._backlog[:count]
            self.written_at = time.monotonic()

    def _next_chunk(self) -> bytearray | None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._closed)
            return None if self._closed else self._backlog[:_WRITE_BYTES]

    def _write(self, chunk: bytearray) -> int:
        try:
            select.select([], [self._descriptor], [])  # whoever shares it may have made it non-blocking
            return os.write(self._descriptor, chunk)
        except BlockingIOError:
            return 0
        except OSError:  # training goes on if the terminal, or the reader, has gone
            return len(chunk)


class _Log(io.StringIO):
    """Stands in for `sys.stderr`."""

    def __init__(self, outlet: Outlet) -> None:
        super().__init__()
        self._outlet, self._is_terminal = outlet, sys.stderr.isatty()

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, text: str) -> int:
        if self._outlet.backlog < _LOG_BACKLOG_BYTES:
            self._outlet.put(text.encode(errors="backslashreplace"))
        return len(text)


class Output:
    """Inside its `with` block, `sys.stderr` never waits either. The block's end waits for the readers."""

    def __init__(self) -> None:
        self.out = Outlet(1)
        self.err = self.out if _are_one_file(1, 2) else Outlet(2)  # two writers would cut into each other's lines
        self._redirection = redirect_stderr(_Log(self.err))
        self._deadline = math.inf

    def end_by(self, deadline: float) -> None:
        """What has not been read by then is dropped. A signal handler may call this."""
        self._deadline = deadline
        self.out.limit = self.err.limit = _STOPPING_BACKLOG_BYTES

    def __enter__(self) -> Self:
        self._redirection.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        since = time.monotonic()
        try:
            while (self.out.backlog or self.err.backlog) and time.monotonic() < self._give_up_at(since):
                time.sleep(_POLL_SECONDS)
        finally:
            self._redirection.__exit__(None, None, None)
            self.out.close()
            self.err.close()

    def _give_up_at(self, since: float) -> float:
        stalled = max(since, self.out.written_at, self.err.written_at) + _STALL_SECONDS
        return min(stalled, max(self._deadline, since + _LAST_LINES_SECONDS))


def _are_one_file(first: int, second: int) -> bool:
    with suppress(OSError):
        return os.path.sameopenfile(first, second)
    return False
