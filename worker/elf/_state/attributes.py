"""The plain attributes of modules and optimizers, such as a Dropout's `p`, which no `state_dict` has.

Only those that have changed since training began are sent and saved, so that a resume can still edit the script.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import nn

Owners: TypeAlias = Iterable[tuple[str, object]]
Values: TypeAlias = dict[str, dict[str, Any]]  # by owner, and then by attribute

# These go by other ways.
_SKIPPED = {"training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "state", "param_groups"}


class _Other(NamedTuple):
    """Stands for a value that is not plain."""

    identity: int
    length: int


class Attributes:
    def __init__(self, owners: Owners) -> None:
        self._initial = {name: _snapshot(owner) for name, owner in owners}

    def changed(self, owners: Owners) -> tuple[Values, list[str]]:
        """Those that can be carried, and the names of those that cannot.

        A module's number that has changed beside some other object is taken to describe a cache, and is no use alone.
        """
        carried: Values = {}
        left: list[str] = []
        for name, owner in owners:
            initial, now = self._initial.get(name, {}), _snapshot(owner)
            if now == initial:
                continue
            changes = {key: value for key, value in now.items() if key not in initial or initial[key] != value}
            plain = {key: value for key, value in changes.items() if not isinstance(value, _Other)}
            may_cache = isinstance(owner, nn.Module) and not type(owner).__module__.startswith("torch.")
            if may_cache and len(plain) < len(changes):
                left += [f"{name}.{key}".lstrip(".") for key in plain]
            elif plain:
                carried[name] = plain
        return carried, left

    def load(self, owners: Mapping[str, object], values: Values) -> None:
        """This process's own changes are undone first."""
        for name, own in self.changed(owners.items())[0].items():
            initial = self._initial.get(name, {})
            vars(owners[name]).update(
                {k: initial[k] for k in own if k in initial and not isinstance(initial[k], _Other)}
            )
        for name in values.keys() & owners.keys():
            vars(owners[name]).update(values[name])


def _snapshot(owner: object) -> dict[str, Any]:
    return {key: _summary(value) for key, value in vars(owner).items() if key not in _SKIPPED and not _is_hooks(key)}


def _is_hooks(key: str) -> bool:
    return key.startswith("_") and "_hook" in key


def _summary(value: Any) -> Any:
    if isinstance(value, dict | list | set):
        return _Other(0, len(value))
    return value if _is_plain(value) else _Other(id(value), 0)


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)
