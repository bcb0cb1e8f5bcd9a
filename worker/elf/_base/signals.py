"""Requests to leave, by SIGTERM, SIGINT or a call, and what the training loop raises because of them."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from elf._base import forks
from elf._base.frames import is_at_prompt

EXIT_TERMINATED = 143
EXIT_INTERRUPTED = 130
EXIT_REMOVED = 75

_THROW_SECONDS = 10.0


class LeaveHandler:
    """Passes each request on to `leave`. Python lets only the main thread handle signals, so no other installs any."""

    def __init__(self, leave: Callable[[str], None]) -> None:
        self._leave = leave
        self._received: signal.Signals | None = None
        self.is_voluntary = False
        self._deferring = self._interruptible = False
        self._overdue = self._interrupted = False
        self._to_throw: BaseException | None = None
        self._first_thrown_at: float | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            forks.in_child(self._hand_back)
            self._previous = {each: signal.signal(each, self._handle) for each in (signal.SIGTERM, signal.SIGINT)}

    def take_back_from_pdb(self) -> None:
        """On `continue` it takes Ctrl-C over, and its prompt would keep the worker from leaving."""
        if self._previous and getattr(signal.getsignal(signal.SIGINT), "__qualname__", "") == "Pdb.sigint_handler":
            signal.signal(signal.SIGINT, self._handle)

    def restore(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _hand_back(self) -> None:
        """In a forked child, which has no job to leave: whoever terminates it, as a Pool does, waits for its end."""
        self._deferring, self._to_throw = False, None  # in case a handler of the user's calls this one's
        self._previous = {n: handler for n, handler in self._previous.items() if signal.getsignal(n) == self._handle}
        on_interrupt = self._previous.get(signal.SIGINT)
        self.restore()
        if on_interrupt is signal.default_int_handler:
            # Ctrl-C reaches the whole process group, and the worker needs its children until it has left.
            signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, signal.default_int_handler))

    def defer_signals(self, deferring: bool) -> None:
        """While there is a job to leave or a checkpoint to write. At other times a signal takes effect at once."""
        self._deferring = deferring

    def allow_interrupts(self, allowed: bool) -> None:
        """While the training thread is somewhere that it can be thrown out of."""
        self._interruptible = allowed and not self.is_voluntary

    def leave_voluntarily(self) -> None:
        self.is_voluntary = True
        self._leave("it called leave()")

    @property
    def ends_quietly(self) -> bool:
        """Whether the loop of a worker that has left just ends. If not, it raises `exception()`."""
        return self.is_voluntary and not self._received

    def exception(self) -> BaseException:
        if self._received == signal.SIGINT:
            return KeyboardInterrupt()
        return SystemExit(EXIT_TERMINATED if self._received else EXIT_REMOVED)

    def interrupt(self) -> None:
        """From another thread: the time to leave is up, even if the training thread is in a long computation."""
        main = threading.main_thread().ident
        if self._previous and self._interruptible and main:
            self._overdue = True
            signal.pthread_kill(main, signal.SIGTERM)

    def throw(self, error: BaseException) -> None:
        """From another thread, again and again while the training thread hangs: raises `error` in it, once.

        If that does not end the hang, as in a C call or under a bare `except`, the process exits.
        """
        main = threading.main_thread().ident
        if not (self._previous and main):
            return
        if self._first_thrown_at is None:
            self._first_thrown_at, self._to_throw = time.monotonic(), error
            signal.pthread_kill(main, signal.SIGTERM)
        elif time.monotonic() > self._first_thrown_at + _THROW_SECONDS:
            os.write(2, f"elf: exiting, since the training thread cannot be interrupted: {error}\n".encode())
            os._exit(1)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if error := self._to_throw:
            self._to_throw = None
            raise error
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        overdue, self._overdue = self._overdue, False
        if not overdue:
            self._received = self._received or signal.Signals(number)
            self._leave(f"it got {self._received.name}")
        if self._interruptible if overdue else not self._deferring:
            self._interruptible = False  # or the next would cut short the checkpoint that it now writes
            is_swallowed = self._received == signal.SIGINT and is_at_prompt(frame)  # as a KeyboardInterrupt is there
            raise SystemExit(EXIT_INTERRUPTED) if is_swallowed else self.exception()
