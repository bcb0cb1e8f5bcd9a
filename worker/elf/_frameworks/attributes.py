"""Carries the attributes of an object, such as a callback, to joiners and into checkpoints."""

import copy
import site
import sys
import sysconfig
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Container, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only

_SCALARS = bool | int | float | str | bytes | np.number | np.bool_ | None


class Attributes:
    """Plain values count once they have changed, so that a worker keeps what its script has set for it alone.

    An attribute with a `state_dict` always counts, unless it is a part of what `model`'s Trainer carries. With no
    `model`, no module counts. The script's own objects that `owner` holds are looked into, `depth` deep.
    """

    def __init__(self, owner: object, model: nn.Module | None, ignored: Container[str] = (), *, depth: int = 1) -> None:
        self._owner, self._model, self._ignored, self._depth = owner, model, ignored, depth
        self.reset()

    def reset(self) -> None:
        """What the attributes are now counts as unchanged."""
        self._at_start = {name: snapshot(each) if is_plain(each) else each for name, each in self._own().items()}
        self._helpers = {
            name: Attributes(each, None, depth=self._depth - 1)
            for name, each in self._own().items()
            if self._depth and _is_helper(each)
        }

    def _own(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._owner).items() if name not in self._ignored}

    def state_dict(self) -> dict[str, Any]:
        values, objects, left = {}, {}, []
        for name, value in self._own().items():
            if is_plain(value):
                if name not in self._at_start or not are_equal(value, self._at_start[name]):
                    values[name] = value
            elif hasattr(value, "load_state_dict"):
                if not self._is_trained(value) and is_plain(state := value.state_dict()):
                    objects[name] = state
            elif value is not self._at_start.get(name):
                left.append(name)
        if left:  # a flag may say that this process has opened it
            left += [name for name, value in values.items() if isinstance(value, bool)]
        values = {name: value for name, value in values.items() if name not in left}
        helpers = {name: each.state_dict() for name, each in self._helpers.items()}
        return {"values": values, "objects": objects, "left": left, "helpers": helpers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self._own()
        unchanged = {n: v for n, v in self._at_start.items() if is_plain(v) and not are_equal(v, own.get(n))}
        for name, value in (unchanged | state["values"]).items():
            if name not in state["left"] and is_plain(own.get(name)):
                _assign(self._owner, name, snapshot(value))
        for name, value in state["objects"].items():
            if hasattr(own.get(name), "load_state_dict"):
                own[name].load_state_dict(value)
        for name in state["helpers"].keys() & self._helpers.keys():
            self._helpers[name].load_state_dict(state["helpers"][name])

    def warn_of_missing(self, state: Mapping[str, Any]) -> None:
        """Once this worker's own set-up has run."""
        for name in [*state["objects"], *state["left"]]:
            if getattr(self._owner, name, None) is None:
                warnings.warn(
                    f"{type(self._owner).__name__}.{name} cannot be carried to a worker that joins or resumes: if "
                    "training depends on it, make it when training begins, and give it a state_dict",
                    stacklevel=1,
                )

    def _is_trained(self, value: object) -> bool:
        if isinstance(value, nn.Module):
            return (
                self._model is None
                or value is self._model
                or not set(value.parameters()).isdisjoint(self._model.parameters())
            )
        return isinstance(value, Optimizer | LRScheduler)


def _is_helper(value: object) -> bool:
    """Of a class of the script's, and neither data nor a trainer."""
    if any(hasattr(type(value), each) for each in ("load_state_dict", "__getitem__", "__iter__", "fit", "train")):
        return False
    path = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    libraries = sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parents[1])
    is_own = type(value).__module__ == "__main__" or bool(path and not path.startswith(libraries))
    return isinstance(value, SimpleNamespace | Namespace) or (is_own and hasattr(value, "__dict__"))


def is_plain(value: object) -> bool:
    """Whether elf can send it."""
    if isinstance(value, Mapping):
        return all(map(is_plain, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, _SCALARS | torch.Tensor) and not isinstance(value, nn.Parameter)


def snapshot(value: Any) -> Any:
    return copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, value))


def are_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return are_equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(are_equal, a, b))
    if isinstance(a, torch.Tensor):
        return a.device == b.device and torch.equal(a, b)
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


def _assign(owner: object, name: str, value: Any) -> None:
    """A list or a dict is filled in place, since the script may have its own name for it."""
    own = vars(owner).get(name)
    if isinstance(own, list) and isinstance(value, list):
        own[:] = value
    elif isinstance(own, dict) and isinstance(value, dict):
        own.clear()
        own.update(value)
    else:
        vars(owner)[name] = value
