"""Carries the attributes of an object, such as a callback, to joiners and into checkpoints."""
# ruff: noqa: SLF001

import copy
import site
import sys
import sysconfig
import warnings
from argparse import Namespace
from collections import deque
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_SCALARS = bool | int | float | str | bytes | np.number | np.bool_ | None


class Attributes:
    """Plain values count once they have changed, so that a worker keeps what its script has set for it alone.

    A parameter, or an object with a `state_dict`, always counts, unless it is a part of what `model`'s Trainer carries.
    With no `model`, no module counts. The script's own objects that `owner` holds are looked into, `depth` deep.
    """

    def __init__(self, owner: object, model: nn.Module | None, ignored: Container[str] = (), *, depth: int = 3) -> None:
        self._owner, self._model, self._ignored, self._depth = owner, model, ignored, depth
        self.reset()

    def reset(self) -> None:
        """What the attributes are now counts as unchanged."""
        self._at_start = {name: snapshot(each) if is_plain(each) else each for name, each in self._own().items()}
        self._known: dict[str, Attributes] = {}
        self._helpers(are_new=False)

    def _helpers(self, *, are_new: bool = True) -> dict[str, "Attributes"]:
        """All plain values of one that was made since the start count."""
        own = {name: each for name, each in self._own().items() if self._depth and _is_helper(each)}
        for name, value in own.items():
            if name not in self._known or self._known[name]._owner is not value:
                self._known[name] = Attributes(value, self._model, depth=self._depth - 1)
                if are_new:
                    self._known[name]._forget_values()
        return {name: self._known[name] for name in own}

    def _forget_values(self) -> None:
        """An open file stays news too, so that the flags beside it are not carried."""
        kept = {name: each for name, each in self._at_start.items() if not is_plain(each)}
        self._at_start = {name: each for name, each in kept.items() if not hasattr(type(each), "close")}
        for helper in self._known.values():
            helper._forget_values()

    def _objects(self) -> dict[str, Any]:
        """Those with a state of their own, also in lists and dicts."""
        return {
            name: each
            for name, each in leaves({name: value for name, value in self._own().items() if not is_plain(value)})
            if (isinstance(each, nn.Parameter) or _has_state(each)) and not self._is_trained(each)
        }

    def _own(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._owner).items() if name not in self._ignored}

    def state_dict(self) -> dict[str, Any]:
        values, left = {}, []
        for name, value in self._own().items():
            if is_plain(value):
                if name not in self._at_start or not are_equal(value, self._at_start[name]):
                    values[name] = value
            elif not _has_state(value) and value is not self._at_start.get(name):
                left.append(name)
        if left:  # a flag may say that this process has opened it
            left += [name for name, value in values.items() if isinstance(value, bool)]
        values = {name: value for name, value in values.items() if name not in left}
        states = {name: v.detach() if torch.is_tensor(v) else v.state_dict() for name, v in self._objects().items()}
        objects = {name: state for name, state in states.items() if is_plain(state)}
        helpers = {name: each.state_dict() for name, each in self._helpers().items()}
        return {"values": values, "objects": objects, "left": left, "helpers": helpers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self._own()
        unchanged = {n: v for n, v in self._at_start.items() if is_plain(v) and not are_equal(v, own.get(n))}
        for name, value in (unchanged | state["values"]).items():
            if name not in state["left"] and is_plain(own.get(name)) and not self._shows_weights(own.get(name)):
                _assign(self._owner, name, snapshot(value))
        for name, each in self._objects().items():
            if (value := state["objects"].get(name)) is not None:
                each.detach().copy_(value) if torch.is_tensor(each) else each.load_state_dict(value)
        for name, helper in self._helpers().items():
            if name in state["helpers"]:
                helper.load_state_dict(state["helpers"][name])

    def changed(self) -> list[str]:
        """The names of the plain values that have."""
        names = [n for n, v in self._own().items() if is_plain(v) and not are_equal(v, self._at_start.get(n))]
        return names + [f"{name}.{inner}" for name, each in self._helpers().items() for inner in each.changed()]

    def warn_of_missing(self, state: Mapping[str, Any]) -> None:
        """Once this worker's own set-up has run."""
        own = self._own()
        stale = [name for name in state["left"] if own.get(name) is None or own[name] is self._at_start.get(name)]
        for name in [*sorted(state["objects"].keys() - self._objects().keys()), *stale]:
            warnings.warn(
                f"{type(self._owner).__name__}.{name} cannot be carried to a worker that joins or resumes: if "
                "training depends on it, make it when training begins, and give it a state_dict",
                stacklevel=1,
            )
        for name, helper in self._helpers().items():
            if name in state["helpers"]:
                helper.warn_of_missing(state["helpers"][name])

    def _shows_weights(self, value: object) -> bool:
        """A copy in the place of such a view would no longer follow the model."""
        if self._model is None or not (tensors := [each for each in _tensors(value) if type(each) is torch.Tensor]):
            return False
        places = {each.data_ptr() for each in self._model.parameters()} - {0}
        return any(each.layout == torch.strided and each.data_ptr() in places for each in tensors)

    def _is_trained(self, value: object) -> bool:
        if isinstance(value, nn.Module):
            return (
                self._model is None
                or value is self._model
                or not set(value.parameters()).isdisjoint(self._model.parameters())
            )
        if isinstance(value, nn.Parameter):
            return self._model is None or any(value is each for each in self._model.parameters())
        return isinstance(value, Optimizer | LRScheduler)


def leaves(attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Those, or what their lists and dicts hold, with names such as `metrics['train']`."""
    for name, value in attributes.items():
        if isinstance(value, Mapping | list | tuple | set | deque):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from leaves({f"{name}[{key!r}]": each for key, each in items if not isinstance(each, _SCALARS)})
        else:
            yield name, value


def _tensors(value: object) -> list[torch.Tensor]:
    return [each for _, each in leaves({"": value}) if isinstance(each, torch.Tensor)]


def _has_state(value: object) -> bool:
    return hasattr(type(value), "load_state_dict")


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
        return _can_be_copied(value) and all(map(is_plain, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(is_plain, value))
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if isinstance(value, torch.Tensor):
        return value.layout in (torch.strided, torch.sparse_coo) and not isinstance(value, nn.Parameter)
    return isinstance(value, _SCALARS)


def _can_be_copied(value: object) -> bool:
    try:
        hasattr(value, "__deepcopy__")
    except KeyError:  # a dict whose `__getattr__` is `__getitem__`
        return False
    return True


def snapshot(value: Any) -> Any:
    return copy.deepcopy(value, {id(each): each.detach().clone() for each in _tensors(value)})


def are_equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, Mapping):
        return are_equal(list(a.items()), list(b.items()))
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(map(are_equal, a, b))
    if isinstance(a, torch.Tensor):
        if (a.device, a.layout, a.shape) != (b.device, b.layout, b.shape):
            return False
        if a.is_sparse:
            return are_equal(*([each.indices(), each.values()] for each in (a.coalesce(), b.coalesce())))
    elif isinstance(a, np.ndarray) and a.shape != b.shape:
        return False
    same = (a == b) | ((a != a) & (b != b))  # NaN is unchanged too
    return bool(same if isinstance(same, bool) else same.all())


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
