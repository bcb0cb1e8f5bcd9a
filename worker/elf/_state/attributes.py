"""The plain attributes of modules and optimizers, such as a Dropout's `p`, which no `state_dict` has.

Only those that have changed since training began are sent and saved, so that a resume can still edit the script.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
import torch

from elf._base.tensors import is_plain

Owners: TypeAlias = Iterable[tuple[str, object]]
Values: TypeAlias = dict[str, dict[str, Any]]  # by owner, and then by attribute

# These go by other ways.
_SKIPPED = {"training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
_SKIPPED |= {"state", "param_groups", "defaults"}
_MOST_ITEMS = 1024  # of a list or a tensor; a larger one is taken for a cache


@dataclass(frozen=True)
class _Tensor:
    text: str


@dataclass(frozen=True)
class _Other:
    """Stands for a value that cannot be carried."""

    identity: int
    mark: int = 0
    is_tensor: bool = False


class Attributes:
    def __init__(self, owners: Owners) -> None:
        self._initial = snapshot(owners)
        self._late_tensors: dict[str, set[str]] = {}  # by owner

    def adopt_flags(self, before: Values, after: Values) -> None:
        """Takes snapshots from around a forward pass. A flag that it has set, and nothing else, will not be carried.

        Such a one stands for a set-up that each process must do for itself, as of a hook.
        """
        for name, now in after.items():
            changes = _changes(before.get(name, {}), now)
            if all(isinstance(value, bool) for value in changes.values()):
                self._initial.setdefault(name, {}).update(changes)

    def adopt_objects(self, before: Values, after: Values, new: Container[str]) -> None:
        """Takes snapshots from around code that every process runs. What that has built need not be carried.

        A `new` owner's plain values are, since it may be a copy of one that training has changed. So is a tensor of any
        size, since it may come from the weights, as a pruning mask does.
        """
        for name, now in after.items():
            changes = now if name in new else _changes(before.get(name, {}), now)
            self._late_tensors.setdefault(name, set()).update(key for key in changes if _is_large_tensor(now[key]))
            if name in new:
                self._initial[name] = {key: value for key, value in now.items() if _is_own(value)}
            else:
                self._initial.setdefault(name, {}).update({k: v for k, v in changes.items() if isinstance(v, _Other)})

    def changed(self, owners: Owners) -> tuple[Values, list[str]]:
        """Those that can be carried, and the names of those that cannot.

        A number that has changed beside some other object is taken to describe a cache, and is no use without it.
        """
        carried: Values = {}
        left: list[str] = []
        for name, owner in owners:
            now = _snapshot(owner)
            late = [key for key in sorted(self._late_tensors.get(name, ())) if _is_large_tensor(now.get(key))]
            changes = {
                key: value for key, value in _changes(self._initial.get(name, {}), now).items() if key not in late
            }
            plain = [key for key, value in changes.items() if not isinstance(value, _Other)]
            if len(plain) < len(changes) and not type(owner).__module__.startswith("torch."):
                left += [f"{name}.{key}".lstrip(".") for key in plain]
                plain = []
            if plain or late:
                carried[name] = {key: _packed(vars(owner)[key]) for key in plain + late}
        return carried, left

    def load(self, owners: Mapping[str, object], values: Values) -> None:
        """This process's own changes are undone first."""
        for name, own in self.changed(owners.items())[0].items():
            initial = {key: value for key, value in self._initial.get(name, {}).items() if key in own}
            _update(owners[name], {k: _summary(v) for k, v in initial.items() if not isinstance(v, _Other | _Tensor)})
        for name in values.keys() & owners.keys():
            fields = vars(owners[name])
            _update(owners[name], {key: _unpacked(value, fields.get(key)) for key, value in values[name].items()})


def snapshot(owners: Owners) -> Values:
    """Something comparable for each attribute."""
    return {name: _snapshot(owner) for name, owner in owners}


def changed_names(before: Values, now: Values) -> list[str]:
    """Of those that could be carried."""
    changes = {name: _changes(before.get(name, {}), values) for name, values in now.items()}
    return [
        f"{n}.{key}".lstrip(".") for n, own in changes.items() for key, v in own.items() if not isinstance(v, _Other)
    ]


def keys_in(state: Any) -> set[Any]:
    """At any depth."""
    return set(state).union(*map(keys_in, state.values())) if isinstance(state, Mapping) else set()


def _is_large_tensor(value: Any) -> bool:
    return isinstance(value, _Other) and value.is_tensor


def _is_own(value: Any) -> bool:
    return isinstance(value, _Other) or (isinstance(value, str) and value.startswith("cuda"))


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    if now == before:
        return {}
    return {key: value for key, value in now.items() if key not in before or not _are_same(before[key], value)}


def _are_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, _Other) and second.mark == len(first):
        return True  # its slots have been filled, as a cache's are
    return first is second or (type(first) is type(second) and bool(first == second))


def _snapshot(owner: object) -> dict[str, Any]:
    return {key: _summary(value) for key, value in vars(owner).items() if key not in _SKIPPED and not _is_hooks(key)}


def _is_hooks(key: str) -> bool:
    return key.startswith("_") and "_hook" in key


def _summary(value: Any) -> Any:
    if isinstance(value, Enum) or _is_plain(value):
        return value
    if type(value) is list and len(value) <= _MOST_ITEMS and all(map(_is_plain, value)):
        return list(value)
    if type(value) is dict and len(value) <= _MOST_ITEMS and all(map(_is_plain, value.items())):
        return dict(value)
    if isinstance(value, dict | list | set):
        return _Other(0, len(value))
    if isinstance(value, torch.Tensor) and is_plain(value) and not value.requires_grad:
        if value.numel() <= _MOST_ITEMS:
            return _Tensor(repr(value.tolist()))
        return _Other(id(value), 0 if value.is_inference() else value._version, is_tensor=True)
    return _Other(hash(value) if isinstance(value, torch.device) else id(value))


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.number | np.bool_)


def _update(owner: object, values: Mapping[str, Any]) -> None:
    """A dict is filled in place, since the script may have its own name for it."""
    for key, value in values.items():
        if type(value) is type(own := vars(owner).get(key)) is dict:
            own.clear()
            own.update(value)
        else:
            vars(owner)[key] = value


def _packed(value: Any) -> Any:
    if isinstance(value, dict):
        return {"items": value}
    return {"member": value.name} if isinstance(value, Enum) and not isinstance(value, int | str) else value


def _unpacked(value: Any, own: Any) -> Any:
    if isinstance(value, dict) and "items" in value:
        return dict(value["items"])
    if isinstance(value, dict):  # a member of the Enum that the script's own value is from
        return type(own).__members__.get(value["member"], own) if isinstance(own, Enum) else own
    return value.to(own.device) if isinstance(value, torch.Tensor) and isinstance(own, torch.Tensor) else value
