"""What a step changes in the model before the optimizer runs, gradients and buffers, and how that is kept or undone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from elf._base.derived_weights import derived_weights
from elf._base.warnings import Warnings
from elf._comm.group import Group
from elf._sync.buffers import BatchNormStats, OtherBuffers, Values
from elf._sync.gather import Overlap
from elf._sync.metrics import StepMetrics
from elf._sync.parameter_writes import ParameterWrites
from elf._sync.reducer import Gradients, Reducer
from elf._sync.split_check import SplitCheck
from elf._sync.timer import ComputeTimer


class StepResult(NamedTuple):
    """All that an attempt has found, summed over the members. It has changed nothing until it is committed."""

    gradients: Gradients
    gradient_factor: float  # turns those sums into the batch's mean
    statistics: torch.Tensor | None  # the change in BatchNorm's, or None if this member's are right as they are
    buffers: Values
    metrics: StepMetrics
    sample_weight: float
    hyperparameters: Any  # rank 0's, if this member has asked for them
    rates_differ: bool  # the members' learning rates
    compute_seconds: float


class StepContext:
    """Lasts through all attempts, one at a time. Others may change the model, `parameters` and `names` between two."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[torch.Tensor],
        names: Sequence[str],
        scaler: torch.amp.GradScaler | None,
        reducer: Reducer,
        warnings: Warnings,
        *,
        micro_batches: bool,
        deterministic: bool,
    ) -> None:
        self.parameters, self.scaler, self.reducer = parameters, scaler, reducer
        self.micro_batches, self.deterministic = micro_batches, deterministic
        self._model, self._names, self.warnings = model, names, warnings
        self.overlap = Overlap()
        self._surveyed_for: Group | None = None
        self._open = False

    @property
    def needs_even_shares(self) -> bool:
        """Unequal shares would change what BatchNorm sees, unless the micro-batches are fixed."""
        layers = BatchNormStats(self._model, version=1).layers
        return not self.micro_batches and not all(isinstance(each, nn.SyncBatchNorm) for each in layers)

    def on_model_changed(self) -> None:
        """Parameters, buffers or modules have been replaced, resized, cast or added."""
        self.reducer.set_parameters(self.parameters)
        self._surveyed_for = None

    def begin(self, group: Group, *, idle: bool, some_idle: bool) -> None:
        """A member is idle if the batch has no part for it."""
        if group is not self._surveyed_for:
            self._survey(group)
        self.timer.start()
        self.statistics.snapshot()
        self.buffers.snapshot()
        self.writes.snapshot(some_idle=some_idle)
        for weight in derived_weights(self._model) if idle else ():
            weight.recompute()
        self.reducer.begin(group)
        self._open = True

    def _survey(self, group: Group) -> None:
        """Anew in each generation, so that a joiner, which has only the model as it is now, finds the same."""
        model, warnings, self._surveyed_for = self._model, self.warnings, group
        self.timer = ComputeTimer(group.device if group.size > 1 else None)
        self.overlap.is_safe = False
        self.statistics = BatchNormStats(model, group.version)
        self.buffers = OtherBuffers(model, self.statistics, group.version)
        self.writes = ParameterWrites(self.parameters, self._names, warnings)
        self.split = SplitCheck(model, warnings, micro_batches=self.micro_batches, deterministic=self.deterministic)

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
