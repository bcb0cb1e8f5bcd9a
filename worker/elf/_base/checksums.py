"""Numbers that stand for tensors' bits. They are computed on the tensors' own device."""

import hashlib
from collections.abc import Iterable

import torch
from torch import nn

from elf._base.shards import local
from elf._base.tensors import as_bytes, dense

_ROW_BYTES = 8 * 1021  # a prime number of words, so that no layer's rows line up with these
_SMALL_BYTES = 64 << 10
_PACKED = 128


def digest(tensors: Iterable[torch.Tensor]) -> int:
    """One number for all of them, which also changes if elements trade places. Of a `DTensor` it takes the shard."""
    memory = [as_bytes(dense(tensor)) for tensor in map(local, tensors) if tensor.numel()]
    small = [data for data in memory if len(data) < _SMALL_BYTES]
    folded = [_fold(torch.cat(small[start : start + _PACKED])) for start in range(0, len(small), _PACKED)]
    folded += [_fold(data) for data in memory if len(data) >= _SMALL_BYTES]
    summary = torch.cat(folded).cpu().numpy().tobytes() if folded else b""
    return int.from_bytes(hashlib.blake2b(summary, digest_size=8).digest(), signed=True)


def _fold(data: torch.Tensor) -> torch.Tensor:
    """Lays the words out as a grid, and returns the sums of its rows and columns, and what was left over."""
    whole = len(data) // _ROW_BYTES * _ROW_BYTES
    if not whole:
        return data
    grid = (data[:whole].clone() if data.storage_offset() % 8 else data[:whole]).view(torch.int64)
    grid = grid.view(-1, _ROW_BYTES // 8)
    return torch.cat([grid.sum(0).view(torch.uint8), grid.sum(1).view(torch.uint8), data[whole:]])


def word_sums(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The sum of each one's bytes, eight at a time. Checkpoints of format 1 and groups of version 1 use these."""
    sums = [_word_sum(as_bytes(dense(tensor))) for tensor in tensors]
    return torch.stack(sums).tolist() if sums else []


def _word_sum(data: torch.Tensor) -> torch.Tensor:
    if data.storage_offset() % 8 or len(data) % 8:
        data = nn.functional.pad(data, (0, 8 - len(data) % 8))
    return data.view(torch.int64).sum()
