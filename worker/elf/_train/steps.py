"""What `trainer.steps()` returns. It also finds out how the user's `for` loop over it was left.

Python tells an iterator nothing of that. But a loop drops its iterator as it is left, and at that moment the loop's
frame shows whether an exception is on its way through.
"""

import dis
import gc
import sys
from collections.abc import Generator, Iterator
from types import FrameType, TracebackType
from typing import Any

from elf._train.engine import StepEngine
from elf._train.step import Step

_SUSPENDED = ("YIELD_VALUE", "RESUME")


class Loop:
    """What is known of the user's loop over one phase. It does not hold the iterator, whose end tells of a `break`."""

    def __init__(self, engine: StepEngine) -> None:
        self.engine = engine
        self.is_dropped = False  # whether the iterator is gone before its end
        self.exception_at: str | None = None  # where one has left the loop

    def steps(self) -> Generator[Step, None, None]:
        while record := self.engine.begin_step():
            try:
                yield Step(self.engine, record)
            except GeneratorExit:  # a `break`, or an exception: `Steps` and the `with` block can tell which
                self.is_dropped = True
                raise
            self.engine.end_step()

    def on_left(self, exception_at: str | None) -> None:
        self.exception_at = exception_at
        self.engine.on_loop_left(raised=exception_at is not None)

    def on_next(self) -> None:
        self.exception_at = None
        self.engine.on_next_step()


class Steps(Generator[Step, None, None]):
    """With no `loop` it yields nothing."""

    def __init__(self, loop: Loop | None) -> None:
        self._loop = loop
        self._steps = loop.steps() if loop else (each for each in list[Step]())

    def __iter__(self) -> Generator[Step, None, None]:
        """A generator that only the loop holds, even if this object is kept in a variable or a progress bar."""
        try:
            while step := next(self, None):
                yield step
        except GeneratorExit:
            assert self._loop
            self._loop.on_left(_place_of_exception(sys._getframe().f_back))
            raise

    def send(self, value: None) -> Step:
        if self._loop:
            self._loop.on_next()
        return self._steps.send(value)

    def throw(self, *exception: Any) -> Step:
        return self._steps.throw(*exception)

    def close(self) -> None:
        """Like a `break`."""
        if self._loop and not (self._loop.engine.phase.final or self._loop.exception_at or sys.exception()):
            self._loop.on_left(None)
        super().close()


def _place_of_exception(frame: FrameType | None) -> str | None:
    while frame and _instruction(frame) in _SUSPENDED:  # a generator that wraps this one, and is being closed too
        frame = frame.f_back
    if frame is None or _instruction(frame) == "POP_TOP":  # a `break` or a `return`
        return None
    if _instruction(frame) == "RERAISE" or any(each.tb_lasti == frame.f_lasti for each in _tracebacks(frame)):
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return None


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _tracebacks(frame: FrameType) -> Iterator[TracebackType]:
    """`sys.exception()` shows nothing until the exception is caught."""
    return (each for each in gc.get_referrers(frame) if isinstance(each, TracebackType))
