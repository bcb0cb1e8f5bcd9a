"""A value in the types that `torch.load(weights_only=True)` accepts, and telling whether two such are equal."""

import copy
from collections import deque
from typing import Any

import numpy as np
import torch

from elf._base.tensors import as_bytes

_LONGEST_INT_BITS = 2000  # pickle writes a longer one with an instruction that torch refuses


def plain(value: Any, *, hashable: bool = False) -> Any:
    """Takes what `codec.decode` gives. Tensors stay the same objects."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" and value.dtype.char not in "gG":
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("=").str))
    if isinstance(value, np.ndarray | np.generic):
        kind = value.dtype.kind
        return plain(value.astype({"f": float, "c": complex, "m": np.int64, "M": str}.get(kind, value.dtype)).tolist())
    if isinstance(value, dict):
        mapping = copy.copy(value)  # with its class, and a state_dict's `_metadata`
        mapping.clear()
        for key, item in value.items():
            mapping[plain(key, hashable=True)] = plain(item)
        return mapping
    if isinstance(value, set | frozenset):
        items = [plain(item, hashable=True) for item in value]
        return tuple(sorted(items, key=repr)) if hashable else set(items)
    if isinstance(value, tuple):
        return tuple(plain(item, hashable=hashable) for item in value)
    if isinstance(value, list | deque):
        return [plain(item) for item in value]
    if isinstance(value, bytes | bytearray) and not value:
        return ""
    return hex(value) if isinstance(value, int) and value.bit_length() > _LONGEST_INT_BITS else value


def are_equal(first: Any, second: Any) -> bool:
    """A NaN equals a NaN."""
    if first is second:
        return True
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        if (first.layout, first.dtype, first.shape) != (second.layout, second.dtype, second.shape):
            return False
        if first.is_sparse:
            first, second = first.coalesce(), second.coalesce()
            return are_equal(first.indices(), second.indices()) and are_equal(first.values(), second.values())
        return torch.equal(*(as_bytes(each.contiguous()) for each in (first, second)))
    if isinstance(first, dict) and isinstance(second, dict):
        return are_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, set) and isinstance(second, set):
        return sorted(map(repr, first)) == sorted(map(repr, second))
    return repr(first) == repr(second)
