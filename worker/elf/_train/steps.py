"""What `trainer.steps()` returns. It also finds out how the user's `for` loop over it was left.

Python tells an iterator nothing of that. But a loop drops its iterator as it is left, and at that moment the loop's
frame shows whether an exception is on its way through.
"""

import dis
import gc
import sys
from collections.abc import Callable, Generator, Iterator
from types import FrameType, TracebackType
from typing import Any

from elf._train.step import Step

_SUSPENDED = ("YIELD_VALUE", "RESUME")


class Steps(Generator[Step, None, None]):
    """`on_left` is called as a loop is left early, with the place of the exception if one is the cause."""

    def __init__(
        self, steps: Generator[Step, None, None], on_left: Callable[[str | None], None], on_next: Callable[[], None]
    ) -> None:
        self._steps, self._on_left, self._on_next = steps, on_left, on_next

    def __iter__(self) -> Generator[Step, None, None]:
        """A generator that only the loop holds, even if this object is kept in a variable or a progress bar."""
        try:
            while step := next(self, None):
                yield step
        except GeneratorExit:
            self._on_left(_place_of_exception(sys._getframe().f_back))
            raise

    def send(self, value: None) -> Step:
        self._on_next()
        return self._steps.send(value)

    def throw(self, *exception: Any) -> Step:
        return self._steps.throw(*exception)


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
