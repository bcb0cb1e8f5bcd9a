"""`elf.testing.FaultPlan`: collectives that fail on cue."""

from collections import deque
from collections.abc import Iterable
from typing import Self

from elf._base.settings import whole_number
from elf_proto._errors import UsageError

_OPERATIONS = ("allreduce", "broadcast", "allgather", "checkpoint", "load_checkpoint")


class FaultPlan:
    """Give one to `Worker(faults=...)` or `Trainer(faults=...)`. Workers on threads can share it."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, int], deque[bool]] = {}

    def on(self, operation: str, *, rank: int, outcomes: Iterable[bool]) -> Self:
        """Queues what that rank's next calls do: true succeeds, and false fails as a real failure would."""
        if operation not in _OPERATIONS:
            raise UsageError(f"there is no operation {operation!r}; a plan can script {', '.join(_OPERATIONS)}")
        queued = list(outcomes) if isinstance(outcomes, Iterable) else None
        if queued is None or any(outcome not in (True, False) for outcome in queued):
            raise UsageError(f"outcomes must be a list of True and False, not {outcomes!r}")
        self._outcomes.setdefault((operation, whole_number("rank", rank, least=0)), deque()).extend(queued)
        return self


def next_call_fails(plan: FaultPlan, operation: str, rank: int) -> bool:
    """Uses up one outcome. As a method, this would be part of the public interface."""
    outcomes = plan._outcomes.get((operation, rank))  # noqa: SLF001
    return not outcomes.popleft() if outcomes else False
