"""Callbacks run on every member. This carries their attributes to joiners, and sets them up anew on a new leader."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from torch import nn

from elf._frameworks.attributes import Attributes, snapshot


class CarriedCallbacks:
    """What a joiner receives waits for `settle`, since its own set-up has to make what that is loaded into."""

    def __init__(self, callbacks: Iterable[object], model: nn.Module, ignored: Container[str] = ()) -> None:
        self.named = by_name(callbacks)
        self._attributes = {name: Attributes(each, model, ignored) for name, each in self.named.items()}
        self._on_leader: list[tuple[object, dict[str, Any], Callable[[], bool]]] = []
        self._received: Mapping[str, Any] = {}
        self._is_settled = False

    def state_dict(self) -> Mapping[str, Any]:
        return self._received or {name: each.state_dict() for name, each in self._attributes.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._received = {} if self._is_settled else state
        for name in state.keys() & self._attributes.keys() if self._is_settled else ():
            self._attributes[name].load_state_dict(state[name])

    def set_up(self, callback: object, hook: Callable[[], bool]) -> None:
        """`hook` runs the callback's first hook of the training, and returns whether that has asked who leads."""
        before = {name: each for name, each in vars(callback).items() if not callable(each)}
        if hook():
            self._on_leader.append((callback, before, hook))
            self._count_as_unchanged(callback)

    def settle(self, *, is_late: bool) -> None:
        """After the set-up. At the job's first step all members have just run the same, so nothing is loaded."""
        state, self._received, self._is_settled = self._received if is_late else {}, {}, True
        self.load_state_dict(state)
        for name in state.keys() & self._attributes.keys():
            if not any(self.named[name] is each for each, _, _ in self._on_leader):
                self._attributes[name].warn_of_missing(state[name])

    def set_up_as_leader(self) -> None:
        """Those that have asked were told that another leads, and so have opened no file or tracker."""
        state = snapshot({name: each | {"objects": {}} for name, each in self.state_dict().items()})
        for callback, before, hook in self._on_leader:
            made = {name: each for name, each in vars(callback).items() if hasattr(each, "load_state_dict")}
            vars(callback).update(before)
            hook()
            vars(callback).update(made)
            self._count_as_unchanged(callback)
        self.load_state_dict(state)

    def _count_as_unchanged(self, callback: object) -> None:
        for name, each in self.named.items():
            if each is callback:
                self._attributes[name].reset()


def by_name(objects: Iterable[Any]) -> dict[str, Any]:
    """By their classes, so that one that only some scripts have disturbs no other."""
    counts: Counter[str] = Counter()
    named = {}
    for each in objects:
        counts[kind := type(each).__name__] += 1
        named[f"{kind} {counts[kind]}"] = each
    return named
