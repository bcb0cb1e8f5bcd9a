"""Notices a training thread that has stopped moving in the user's code, and says where."""

import os
import sys
import threading
import time
import traceback

from structlog.typing import FilteringBoundLogger

from elf._base.frames import current_frames, is_at_prompt

_LOOK_SECONDS = 0.3
_LONGEST_TICK = 1.0  # in a longer one the whole process stood still, which is not the user's code's doing
_LEAST_GRACE_SECONDS = 60.0
_FRAMES_SHOWN = 2


class HangDetector:
    """The training thread restarts it, which reads no clock. The watchdog's thread checks it."""

    def __init__(self, timeout: float, log: FilteringBoundLogger) -> None:
        self._timeout, self._log = timeout, log
        self._thread: int | None = None  # None while it is disarmed
        self.moves = self._moves_seen = 0
        self._seconds, self._checked_at = 0.0, time.monotonic()
        self._stack = ""

    def restart(self) -> None:
        self.note_progress()
        self._thread = threading.get_ident()

    def note_progress(self) -> None:
        self.moves += 1

    def disarm(self) -> None:
        self._thread = None

    @property
    def is_hopeless(self) -> bool:
        """A member that was only slow gets as long again to come back."""
        return self._seconds > self._timeout + max(self._timeout, _LEAST_GRACE_SECONDS)

    def check(self, *, waiting: bool) -> str:
        """The thread's innermost frames if its time is up, else nothing. Waiting for others counts as moving."""
        now, thread, moves = time.monotonic(), self._thread, self.moves
        elapsed, self._checked_at = min(now - self._checked_at, _LONGEST_TICK), now
        if waiting or thread is None or moves != self._moves_seen:
            self._moves_seen, self._seconds, self._stack = moves, 0.0, ""
            return ""
        self._seconds += elapsed
        if self._seconds > self._timeout and not self._stack:
            frames = traceback.extract_stack(current_frames().get(thread))
            self._log.error("stuck for longer than step_timeout", stack="".join(frames.format()))
            self._stack = _summary(frames)
        return self._stack


class DebuggerDetector:
    """Walks the threads' stacks only while the training thread is not moving."""

    def __init__(self) -> None:
        self._moves, self._looked_at, self._found = 0, time.monotonic(), False

    def check(self, moves: int) -> bool:
        now = time.monotonic()
        if moves != self._moves:
            self._moves, self._looked_at, self._found = moves, now, False
        elif now - self._looked_at >= _LOOK_SECONDS:
            self._looked_at, self._found = now, any(map(is_at_prompt, current_frames().values()))
        return self._found


def _summary(frames: traceback.StackSummary) -> str:
    """The innermost frames, and the innermost of those that are in no installed library."""
    own = [frame for frame in frames if not frame.filename.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib"))]
    shown = [frame for frame in reversed(frames) if frame in frames[-_FRAMES_SHOWN:] + own[-_FRAMES_SHOWN:]]
    return " < ".join(f"{os.path.basename(frame.filename)}:{frame.lineno} in {frame.name}" for frame in shown)
