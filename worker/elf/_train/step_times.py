"""Times the parts of a member's step."""

import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from elf._comm.group import Group

P = ParamSpec("P")
T = TypeVar("T")


class StepTimes:
    """Time on data, and time waiting for the others. The rest is its own work."""

    def __init__(self) -> None:
        self._data_seconds = self._waited_before = 0.0
        self._group: Group | None = None

    def on_data(self, group: Group, load: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `load`. A stream's members exchange samples in it, and that counts as waiting."""
        began, waited = time.monotonic(), group.waited_seconds
        result = load(*args, **kwargs)
        self._data_seconds += time.monotonic() - began - (group.waited_seconds - waited)
        return result

    def take(self, group: Group) -> tuple[float, float] | None:
        """The seconds of data and of waiting since the last call. None if that was in another generation."""
        times = (self._data_seconds, group.waited_seconds - self._waited_before) if group is self._group else None
        self._group, self._data_seconds, self._waited_before = group, 0.0, group.waited_seconds
        return times


class KeptWork:
    """What a retry does not repeat: the user's code before the inner loop, evaluations and the leader's work."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self._report = report
        self._since: float | None = None

    def begin(self) -> None:
        self._since = time.monotonic()

    def end(self, waited: float = 0) -> None:
        if self._since is not None:
            self._report(time.monotonic() - self._since - waited)
            self._since = None

    def run(self, work: Callable[[Group], None], group: Group) -> None:
        waited = group.waited_seconds
        self.begin()
        try:
            work(group)
        finally:
            self.end(group.waited_seconds - waited)
