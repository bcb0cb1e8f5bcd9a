"""Watches for loops that run without an error and do not do what their author meant."""

import math
from typing import Any

import torch
from structlog.typing import FilteringBoundLogger
from torch.optim import Optimizer

from elf._base.warnings import Warnings
from elf._client.participant import Participant, Round
from elf._state.optimizers import with_wrapped
from elf._state.training_state import Traces, TrainingState
from elf._sync.context import StepResult
from elf._train.schedulers import has_function_for_each_group, has_scheduler_outside

_IDLE_STEPS = 20  # more than a GradScaler skips while it finds its scale
_FEWEST_IDLE_STEPS = 3  # in a job that is shorter than that
_GAPS = 4  # runs of steps without an update, among a worker's first
_STEPS_FOR_GAPS = 64
_STEPS_BETWEEN_ALERTS = 100
_COLD_SECONDS = 2.0
_RATES = "the members' learning rates differ"
_SCHEDULER = "the optimizer has a scheduler that is not in state="
_BACKWARD, _UPDATE = "step.backward()", "optimizer.step()"
_NOT_CALLED = {
    _BACKWARD: "call step.backward(loss) in the inner loop, with a loss that depends on the parameters",
    _UPDATE: "call it after the inner loop of every step; to accumulate gradients, use micro_batch_size",
}


