"""Cheap copies of what is in an `elf.State`, from a moment that a resume has to come back to."""

import copy
from collections import deque
from collections.abc import Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from elf._base.tensors import is_plain
from elf._state.aliases import fill

_MOST_ITEMS = 1024
_MOST_KEYS, _MOST_LEVELS = 32, 3  # of the dicts that `mark` looks into


class _Start(NamedTuple):
    """Stands for a long container, which is taken to grow at its end."""

    container: Any
    length: int


class _Dict(NamedTuple):
    copy: dict[Any, Any]
    marks: dict[Any, Any]


def mark(value: Any, levels: int = _MOST_LEVELS) -> Any:
    """For `rewind`. This runs in every step, so its cost does not grow with a history that the loop appends to."""
    if not isinstance(value, list | dict | set | deque):
        return value
    if len(value) > _MOST_ITEMS:
        return _Start(value, len(value)) if type(value) in (list, dict) else value
    if isinstance(value, dict) and levels and len(value) <= _MOST_KEYS:
        return _Dict(copy.copy(value), {key: mark(each, levels - 1) for key, each in value.items()})
    return copy.copy(value)


def rewind(marked: Any) -> Any:
    """The value as it was at `mark`."""
    if isinstance(marked, _Start):
        items = marked.container.items() if isinstance(marked.container, dict) else marked.container
        return type(marked.container)(islice(items, marked.length))
    if isinstance(marked, _Dict):
        for key, each in marked.marks.items():
            marked.copy[key] = rewind(each)
        return marked.copy
    return marked


def small_values(holders: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Copies of the numbers, texts and short lists in each bag."""
    bags = {name: vars(each) for name, each in holders.items() if isinstance(each, SimpleNamespace)}
    return {
        name: {k: copy.deepcopy(v) for k, v in bag.items() if _size(v) <= _MOST_ITEMS} for name, bag in bags.items()
    }


def load_small_values(holders: Mapping[str, Any], values: Mapping[str, Mapping[str, Any]]) -> None:
    for name in values.keys() & holders.keys():
        bag = vars(holders[name])
        for key, value in copy.deepcopy(values[name]).items():
            if not fill(bag.get(key), value):
                bag[key] = value


def _size(value: Any) -> int:
    """More than the most, if it is not plain data."""
    if value is None or isinstance(value, bool | int | float | str | np.number):
        return 1
    if type(value) is torch.Tensor and is_plain(value) and not value.requires_grad:
        return value.numel()
    if type(value) in (list, tuple, set, dict) and len(value) <= _MOST_ITEMS:
        return sum(map(_size, value.items() if isinstance(value, dict) else value))
    return _MOST_ITEMS + 1
