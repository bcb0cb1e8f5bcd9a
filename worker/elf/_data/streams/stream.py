"""`Stream`, and the one form that every kind of stream is brought into."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from elf._base.settings import optional_whole_number, whole_number
from elf._data.streams.shard_names import checksum_of, name_of
from elf_proto._errors import UsageError

DEFAULT_LANES = 16  # this and the next decide the order of samples, so they must never change
DEFAULT_WINDOW = 1000
MAX_LANES = 4096
MAX_SHARDS = 10_000_000

Transform = Callable[[list[Any], torch.Generator], Iterable[Any]]


@dataclass(frozen=True)
class StreamSpec:
    """Shards go by their numbers. `open(shard, epoch)` returns something to iterate over."""

    shards: int
    open: Callable[[int, int], Any]
    name: Callable[[int, Any], str]  # of a shard, for errors. It also gets what `open` has returned, or None
    lanes: int = 1
    window: int = DEFAULT_WINDOW
    transform: Transform | None = None
    names_checksum: int = 0
    can_seek: bool = False  # if false, only an open shard shows whether it can
    has_fixed_lengths: bool = False  # a shard has as many records in every epoch, unless reading it draws

    def describe(self) -> dict[str, str]:
        return {
            "the stream's list of shards": f"{self.shards} long, with the checksum {self.names_checksum:08x}",
            "lanes": str(self.lanes),
            "window": str(self.window),
        }


class Stream:
    """Data that is read shard by shard, for `Trainer.steps` and `Trainer.evaluate`. docs/streams.md has the rest.

    `read(shard)` yields a shard's records, always in the same order. `transform(records, generator)` turns a list of up
    to `window` records into any number of samples. `lanes` is how many shards are open at once over the whole job.
    """

    def __init__(
        self,
        shards: Sequence[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        lanes: int | None = None,
        window: int = DEFAULT_WINDOW,
        transform: Transform | None = None,
    ) -> None:
        if not callable(read):
            raise UsageError("read must be a function that yields the records of the shard that it is given")
        if not (transform is None or callable(transform)):
            raise UsageError("transform must be a function (records, generator) that returns samples")
        self.shards, self.read, self.transform = _checked_shards(shards), read, transform
        self.window = whole_number("window", window)
        self.lanes = min(optional_whole_number("lanes", lanes) or DEFAULT_LANES, len(self.shards))
        if self.lanes > MAX_LANES:
            raise UsageError(f"lanes is {self.lanes}; a stream has {MAX_LANES} at most")


def spec_of(stream: Stream) -> StreamSpec:
    return StreamSpec(
        len(stream.shards),
        partial(_open, stream),
        partial(_name, stream),
        stream.lanes,
        stream.window,
        stream.transform,
        checksum_of(stream.shards),
        has_fixed_lengths=True,
    )


def _open(stream: Stream, shard: int, _epoch: int) -> Any:
    return stream.read(stream.shards[shard])


def _name(stream: Stream, shard: int, _opened: Any) -> str:
    return name_of(stream.shards[shard], shard)


def _checked_shards(shards: Any) -> list[Any]:
    if isinstance(shards, str | bytes | os.PathLike):
        raise UsageError(f"shards must be a list, not one path or pattern: pass sorted(glob.glob({str(shards)!r}))")
    if isinstance(shards, Mapping) or not (hasattr(shards, "__len__") and hasattr(shards, "__getitem__")):
        raise UsageError(
            f"shards must be in one order on every worker: pass sorted(...), not a {type(shards).__name__}"
        )
    if not 0 < len(shards) <= MAX_SHARDS:
        raise UsageError(f"a stream needs from 1 to {MAX_SHARDS:,} shards, and this one has {len(shards):,}")
    return list(shards)