class Advice:
    def __init__(
        self,
        training: TrainingState,
        participant: Participant,
        log: FilteringBoundLogger,
        *,
        micro_batches: bool,
        portable: bool,
    ) -> None:
        self._training, self._participant, self._log, self._warnings = training, participant, log, Warnings(log)
        self._portable = portable
        self._steps = 0  # that this worker has committed
        self._idle = dict.fromkeys(_NOT_CALLED, 0)  # steps since each call
        self._gaps = 0
        self._first_seconds = 0.0  # if that step was with members that were further on
        self._other_optimizers: set[int] = set()
        self._before_forward: Traces | None = None
        self._checks_randomness = not micro_batches
        self._rates, self._rate_changes = training.learning_rates(), 0
        self._loss_was_finite, self._next_alert = True, 0
        self._check_schedulers()

    def on_attempt(self) -> None:
        if self._steps == 1:  # not in the first, which fills caches
            self._before_forward = self._training.traces()

    def on_commit(self, index: int, round_: Round, result: StepResult, rates: list[float]) -> None:
        """While the generators are as this member's last part has left them."""
        self._steps += 1
        self._count_idle(_BACKWARD, called=bool(result.metrics.weight and result.gradients))
        self._count_idle(_UPDATE, called=False)
        if self._before_forward is not None:
            self._compare_traces(self._before_forward)
        if self._steps <= 2:
            self._check_first_step(index, round_, result.compute_seconds)
        if self._checks_randomness and round_.world_size > 1:
            self._check_randomness()
        if rates != self._rates and round_.rank == 0:
            self._on_new_rates(rates)
        if result.rates_differ and _RATES not in self._warnings:
            advice = "put every scheduler in state=, and set rates only from values that all members have"
            self._warnings.once(_RATES, advice, step=index, own=rates[:5])
            if round_.rank == 0:
                self._participant.alert("learning_rate", f"{_RATES} in step {index}: {advice}")

    def on_loss(self, index: int, round_: Round, loss: float) -> None:
        was_finite, self._loss_was_finite = self._loss_was_finite, math.isfinite(loss)
        if was_finite and not self._loss_was_finite and round_.rank == 0 and index >= self._next_alert:
            self._next_alert = index + _STEPS_BETWEEN_ALERTS
            self._log.error("the loss is not finite", step=index, loss=loss)
            self._participant.alert("not_finite", f"the loss is not finite in step {index}: it is {loss}")

    def on_update(self, optimizer: Optimizer) -> None:
        """Any optimizer of this process is about to step."""
        if self._idle[_UPDATE] > 1 and self._steps <= _STEPS_FOR_GAPS and not self._training.scaler:
            self._gaps += 1
            if self._gaps == _GAPS:
                event = f"steps without {_UPDATE} are lost, since gradients are cleared in each"
                self._warnings.once(event, _NOT_CALLED[_UPDATE])
        self._idle[_UPDATE] = 0
        if optimizer not in self._training.optimizers and id(optimizer) not in self._other_optimizers:
            self._check_other(optimizer)

    def on_end(self) -> None:
        for call, steps in self._idle.items():
            if steps == self._steps >= _FEWEST_IDLE_STEPS:
                self._warn_idle(call)

    def _count_idle(self, call: str, *, called: bool) -> None:
        self._idle[call] = 0 if called else self._idle[call] + 1
        if self._idle[call] > _IDLE_STEPS:
            self._warn_idle(call)

    def _warn_idle(self, call: str) -> None:
        self._warnings.once(f"nothing is trained: {call} has had no effect for many steps", _NOT_CALLED[call])

    def _check_first_step(self, index: int, round_: Round, seconds: float) -> None:
        if self._steps == 1:
            self._first_seconds = seconds if index and round_.rank else 0.0
        elif (delay := self._first_seconds - seconds) > max(_COLD_SECONDS, seconds):
            advice = "pass steps(warm_up=fn), which compiles and chooses kernels before a worker joins"
            self._warnings.once("this worker's first step kept the others waiting", advice, seconds=round(delay, 1))

    def _check_other(self, optimizer: Optimizer) -> None:
        training, name = self._training, type(optimizer).__name__
        if not self._portable or any(optimizer in with_wrapped(each) for each in training.optimizers):
            self._other_optimizers.add(id(optimizer))
            return
        updated: set[Any] = {p for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
        if updated:
            self._other_optimizers.add(id(optimizer))
        if updated.difference(training.parameters):
            self._warnings.once(
                "an optimizer that the Trainer was not given steps on this worker's gradients alone",
                "only the Trainer's are summed over the members: pass all optimizers to it, as a list",
                optimizer=name,
            )
        elif updated and not any(optimizer in with_wrapped(each) for each in training.holders.values()):
            self._warnings.once(
                "an optimizer that the Trainer was not given updates the model",
                "a worker that joins or resumes would lack it or its state: pass all optimizers, as a list",
                optimizer=name,
            )

    def _on_new_rates(self, rates: list[float]) -> None:
        if len(rates) != len(self._rates):
            self._rate_changes = 0
            if self._portable and has_function_for_each_group(self._training.holders.values()):
                advice = "make all groups before the scheduler, and keep their parameters frozen until they are wanted"
                self._warnings.once("a worker that joins or resumes will lack the new group's lr_lambda", advice)
        self._rates, self._rate_changes = rates, self._rate_changes + 1
        if self._rate_changes.bit_count() == 1:
            self._check_schedulers()

    def _check_schedulers(self) -> None:
        training = self._training
        if not self._portable or _SCHEDULER in self._warnings:
            return
        if has_scheduler_outside(training.optimizers, training.holders.values()):
            advice = 'joiners and resumes would lack it: make it before the Trainer, and pass state={"scheduler": it}'
            self._warnings.once(_SCHEDULER, advice)

    def _compare_traces(self, before: Traces) -> None:
        self._before_forward, now = None, self._training.traces()
        for name in now.changed_attributes(before)[:1]:
            self._warnings.once(
                "a forward pass changes an attribute, on each member by itself and again in a retry",
                "if the result depends on it, set it from step.index before the inner loop",
                attribute=name,
            )
        for name in [name for name, mark in now.held_buffers.items() if before.held_buffers.get(name) != mark][:1]:
            self._warnings.once(
                "a forward pass changes a buffer of a module in state=, on each member by itself and again in a retry",
                "put that module into the Trainer's model, with an nn.ModuleDict, or keep it in eval mode",
                buffer=name,
            )
        if now.learning_rates != before.learning_rates:
            advice = "call scheduler.step() after the inner loop, which runs as often as this worker has parts"
            self._warnings.once("the learning rate changes in the inner loop", advice)

    def _check_randomness(self) -> None:
        self._checks_randomness, device = False, self._training.device
        untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        on_gpu = device.type == "cuda" and torch.cuda.default_generators[device.index].get_offset()
        if on_gpu or not torch.equal(torch.get_rng_state(), untouched):
            advice = "pass micro_batch_size for the same numbers at any number of workers"
            self._log.info("the forward pass draws random numbers, which depend on the members' shares", advice=advice)
