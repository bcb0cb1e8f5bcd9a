"""A window: consecutive records of one shard. It is what is transformed, shuffled, announced and read again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from elf._base.tensors import dense, is_plain
from elf._data.fingerprints import fingerprint, leaves
from elf._data.streams.packed import PackedSamples
from elf_proto import elf_pb2 as pb
from elf_proto._description import trait_difference

_SPOTS = 4  # items in each of a digest's marks
_MOST_ELEMENTS = 251  # of an array

Mark = list[Any]  # a fingerprint's text, then its numbers


class WindowId(NamedTuple):
    """Within a lane these sort in the order of reading."""

    epoch: int
    place: int  # of its shard, in that epoch's order
    number: int

    def shares_shard(self, other: "WindowId") -> bool:
        return self[:2] == other[:2]


class WindowInfo(NamedTuple):
    """What every member knows of a window. With it, any of them can read it again, and tell that it is the same."""

    id: WindowId
    records: int
    samples: int
    ends_shard: bool
    state: str | None  # the reader's, at its start. None if that cannot seek
    digest: list[Mark]
    has_drawn: bool  # whether reading its shard has used the global generators so far
    may_differ: bool = False  # it is from a checkpoint, and the data may have been mended since

    @classmethod
    def of(cls, fields: Sequence[Any]) -> "WindowInfo":
        return cls(WindowId(*fields[0]), *fields[1:])

    def plain(self) -> list[Any]:
        return [list(self.id), *self[1:]]

    @property
    def next_id(self) -> WindowId:
        epoch, place, number = self.id
        return WindowId(epoch, place + 1, 0) if self.ends_shard else WindowId(epoch, place, number + 1)

    def matches(self, other: "WindowInfo") -> bool:
        return (self.records, self.samples) == (other.records, other.samples) and are_alike(self.digest, other.digest)


class Window(NamedTuple):
    info: WindowInfo
    samples: PackedSamples | list[Any]
    warnings: list[tuple[str, str]]  # each with its advice, for the worker to log


def mark(items: Sequence[Any], spots: int = _SPOTS, *, every: bool = False) -> Mark:
    """A fingerprint of a few of them, the first and the last included, or of all."""
    spots = max(len(items), spots) if every else spots
    places = dict.fromkeys(spot * (len(items) - 1) // (spots - 1) for spot in range(spots if items else 0))
    trait = fingerprint("", [part for place in places for leaf in leaves(items[place]) for part in _thinned(leaf)])
    return [trait.value, *trait.numbers]


def as_trait(name: str, value: Mark) -> pb.Trait:
    return pb.Trait(name=name, value=value[0], numbers=value[1:])


def are_alike(ours: Sequence[Mark], theirs: Sequence[Mark]) -> bool:
    traits = ([as_trait(str(place), each) for place, each in enumerate(marks)] for marks in (ours, theirs))
    return not trait_difference(next(traits), next(traits), "")


def _thinned(leaf: Any) -> list[Any]:
    if isinstance(leaf, torch.Tensor) and not is_plain(leaf):
        return [leaf] if leaf.is_sparse else []
    if isinstance(leaf, np.ndarray | torch.Tensor):
        elements = (dense(leaf) if isinstance(leaf, torch.Tensor) else leaf).reshape(-1)
        return [elements[:: len(elements) // _MOST_ELEMENTS | 1]]  # an odd stride, so as not to follow one column
    if hasattr(leaf, "__array_interface__") or not hasattr(leaf, "__dict__"):
        return [leaf]
    fields = [each for each in vars(leaf).values() if isinstance(each, np.ndarray | torch.Tensor | int | float | str)]
    return [leaf, *(part for each in fields for part in _thinned(each) if part is not leaf)]
