"""Cutting what a worker says down to a size that the controller can keep."""

from typing import TypeVar

from google.protobuf.message import Message

from elf_proto._limits import MAX_COUNT, MAX_REASON_CHARS

M = TypeVar("M", bound=Message)


def bounded(message: M) -> M:
    """A copy with texts and counts clipped, and without maps or unknown fields.

    Keeping a part of a received message, rather than a copy, would keep all of it in memory.
    """
    parts: dict[str, object] = {}
    for part, value in message.ListFields():
        if isinstance(value, Message):
            parts[part.name] = bounded(value)
        elif isinstance(value, str):
            parts[part.name] = value[:MAX_REASON_CHARS]
        elif isinstance(value, int):
            parts[part.name] = min(value, MAX_COUNT)
        elif isinstance(value, float):
            parts[part.name] = value
    return type(message)(**parts)
