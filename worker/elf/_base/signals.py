"""SIGTERM and SIGINT as requests to leave."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

EXIT_TERMINATED = 143
EXIT_REMOVED = 75


class Signals:
    """Python lets only the main thread handle signals. On any other this does nothing."""

    def __init__(self, leave: Callable[[str], None]) -> None:
        self.received: signal.Signals | None = None
        self.deferring = False  # whether there is a job to leave; if not, a signal takes effect at once
        self.interruptible = False  # whether the training thread is somewhere that it can be thrown out of
        self._leave = leave
        self._overdue = self._interrupted = False
        self._previous: dict[signal.Signals, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = {each: signal.signal(each, self._handle) for each in (signal.SIGTERM, signal.SIGINT)}

    def restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def exit(self) -> BaseException:
        """What a worker that was told to leave raises."""
        if self.received == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(EXIT_TERMINATED if self.received else EXIT_REMOVED)

    def hurry(self) -> None:
        """From another thread: the time to leave is up, even if the training thread is in a long computation."""
        main = threading.main_thread().ident
        if self._previous and self.interruptible and main:
            self._overdue = True
            signal.pthread_kill(main, signal.SIGTERM)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        overdue, self._overdue = self._overdue, False
        if not overdue:
            self.received = self.received or signal.Signals(number)
            self._leave(f"it got {self.received.name}")
        if self.interruptible if overdue else not self.deferring:
            self.interruptible = False  # or the next would cut short the checkpoint that it now writes
            raise self.exit()
