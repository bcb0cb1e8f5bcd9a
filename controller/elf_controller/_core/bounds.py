"""Cutting what a worker says down to a size that the controller can keep."""

from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.message import Message

from elf_proto._limits import MAX_COUNT, MAX_LIST_ENTRIES, MAX_REASON_CHARS

M = TypeVar("M", bound=Message)


def bounded(message: M) -> M:
    """A copy with texts, counts and lists clipped, and without maps or unknown fields.

    Keeping a part of a received message, rather than a copy, would keep all of it in memory.
    """
    return type(message)(**{part.name: _bounded(value) for part, value in message.ListFields()})


def _bounded(value: Any) -> Any:
    """The commonest types come first, since this sees every field of every report."""
    if isinstance(value, int):
        return value if value < MAX_COUNT else MAX_COUNT
    if isinstance(value, float):
        return value
    if isinstance(value, str):
        return value[:MAX_REASON_CHARS]
    if isinstance(value, Message):
        return bounded(value)
    return None if isinstance(value, Mapping) else [_bounded(each) for each in value[:MAX_LIST_ENTRIES]]
