"""What the user's loop holds during one step."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NoReturn

import torch

from elf._data.schedule import Cursor, Plan
from elf._sync.attempt import Attempt
from elf._sync.metrics import Tally
from elf_proto._errors import UsageError

_INDICES_SHOWN = 512


class Stage(Enum):
    NEW = auto()
    RUNNING = auto()
    COMMITTED = auto()


class Step:
    """One global batch. Iterating over it gives this worker's parts, and ends once the step is committed."""

    def __init__(self, plan: Plan, cursor: Cursor, parts: Callable[["Step"], Iterator[Any]]) -> None:
        self._plan, self._cursor, self._parts = plan, cursor, parts
        self._stage = Stage.NEW
        self._attempt: Attempt | None = None  # while the user's code has a part
        self._tally: Tally | None = None

    def __iter__(self) -> Iterator[Any]:
        if self._stage is not Stage.NEW:
            raise UsageError("a step's inner loop runs once: do all of the work on a part in one `for part in step:`")
        self._stage = Stage.RUNNING
        return self._parts(self)

    def backward(
        self,
        loss: torch.Tensor,
        weight: float | torch.Tensor | None = None,
        inputs: torch.Tensor | Sequence[torch.Tensor] | None = None,
        *,
        retain_graph: bool | None = None,
    ) -> None:
        """In place of `loss.backward()`.

        `loss` is a mean, and `weight` is what it is a mean over: by default the part's samples, or else, say, its
        tokens. The step's gradient is the weighted mean over the whole batch.
        """
        self._inside("backward").backward(loss, weight, inputs=inputs, retain_graph=retain_graph)

    def add(self, **sums: Any) -> None:
        """Adds numbers or tensors to `totals`."""
        self._inside("add").add(sums)

    @property
    def loss(self) -> float:
        """The whole batch's mean."""
        return self._after("loss").loss

    @property
    def totals(self) -> dict[str, Any]:
        """The whole batch's sums of what was given to `add`."""
        return self._after("totals").totals

    @property
    def index(self) -> int:
        return self._cursor.step

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def ends_epoch(self) -> bool:
        return self._plan.after(self._cursor).epoch > self.epoch

    @property
    def is_last(self) -> bool:
        return self._plan.is_over(self._plan.after(self._cursor))

    @property
    def indices(self) -> list[int]:
        """The whole batch's dataset indices, in order."""
        return self._plan.indices(self._cursor, range(self._plan.size(self._cursor)))

    def _shown_indices(self) -> str:
        indices = self.indices
        more = f" and {len(indices) - _INDICES_SHOWN} more" if len(indices) > _INDICES_SHOWN else ""
        return f"{indices[:_INDICES_SHOWN]}{more}"

    def _refuse_unfinished(self) -> NoReturn:
        what = "skipped" if self._stage is Stage.NEW else "broken out of"
        raise UsageError(
            f"the inner loop of step {self.index} was {what}: run `for part in step:` to its end in every step. "
            "To pass over a part use `continue`, and to stop, `break` after the inner loop"
        )

    def _inside(self, method: str) -> Attempt:
        if self._attempt is None:
            raise UsageError(f"step.{method}() belongs inside the inner loop, `for part in step:`")
        return self._attempt

    def _after(self, attribute: str) -> Tally:
        if self._tally is None:
            raise UsageError(f"step.{attribute} is known only once the inner loop has run to its end")
        return self._tally
