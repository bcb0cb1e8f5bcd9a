"""Looks at where threads are."""

import gc
import sys
import threading
import traceback
from types import FrameType

_looking = threading.Lock()


def current_frames() -> dict[int, FrameType]:
    """Before Python 3.12, a garbage collection inside this call can deadlock the process (CPython issue 106883)."""
    with _looking:
        if sys.version_info >= (3, 12) or not gc.isenabled():
            return sys._current_frames()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            gc.enable()


def is_at_prompt(innermost: FrameType | None) -> bool:
    """That of pdb, or of a debugger built on it."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    return any(frame.f_code.co_name == "interaction" and frame.f_globals.get("__name__") == "pdb" for frame in frames)
