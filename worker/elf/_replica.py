"""`elf.State`. It cannot move: the pickles that users have saved name this module."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any


class State(SimpleNamespace):
    """A bag of attributes for `Trainer(state=...)`, for plain values such as the best loss so far."""

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        values = dict(values)
        vars(self).clear()
        vars(self).update(values)
