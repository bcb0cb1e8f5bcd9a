"""One try at a step, in one generation: this member's backward passes, then the sum over all members."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from elf._comm.group import Group
from elf._comm.transfer import broadcast_value
from elf._data.shares import Share
from elf._state.training_state import Replica
from elf._sync.bucketed import Gradients
from elf._sync.buffers import OtherBuffers, Statistics
from elf._sync.metrics import PartTally, Tally
from elf._sync.ordered_sum import OrderedSum
from elf_proto._errors import CollectiveError, UsageError

_STATISTICS = -1  # their key among the terms of an ordered sum


class _Report(NamedTuple):
    """What a member tells the others, as JSON, at the end of an attempt."""

    parts: list[Any]
    gradients: list[Any]
    changed_buffers: list[int]
    wants_settings: bool


class Workbench:
    """What all attempts work with."""

    def __init__(self, replica: Replica, *, micro_batches: bool, deterministic: bool) -> None:
        self.replica, self.micro_batches, self.deterministic = replica, micro_batches, deterministic
        embeddings = [each for each in replica.model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        sparse = {embedding.weight for embedding in embeddings if embedding.sparse}
        self.gradients = Gradients(replica.parameters, {i for i, p in enumerate(replica.parameters) if p in sparse})
        self.statistics = Statistics(replica.model)
        self.buffers = OtherBuffers(replica.model, self.statistics)
        # A sample's usual weight. Losses are scaled by it before the batch's real weight is known, so that gradients
        # have their final magnitude, which matters in fp16. It is a power of two, which changes no rounding.
        self.unit: float | None = None

    def begin(self, group: Group) -> None:
        self.statistics.remember()
        self.buffers.remember()
        self.gradients.begin(group, use_buckets=group.size > 1 and not self.deterministic)

    def drop(self) -> None:
        """Leaves no trace of the open attempt, if there is one."""
        if self.gradients.open:
            self.gradients.end({})
            self.undo_buffers()

    def undo_buffers(self) -> None:
        self.statistics.undo()
        self.buffers.undo()


class Attempt:
    def __init__(self, bench: Workbench, group: Group, share: Share, batch_size: int) -> None:
        self._bench, self._group, self._share, self._batch_size = bench, group, share, batch_size
        self._unit = bench.unit
        self._tallies: list[PartTally] = []
        self._ordered = OrderedSum() if bench.deterministic else None
        self._first_buffers: dict[int, torch.Tensor] = {}
        self._gradient_report: list[Any] = []
        self._works: list[Any] = []
        self._sums: dict[int, torch.Tensor] = {}
        self._settings: Any = None
        self._statistics: torch.Tensor | None = None
        self._began = time.monotonic()
        self.seconds = 0.0
        bench.begin(group)

    def begin_part(self) -> None:
        self._tallies.append(PartTally())

    def end_part(self) -> None:
        """In a deterministic job each micro-batch starts from the same buffers, and is a term of its own."""
        if self._ordered is None:
            return
        bench, number = self._bench, self._share.first + len(self._tallies) - 1
        terms = bench.gradients.take_loose()
        if bench.statistics.layers:
            terms[_STATISTICS] = bench.statistics.change_in_sequence(
                1, self._share.total - number - 1, self._share.total
            )
        self._ordered.add(number, terms)
        if number == 0:
            self._first_buffers = bench.buffers.copy(bench.buffers.changed())
        bench.undo_buffers()

    def add(self, sums: Mapping[str, Any]) -> None:
        for name, value in sums.items():
            self._tallies[-1].add(name, value)

    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor | None, **options: Any) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise UsageError("step.backward takes the part's mean loss, as a tensor with one element")
        tally, samples = self._tallies[-1], len(self._share.parts[len(self._tallies) - 1])
        if weight is not None:
            weight = _weight(weight)
            if tally.weight not in (None, weight):
                raise UsageError(f"a part has one weight, but step.backward was given {tally.weight} and then {weight}")
            tally.weight = weight
        elif tally.weight is None:
            tally.weight = float(samples)
        unit = self._agree_on_unit(tally.weight / samples)
        if tally.weight:
            tally.losses.append(loss.detach())
            scale, scaler = tally.weight / (unit * self._batch_size), self._bench.replica.scaler
            loss = loss if scale == 1 else loss * scale
            last_part = len(self._tallies) == len(self._share.parts)
            self._bench.gradients.backward(scaler.scale(loss) if scaler else loss, last_part=last_part, **options)

    def _agree_on_unit(self, weight_of_a_sample: float) -> float:
        """Takes an exchange in the job's first step, and nothing afterwards."""
        if self._unit is None:
            self._unit = 1.0
            with suppress(CollectiveError):  # the attempt is lost, which shows once the user's code has returned
                offers = map(float, self._group.exchange("a first weight", repr(weight_of_a_sample).encode()))
                self._unit = 2.0 ** round(math.log2(next(filter(None, offers), 1.0)))
        return self._unit

    def start_sum(self) -> None:
        """Sets off what is left to send. The device may still be computing."""
        bench, group, share = self._bench, self._group, self._share
        self._agree_on_unit(0.0)
        group.scripted("allreduce")
        if group.size == 1 or self._ordered:
            return
        self._gradient_report = bench.gradients.flush()
        if bench.statistics.layers:
            if bench.micro_batches:
                own = len(share.parts)
                later = share.total - share.first - own
                self._statistics = bench.statistics.change_in_sequence(own, later, share.total)
            else:
                self._statistics = bench.statistics.fraction_of_change(sum(map(len, share.parts)) / self._batch_size)
            self._works = [group.start_allreduce(self._statistics)]

    def finish_sum(self, *, wants_settings: bool) -> Tally:
        """When this returns, this member holds all of the step's results, and may vote."""
        bench, group = self._bench, self._group
        if group.size == 1:
            self.seconds, self._tally = time.monotonic() - self._began, Tally(self._tallies)
            self._sum_gradients([])
            return self._tally
        reports = self._exchange_reports(wants_settings)
        self._tally = Tally([part for report in reports for part in report.parts])
        group.wait(self._works)
        self._sum_gradients(reports)
        if indices := sorted({index for report in reports for index in report.changed_buffers}):
            own = self._first_buffers if self._ordered else bench.buffers.copy(indices)
            self._first_buffers = broadcast_value(group, own, 0, "the model's buffers")
        if any(report.wants_settings for report in reports):
            settings = broadcast_value(group, bench.replica.settings(), 0, "the optimizer's settings")
            self._settings = settings if wants_settings else None
        return self._tally

    def _exchange_reports(self, wants_settings: bool) -> list[_Report]:
        parts = [tally.plain() for tally in self._tallies]
        self.seconds = time.monotonic() - self._began  # only now has the device finished
        changed = list(self._first_buffers) if self._ordered else self._bench.buffers.changed()
        own = json.dumps(_Report(parts, self._gradient_report, changed, wants_settings)).encode()
        everyone = json.loads(b"[%b]" % b",".join(self._group.exchange("the sum of a step", own)))
        return [_Report(*fields) for fields in everyone]

    def _sum_gradients(self, reports: Sequence[_Report]) -> None:
        if self._ordered:
            self._sums = self._ordered.total(self._group)
            self._statistics = self._sums.pop(_STATISTICS, None)
        else:
            self._sums = self._bench.gradients.finish([report.gradients for report in reports])

    def commit(self) -> None:
        bench, replica = self._bench, self._bench.replica
        assert self._unit
        bench.unit = self._unit
        if replica.scaler:
            self._prepare_scaler(replica.scaler)
        weight = self._tally.weight
        bench.gradients.end(self._sums, self._unit * self._batch_size / weight if weight else 1.0)
        if replica.unsent:
            replica.unsent -= self._sums.keys()
        if self._statistics is not None:
            bench.statistics.apply(self._statistics)
        bench.buffers.assign(self._first_buffers)
        if self._settings:
            replica.adopt_settings(self._settings)
        self._sums = {}

    def _prepare_scaler(self, scaler: torch.amp.GradScaler) -> None:
        """Its `step` refuses to run unless it has scaled something, and finds some gradient to check."""
        replica = self._bench.replica
        if not any(tally.losses for tally in self._tallies):
            scaler.scale(torch.zeros((), device=replica.device))
        if not self._sums:
            self._sums = {i: torch.zeros_like(p) for i, p in enumerate(replica.parameters) if p.requires_grad}


def _weight(weight: float | torch.Tensor) -> float:
    try:
        value = float(weight.detach() if isinstance(weight, torch.Tensor) else weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"weight must be one finite number, zero or more, such as a count of tokens; not {weight!r}")
    return value
