"""One try at a step, in one generation: this member's backward passes, then the sum over all members."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from elf._base.tensors import is_plain
from elf._comm.group import Group
from elf._comm.transfer import broadcast_value
from elf._sync import sync_batch_norm
from elf._sync.buffers import Values
from elf._sync.context import StepContext, StepResult
from elf._sync.gather import PartSums, Workload
from elf._sync.large_sums import LargeSums
from elf._sync.metrics import PartMetrics, StepMetrics
from elf._sync.ordered_sum import OrderedSum
from elf._sync.reducer import Gradients
from elf_proto._errors import UsageError

_STATISTICS = -1  # their key among the terms of an ordered sum


class _Report(NamedTuple):
    """What a member tells the others, as JSON, at the end of an attempt."""

    parts: list[Any]
    gradients: list[Any]
    changed_buffers: list[int]
    wants_hyperparameters: bool
    # Not in a group of version 1:
    learning_rates: int | None = None  # their hash
    written_parameters: Mapping[Any, int] = {}
    large_sums: Mapping[str, list[Any]] = {}


_FIELDS_IN_VERSION_1 = 4


class Attempt:
    """`sample_weight` is a sample's usual weight, or None until the phase's first step has found it.

    Losses are scaled by it before the batch's real weight is known, so that gradients have their final magnitude,
    which matters in fp16. It is a power of two, which changes no rounding. `fillers` follow the workload's parts.
    """

    def __init__(
        self, context: StepContext, group: Group, workload: Workload, sample_weight: float | None, fillers: int = 0
    ) -> None:
        self._context, self._group, self._workload = context, group, workload
        self._passes_left, self.is_filler, self._has_run_backward = len(workload.part_sizes) + fillers, False, False
        self._sample_weight = sample_weight
        self._parts: list[PartMetrics] = []
        self._ordered = OrderedSum() if context.deterministic else None
        self._large = LargeSums(deterministic=context.deterministic)
        self._first_buffers: Values = {}  # as the batch's first micro-batch left them
        self._gradient_report: list[Any] = []
        self._statistics: torch.Tensor | None = None
        self._works: list[Any] = []
        context.begin(group, idle=not workload.part_sizes, some_idle=workload.total_parts < group.size)
        self._sums = PartSums(group, context.reducer, workload, context.overlap, whole=not context.micro_batches)

    # This member's parts

    def begin_part(self) -> None:
        self.is_filler = len(self._parts) == len(self._workload.part_sizes)
        self._passes_left, self._has_run_backward = self._passes_left - 1, False
        if self.is_filler:
            self._note_statistics()
        else:
            self._parts.append(PartMetrics())
        is_all = self._context.micro_batches or self._workload.total_parts == 1
        sync_batch_norm.enter_part(None if is_all else self._sums.all_gather)

    def leave_part(self) -> None:
        """However the user's code has left it. `end_part` follows unless the attempt is given up."""
        sync_batch_norm.leave_part()

    @property
    def offset(self) -> int:
        """A filler's is that of the part which it repeats."""
        return self._workload.offset + sum(self._workload.part_sizes[: len(self._parts) - 1])

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        if self._group.replica_size > 1:
            raise UsageError("step.all_gather does not work with a model that several processes shard")
        if self._context.micro_batches:
            raise UsageError("step.all_gather needs all parts of a batch at once: leave micro_batch_size unset")
        if not (isinstance(x, torch.Tensor) and is_plain(x) and x.dim()):
            raise UsageError("step.all_gather takes one dense tensor with rows: for a single number, pass x[None]")
        return self._sums.all_gather(x)

    def add(self, sums: Mapping[str, Any]) -> None:
        for name, value in () if self.is_filler else sums.items():
            self._parts[-1].add(name, value)

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None, **options: Any) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError("step.backward takes the part's mean loss, as a tensor with one element")
        reducer, last_part, self._has_run_backward = self._context.reducer, not self._passes_left, True
        if self.is_filler:
            self._agree_on_sample_weight(0.0)
            reducer.pass_over(loss, last_part=last_part, **options)
            return
        part, samples = self._parts[-1], self._workload.part_sizes[len(self._parts) - 1]
        if weight is None and part.weight is None and self._workload.total_parts > 1:
            self._context.split.inspect_loss(loss)
        part_weight = part.weigh(weight, samples)
        sample_weight = self._agree_on_sample_weight(part_weight / samples)
        if part_weight:
            part.add_loss(loss, fetch=self._group.size > 1)
            scale, scaler = part_weight / (sample_weight * self._workload.batch_size), self._context.scaler
            loss = loss if scale == 1 else loss * scale
            with self._sums.in_backward(options):
                reducer.backward(scaler.scale(loss) if scaler else loss, last_part=last_part, **options)
        else:
            reducer.pass_over(loss, last_part=last_part, **options)

    def end_part(self) -> None:
        """In a deterministic job each micro-batch starts from the same buffers, and is a term of its own."""
        if self._group.replica_size > 1 and not self._has_run_backward:
            raise UsageError(
                "a part of a sharded model has ended without step.backward, which the replica's other processes "
                "would wait for: to pass over a part, run it as usual, with weight=0"
            )
        if self.is_filler:
            return
        context, total = self._context, self._workload.total_parts
        number = self._workload.first_part + len(self._parts) - 1
        if self._group.version > 1 and (self._parts[-1].has_sums or self._ordered):
            self._large.add(number, self._parts[-1].take_large())
        if self._ordered is None:
            return
        terms = context.reducer.take_local()
        if context.statistics.layers:
            terms[_STATISTICS] = context.statistics.change_in_sequence(1, total - number - 1, total)
        self._ordered.add(number, terms)
        if number == 0:
            self._first_buffers = context.buffers.copy(context.buffers.changed())
        context.roll_back_buffers()

    def _agree_on_sample_weight(self, own: float) -> float:
        """Takes an exchange in a phase's first step, and nothing afterwards."""
        if self._sample_weight is None:
            offers = self._sums.first_weights(own)
            self._sample_weight = 2.0 ** round(math.log2(next(filter(None, offers), 1.0)))
        return self._sample_weight

    # The sum over all members

    def start_reduce(self) -> None:
        """Sets off what is left to send. The device may still be computing."""
        self._sums.close()
        if self._sums.has_other_backward:
            self._context.warnings.once(
                "torch.autograd.grad goes through step.all_gather or SyncBatchNorm, and adds up all parts' gradients",
                "that is one process's result only for a sum over this part's rows: not for a mean, nor over all rows",
            )
        self._agree_on_sample_weight(0.0)
        self._group.inject_fault("allreduce")
        if self._group.size > 1 and not self._ordered:
            self._gradient_report = self._context.reducer.start_reduce()
            self._note_statistics()
            if self._statistics is not None:
                self._works = [self._group.start_allreduce(self._statistics)]
        self._context.timer.stop()

    def _note_statistics(self) -> None:
        """Once, before any filler has changed them."""
        if self._context.statistics.layers and self._statistics is None:
            self._statistics = self._own_statistics()

    def _own_statistics(self) -> torch.Tensor:
        statistics, (batch_size, _, sizes, first, total) = self._context.statistics, self._workload
        if self._context.micro_batches:
            return statistics.change_in_sequence(len(sizes), total - first - len(sizes), total)
        return statistics.fraction_of_change(sum(sizes) / batch_size)

    def finish_reduce(
        self, hyperparameters: Callable[[], Any], learning_rates: Sequence[float], *, wants_hyperparameters: bool
    ) -> StepResult:
        """When this returns, this member holds all of the step's results, and may vote."""
        group, context, of_rank_0 = self._group, self._context, None
        parts: list[Any] = self._parts if group.size == 1 else [part.plain() for part in self._parts]
        reports = self._exchange_reports(parts, learning_rates, wants_hyperparameters)  # during the backward pass
        working = [rank for rank, report in enumerate(reports) if report.parts]
        changed = sorted({index for report in reports for index in report.changed_buffers})
        seconds = context.timer.wait()  # outside the group's waits, so that a hung GPU is blamed on its own member
        if group.size > 1:
            group.wait(self._works)
        gradients, statistics = self._sum_gradients(reports)
        buffers = self._share_buffers(changed, working[0] if working and group.version > 1 else 0)
        if group.size > 1:
            if any(written := [report.written_parameters for report in reports]):
                context.writes.reconcile(group, written, working)
            if any(report.wants_hyperparameters for report in reports):
                of_rank_0 = broadcast_value(group, hyperparameters(), 0, "the optimizer's settings")
        large = self._large.total(group, [report.large_sums for report in reports])
        context.split.check(group, [context.buffers.names[index] for index in changed], shared=len(working) > 1)
        metrics = StepMetrics([part for report in reports for part in report.parts], large)
        assert self._sample_weight
        scaled_for = self._sample_weight * self._workload.batch_size
        return StepResult(
            gradients=self._satisfy_scaler(gradients if metrics.weight else {}),
            gradient_factor=scaled_for / metrics.weight if metrics.weight else 1.0,
            statistics=statistics,
            buffers=buffers,
            metrics=metrics,
            sample_weight=self._sample_weight,
            hyperparameters=of_rank_0 if wants_hyperparameters else None,
            rates_differ=len({each.learning_rates for each in reports if not each.wants_hyperparameters}) > 1,
            compute_seconds=seconds,
        )

    def _exchange_reports(self, parts: list[Any], rates: Sequence[float], wants_hyperparameters: bool) -> list[_Report]:
        group, context = self._group, self._context
        if self._ordered:
            changed = list(self._first_buffers)
        else:  # comparing waits for the device, so a lone member does it only once
            changed = context.buffers.changed() if group.size > 1 or context.split.is_new else []
        news = (hash(tuple(rates)), context.writes.report(), self._large.report())
        own = _Report(parts, self._gradient_report, changed, wants_hyperparameters, *news)
        if group.size == 1:
            return [own]
        message = json.dumps(own if group.version > 1 else own[:_FIELDS_IN_VERSION_1]).encode()
        everyone = json.loads(f"[{b','.join(group.exchange('the sum of a step', message)).decode()}]")
        return [_Report(*fields) for fields in everyone]

    def _sum_gradients(self, reports: Sequence[_Report]) -> tuple[Gradients, torch.Tensor | None]:
        """Also returns the sum of BatchNorm's statistics."""
        if self._ordered:
            sums = self._ordered.total(self._group)
            return sums, sums.pop(_STATISTICS, None)
        return self._context.reducer.finish_reduce([report.gradients for report in reports]), self._statistics

    def _share_buffers(self, indices: list[int], root: int) -> Values:
        if not indices or self._group.size == 1:
            return self._first_buffers
        own = self._first_buffers if self._ordered else self._context.buffers.copy(indices)
        buffers: Values = broadcast_value(self._group, own, root, "the model's buffers")
        return buffers

    def _satisfy_scaler(self, gradients: Gradients) -> Gradients:
        """Its `step` refuses to run unless it has scaled something, and finds some gradient to check."""
        scaler, parameters = self._context.scaler, self._context.parameters
        if scaler and not any(part.has_loss for part in self._parts):
            scaler.scale(torch.zeros((), device=self._group.device))
        if scaler and not gradients:
            return {index: torch.zeros_like(each) for index, each in enumerate(parameters) if each.requires_grad}
        return gradients
