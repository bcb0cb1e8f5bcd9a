"""Where this process's threads are. It reads no source file, since the storage may be what hangs."""

import sys
import threading
import traceback
from types import FrameType

from elf._base.frames import current_frames
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_LIST_ENTRIES, MAX_STACK_BYTES

_WAITS = ("elf._comm.", "elf._client.")
_PLUMBING = (*_WAITS, "elf._base.", "elf_controller.", "elf_proto.", "grpc.", "pynvml.", "tqdm.")
_WAITING = "(waiting for other members or the controller)"


def report_stacks(training_thread: int, *, waiting: bool) -> list[pb.Stack]:
    """The training thread's, and then those of other threads that run more than plumbing."""
    innermost, stacks, room = current_frames(), [], MAX_STACK_BYTES
    frames = _outermost_first(innermost.pop(training_thread, None))
    stacks.append(pb.Stack(frames=_up_to_the_wait(frames) if waiting else _lines(frames), waiting=waiting))
    for thread in threading.enumerate():
        frames = _outermost_first(innermost.get(thread.ident or 0))
        if not all(_is_plumbing(frame) for frame, _ in frames):
            stacks.append(pb.Stack(thread=_text(thread.name) or "?", frames=_lines(frames)))
    return stacks[:1] + [stack for stack in stacks[1:MAX_LIST_ENTRIES] if (room := room - stack.ByteSize()) > 0]


def _outermost_first(innermost: FrameType | None) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_stack(innermost))[::-1] if innermost else []


def _up_to_the_wait(frames: list[tuple[FrameType, int]]) -> list[str]:
    """Members in one wait are at different lines of its loop, and would not be folded together."""
    depth = next((depth for depth, (frame, _) in enumerate(frames) if _module(frame).startswith(_WAITS)), None)
    return [*_lines(frames[:depth]), _WAITING][-MAX_LIST_ENTRIES:]


def _lines(frames: list[tuple[FrameType, int]]) -> list[str]:
    return [_text(f"{f.f_code.co_filename}:{line} in {f.f_code.co_name}") for f, line in frames[-MAX_LIST_ENTRIES:]]


def _is_plumbing(frame: FrameType) -> bool:
    module = _module(frame)
    return module.startswith(_PLUMBING) or module.partition(".")[0] in sys.stdlib_module_names


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _text(text: str) -> str:
    return text.encode(errors="replace").decode()[-400:]
