"""What the user's loop holds during one step."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo

from elf._sync.attempt import Attempt
from elf._sync.metrics import StepMetrics
from elf._train.engine import NO_PART, StepEngine
from elf._train.record import StepRecord
from elf_proto._errors import UsageError


class Step:
    """One global batch. Iterating over it gives this worker's parts, and ends once the step is committed."""

    def __init__(self, engine: StepEngine, record: StepRecord) -> None:
        self._engine, self._record = engine, record

    def __iter__(self) -> Iterator[Any]:
        self._record.start()
        return self._parts()

    def _parts(self) -> Iterator[Any]:
        try:
            while True:
                while (part := self._engine.next_part()) is not NO_PART:
                    yield part
                    del part  # before the next is loaded
                if self._engine.commit():
                    return
        finally:
            self._engine.leave_part()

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
        self._inside("backward()").backward(loss, weight, inputs=inputs, retain_graph=retain_graph)

    def peek(self) -> Any:
        """Before the inner loop: the part that it will yield first unless a member is lost. None if it has none."""
        part = self._engine.peek(self._record)
        self._engine.seed("after a peek", self.index)
        return part

    def add(self, **sums: Any) -> None:
        """Adds numbers or tensors to `totals`. Lists are joined, in the batch's order."""
        self._inside("add()").add(sums)

    @_disable_dynamo
    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """The rows of `x` from all parts, in the batch's order. Gradients flow back to each part.

        If a peer is lost, the result has the right shape and no meaning, and the inner loop runs again.
        """
        return self._inside("all_gather()").all_gather(x)

    @property
    def offset(self) -> int:
        """The place of this part's first sample in the batch."""
        return self._inside("offset").offset

    @property
    def is_filler(self) -> bool:
        """Whether this part only keeps a sharded model's processes in step, and counts for nothing."""
        return self._inside("is_filler").is_filler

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
        return self._record.batch.step

    @property
    def batch_size(self) -> int:
        """Of the whole batch."""
        return self._record.batch.size

    @property
    def phase(self) -> int:
        return self._engine.phase.number

    @property
    def epoch(self) -> int:
        return self._record.batch.epoch

    @property
    def ends_epoch(self) -> bool:
        return self._record.batch.ends_epoch

    @property
    def is_last(self) -> bool:
        return self._record.batch.is_last

    @property
    def indices(self) -> list[int] | None:
        """The whole batch's dataset indices, in order. None for a stream."""
        indices = self._record.batch.indices
        return indices() if indices else None

    def _inside(self, member: str) -> Attempt:
        if (attempt := self._engine.attempt_in(self._record)) is None:
            raise UsageError(f"step.{member} belongs inside the inner loop, `for part in step:`")
        return attempt

    def _after(self, attribute: str) -> StepMetrics:
        if self._record.metrics is None:
            raise UsageError(f"step.{attribute} is known only once the inner loop has run to its end")
        return self._record.metrics
