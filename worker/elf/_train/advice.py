"""Watches for loops that run without an error and do not do what their author meant."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from structlog.typing import FilteringBoundLogger
from torch.optim import Optimizer

from elf._base.warnings import Warnings
from elf._client.participant import Participant, Round
from elf._state.training_state import TrainingState
from elf._sync.context import StepResult

_IDLE_STEPS = 20  # more than a GradScaler skips while it finds its scale
_FEWEST_IDLE_STEPS = 3  # in a job that is shorter than that
_STEPS_BETWEEN_ALERTS = 100
_RATES = "the members' learning rates differ"
_NOT_CALLED = {
    "step.backward()": "call step.backward(loss) in the inner loop, with a loss that depends on the parameters",
    "optimizer.step()": "call it after the inner loop of every step; to accumulate gradients, use micro_batch_size",
}


class Advice:
    def __init__(
        self, training: TrainingState, participant: Participant, log: FilteringBoundLogger, *, micro_batches: bool
    ) -> None:
        self._training, self._participant, self._log, self._warnings = training, participant, log, Warnings(log)
        self._steps = 0  # that this worker has committed
        self._idle = dict.fromkeys(_NOT_CALLED, 0)  # steps since each call
        self._other_optimizers: set[int] = set()
        self._before_forward: dict[str, Any] | None = None
        self._checks_randomness = not micro_batches
        self._loss_was_finite, self._next_alert = True, 0

    def check_schedulers(self) -> None:
        """A scheduler leaves `initial_lr` in its optimizer's groups."""
        scheduled = any("initial_lr" in group for each in self._training.optimizers for group in each.param_groups)
        if scheduled and not any(_has_scheduler(each.state_dict()) for each in self._training.holders.values()):
            advice = 'a worker that joins or resumes would start it anew: pass state={"scheduler": scheduler}'
            self._warnings.once("the optimizer has a scheduler that is not in state=", advice)

    def on_attempt(self) -> None:
        if self._steps == 1:  # not in the first, which fills caches
            self._before_forward = self._training.modules.changes()

    def on_commit(self, index: int, round_: Round, result: StepResult) -> None:
        """While the generators are as this member's last part has left them."""
        self._steps += 1
        self._count_idle("step.backward()", called=bool(result.metrics.weight and result.gradients))
        self._count_idle("optimizer.step()", called=False)
        if self._before_forward is not None:
            self._compare_attributes(self._before_forward)
        if self._checks_randomness and round_.world_size > 1:
            self._check_randomness()
        if result.rates_differ and _RATES not in self._warnings:
            advice = "put every scheduler in state=, and set rates only from values that all members have"
            self._warnings.once(_RATES, advice, step=index, own=self._training.learning_rates()[:5])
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
        training = self._training
        if any(optimizer is each for each in training.optimizers):
            self._idle["optimizer.step()"] = 0
        elif optimizer.state and id(optimizer) not in self._other_optimizers:
            self._other_optimizers.add(id(optimizer))
            owners = [*training.optimizers, *training.holders.values()]  # which may wrap it
            known = [*owners, *(value for each in owners for value in getattr(each, "__dict__", {}).values())]
            updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if id(optimizer) not in map(id, known) and not updated.isdisjoint(map(id, training.parameters)):
                self._warnings.once(
                    "an optimizer that the Trainer was not given updates the model",
                    "a worker that joins or resumes would lack its state: pass all optimizers, as a list",
                    optimizer=type(optimizer).__name__,
                )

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

    def _compare_attributes(self, before: Mapping[str, Any]) -> None:
        self._before_forward = None
        for name, value in self._training.modules.changes().items():
            if before.get(name, value) != value:
                self._warnings.once(
                    "a forward pass changes an attribute, on each member by itself and again in a retry",
                    "if the result depends on it, set it from step.index before the inner loop",
                    attribute=name,
                )

    def _check_randomness(self) -> None:
        self._checks_randomness, device = False, self._training.device
        untouched = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        on_gpu = device.type == "cuda" and torch.cuda.default_generators[device.index].get_offset()
        if on_gpu or not torch.equal(torch.get_rng_state(), untouched):
            advice = "pass micro_batch_size for the same numbers at any number of workers"
            self._log.info("the forward pass draws random numbers, which depend on the members' shares", advice=advice)


def _has_scheduler(values: Any) -> bool:
    return isinstance(values, Mapping) and ("last_epoch" in values or any(map(_has_scheduler, values.values())))
