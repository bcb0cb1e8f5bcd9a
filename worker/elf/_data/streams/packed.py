"""A window's samples in a few blocks of memory, until they are needed.

A transform allocates its samples among its own temporaries. Many lanes' worth of them, kept for long, leave the heap
full of holes, which slows every later `malloc`: a tokenizer by a quarter.
"""

import io
import pickle
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from elf._base.tensors import is_plain
from elf._data.streams import wire

_CHUNK = 64  # samples
_MOST_BYTES = 16 * 2**20  # larger samples gain nothing, and overlapping views would take more memory than they do now


class _Chunk(NamedTuple):
    """A pickle without its vectors, which are joined by type: that is several times faster than pickling each."""

    rest: bytes
    vectors: dict[torch.dtype, tuple[torch.Tensor, list[int]]]

    @classmethod
    def of(cls, samples: list[Any]) -> "_Chunk":
        found = defaultdict(list)

        def reduce(tensor: torch.Tensor) -> Any:
            if tensor.dim() != 1 or tensor.requires_grad or not (tensor.is_cpu and is_plain(tensor)):
                return wire.reduce_tensor(tensor)
            found[tensor.dtype].append(tensor)
            return _next_vector, (tensor.dtype,)

        wire.dump(samples, file := io.BytesIO(), reduce)
        return cls(
            file.getvalue(), {kind: (torch.cat(each), [*map(torch.numel, each)]) for kind, each in found.items()}
        )

    def samples(self) -> list[Any]:
        vectors = {kind: iter(joined.split_with_sizes(sizes)) for kind, (joined, sizes) in self.vectors.items()}
        unpickler = _Unpickler(io.BytesIO(self.rest))
        unpickler.next_vector = lambda kind: next(vectors[kind])
        return list(unpickler.load())


def _next_vector() -> None:
    """Only its name is used."""


class _Unpickler(pickle.Unpickler):
    next_vector: Any

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.next_vector if found is _next_vector else found


class PackedSamples:
    """It can be sliced as their list can."""

    def __init__(self, chunks: list[_Chunk], length: int) -> None:
        self._chunks, self._length = chunks, length
        self._open = 0, chunks[0].samples()

    def __reduce__(self) -> Any:
        return PackedSamples, (self._chunks, self._length)

    def __getitem__(self, span: slice) -> list[Any]:
        (start, stop, _), samples = span.indices(self._length), []
        while start < stop:
            number, offset = divmod(start, _CHUNK)
            if self._open[0] != number:
                self._open = number, self._chunks[number].samples()
            samples += self._open[1][offset : offset + stop - start]
            start += _CHUNK - offset
        return samples


def packed(samples: list[Any]) -> PackedSamples | list[Any]:
    """The list itself if they are few, large, or cannot be pickled."""
    if len(samples) > _CHUNK:
        with suppress(Exception):  # pickle raises several kinds
            if len(wire.dumps(samples[0])) * len(samples) <= _MOST_BYTES:
                starts = range(0, len(samples), _CHUNK)
                return PackedSamples([_Chunk.of(samples[start : start + _CHUNK]) for start in starts], len(samples))
    return samples
