"""Gathers the NumPy and torch scalars in a value into a few arrays, since `codec` sends each array by itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from elf._base.tensors import is_plain

_PLAIN = {bool, int, float, str}


def pack(value: Any) -> tuple[Any, Any, list[Any]]:
    """`value` with None for each scalar; for each None, its array's number from 1, or 0 for itself; and the arrays."""
    pools: dict[Any, tuple[int, list[Any]]] = {}
    sources: list[int] = []

    def take(leaf: Any) -> Any:
        kind: Any
        if isinstance(leaf, np.generic) and leaf.dtype.kind not in "OV":
            kind = leaf.dtype
        elif type(leaf) is torch.Tensor and leaf.ndim == 0 and is_plain(leaf):
            kind = leaf.dtype, leaf.device
        else:
            if leaf is None:
                sources.append(0)
            return leaf
        number, pool = pools.get(kind) or pools.setdefault(kind, (len(pools) + 1, []))
        sources.append(number)
        pool.append(leaf)
        return None

    hollow = _map_leaves(take, value)
    arrays = [torch.stack(pool) if type(kind) is tuple else np.array(pool, kind) for kind, (_, pool) in pools.items()]
    return hollow, np.array(sources, np.uint32), arrays


def unpack(hollow: Any, sources: Any, arrays: list[Any]) -> Any:
    """The value that was packed, each scalar with the type that it had."""
    if not arrays:
        return hollow
    pools = [iter(()), *map(iter, arrays)]
    scalars = (next(pools[number], None) for number in sources.tolist())
    return _map_leaves(lambda leaf: next(scalars) if leaf is None else leaf, hollow)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([item if type(item) in _PLAIN else _map_leaves(function, item) for item in value])
    if kind is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    return function(value)
