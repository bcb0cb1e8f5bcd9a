"""An epoch's order, as the user's own `order` or `batches` gives it."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from elf_proto._errors import UsageError

Order: TypeAlias = Callable[[int, torch.Generator], Iterable[int]]
Batches: TypeAlias = Callable[[int, torch.Generator], Iterable[Iterable[int]]]


class GivenOrder(NamedTuple):
    indices: memoryview
    ends: memoryview | None  # of each batch, if it came in batches
    fingerprint: str


def check_order(given: Any, epoch: int, length: int) -> GivenOrder:
    indices = _as_indices(
        given, f"order must return a flat sequence of whole numbers, which it did not for epoch {epoch}"
    )
    _check_range(indices, "order", length)
    return GivenOrder(indices.data, None, fingerprint(indices))


def check_batches(given: Any, epoch: int, length: int) -> GivenOrder:
    mistake = f"batches must return lists of whole numbers, one list a batch, which it did not for epoch {epoch}"
    if not isinstance(given, Iterable):
        raise UsageError(mistake)
    batches = [_as_indices(batch, mistake) for batch in given]
    sizes = list(map(len, batches))
    if 0 in sizes:
        raise UsageError(f"batches gave an empty batch, number {sizes.index(0)} of epoch {epoch}")
    indices, ends = np.concatenate([np.zeros(0, np.int64), *batches]), np.cumsum(sizes, dtype=np.int64)
    _check_range(indices, "batches", length)
    return GivenOrder(indices.data, ends.data, fingerprint(np.concatenate([indices, ends])))


def fingerprint(indices: Any) -> str:
    if isinstance(indices, torch.Tensor):
        indices = indices.cpu().numpy()
    if isinstance(indices, range):  # it may be too long to spell out
        return str(indices)
    return f"{zlib.crc32(np.ascontiguousarray(indices, np.int64).data):08x} by fingerprint"


def _as_indices(given: Any, mistake: str) -> np.ndarray:
    if isinstance(given, torch.Tensor):
        given = given.cpu().numpy()
    elif isinstance(given, Iterable) and not isinstance(given, np.ndarray):
        given = list(given)
    try:
        indices = np.asarray(given)
    except ValueError:  # ragged
        raise UsageError(mistake) from None
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise UsageError(mistake)
    return indices.astype(np.int64)


def _check_range(indices: np.ndarray, option: str, length: int) -> None:
    if (outside := indices[(indices < 0) | (indices >= length)]).size:
        raise UsageError(f"{option} gave the index {outside[0]}, but the dataset has {length} samples")
