"""What a step changes in the model before the optimizer runs, gradients and buffers, and how that is kept or undone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from elf._comm.group import Group
from elf._sync.buffers import BatchNormStats, OtherBuffers
from elf._sync.metrics import StepMetrics
from elf._sync.reducer import Gradients, Reducer


class StepResult(NamedTuple):
    """All that an attempt has found, summed over the members. It has changed nothing until it is committed."""

    gradients: Gradients
    gradient_factor: float  # turns those sums into the batch's mean
    statistics: torch.Tensor | None  # the change in BatchNorm's, or None if this member's are right as they are
    buffers: dict[int, torch.Tensor]
    metrics: StepMetrics
    sample_weight: float
    hyperparameters: Any  # rank 0's, if this member has asked for them
    compute_seconds: float


class StepContext:
    """Lasts through all attempts, one at a time."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[torch.Tensor],
        scaler: torch.amp.GradScaler | None,
        reducer: Reducer,
        *,
        micro_batches: bool,
        deterministic: bool,
    ) -> None:
        self.parameters, self.scaler, self.reducer = parameters, scaler, reducer
        self.micro_batches, self.deterministic = micro_batches, deterministic
        self.statistics = BatchNormStats(model)
        self.buffers = OtherBuffers(model, self.statistics)
        self._open = False

    @property
    def needs_even_shares(self) -> bool:
        """Unequal shares would change what BatchNorm sees, unless the micro-batches are fixed."""
        return bool(self.statistics.layers) and not self.micro_batches

    def begin(self, group: Group) -> None:
        self.statistics.snapshot()
        self.buffers.snapshot()
        self.reducer.begin(group)
        self._open = True

    def commit(self, result: StepResult) -> None:
        self._open = False
        self.reducer.end(result.gradients, result.gradient_factor)
        if result.statistics is not None:
            self.statistics.apply(result.statistics)
        self.buffers.assign(result.buffers)

    def drop(self) -> None:
        """Leaves no trace of the open attempt, if there is one."""
        if self._open:
            self._open = False
            self.reducer.end({})
            self.roll_back_buffers()

    def roll_back_buffers(self) -> None:
        self.statistics.roll_back()
        self.buffers.roll_back()
