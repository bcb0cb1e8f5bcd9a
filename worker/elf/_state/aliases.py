"""The objects that a script has put in an `elf.State`, and may also know by names of its own, as in `State(ema=ema)`.

Where the holder has only ever changed one in place, a load must fill that very object, and not replace it.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from elf._base.tensors import is_plain


class Aliases:
    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._bags: dict[str, dict[str, Any]] = {}
        self._originals: dict[str, dict[str, Any]] = {}
        self._at_end_of_phase: dict[str, dict[str, Any]] = {}
        self.begin_phase(holders)

    def end_phase(self) -> None:
        self._at_end_of_phase = {name: dict(bag) for name, bag in self._bags.items()}

    def begin_phase(self, holders: Mapping[str, Any]) -> None:
        """What has been put in a bag since the last phase is the script's as well."""
        self._bags = {name: vars(each) for name, each in holders.items() if isinstance(each, SimpleNamespace)}
        originals = {name: self._originals.get(name, {}) for name in self._bags}
        for name, bag in self._bags.items():
            before = self._at_end_of_phase.get(name, {})
            originals[name] |= {key: each for key, each in bag.items() if key not in before or before[key] is not each}
        self._originals, self._at_end_of_phase = originals, {}

    def intact(self) -> dict[str, list[str]]:
        """Each bag's attributes that still are the script's objects."""
        return {
            name: [key for key, value in self._bags[name].items() if key in originals and value is originals[key]]
            for name, originals in self._originals.items()
        }

    def restore(self, intact: Mapping[str, Sequence[str]]) -> None:
        """After a load, with the holder's `intact()`."""
        for name in intact.keys() & self._bags.keys():
            bag, originals = self._bags[name], self._originals[name]
            for key in originals.keys() & set(intact[name]) & bag.keys():
                if bag[key] is not originals[key] and fill(originals[key], bag[key]):
                    bag[key] = originals[key]


def fill(target: Any, value: Any) -> bool:
    """False if it cannot be changed in place to that value."""
    if type(target) is not type(value):
        return False
    if isinstance(target, torch.Tensor | np.ndarray):
        if (target.shape, target.dtype) != (value.shape, value.dtype):
            return False
        # Only if it differs, since a constant may be read-only.
        if isinstance(target, np.ndarray) and target.tobytes() != value.tobytes():
            target[...] = value
        elif isinstance(target, torch.Tensor) and not (is_plain(target) and target.equal(value.to(target.device))):
            target.detach().copy_(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    else:
        return False
    return True
