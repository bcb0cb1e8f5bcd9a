"""`override_settings`: leaves the optimizers and schedulers as the edited script would have them by now.

The schedulers are stepped again from the phase's start, once as the job had them and once as the script has. The first
shows in which order the loop steps them, and by what factor it, or a plateau, has moved the rate besides.
"""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.optim import Optimizer

from elf._state.edits import Edit
from elf._state.schedulers import counts_steps, fast_forward, step_together, steps_taken
from elf._state.snapshots import Snapshot, optimizers_in, schedulers_in, update_group, with_settings
from elf._state.training_state import TrainingState
from elf_proto._errors import UsageError

_SHAPES_THE_RATE = ("lr", "_momentum")  # the endings of such keys in a parameter group
_MOST_SCHEDULERS = 3  # on one optimizer, since each order is tried
_BY_HAND = "or leave the option out and change the rates in the loop, at some step.index"


class _Order(NamedTuple):
    """How a loop may have stepped its schedulers."""

    names: tuple[str, ...]
    together: bool  # each in every step, or else one after another has ended


def apply_edits(
    training: TrainingState, script: Snapshot, job: Snapshot, saved: Mapping[str, Any], edits: Sequence[Edit]
) -> None:
    """What the script has not changed stays the job's. `saved` has the schedulers' states in the checkpoint."""
    for name, optimizer in optimizers_in(training).items():
        own, wanted = [edit for edit in edits if edit.optimizer == name], script["groups"].get(name, [])
        for group, settings in with_settings(training, optimizer, wanted):
            keys = [edit.key for edit in own if isinstance(edit.owner, int) and wanted[edit.owner] is settings]
            update_group(group, settings, [key for key in keys if key != "lr"])
        scheduled = _SHAPES_THE_RATE + ("momentum", "betas") * any("base_momentum" in each for each in wanted)
        if any(isinstance(edit.owner, str) or edit.key.endswith(scheduled) for edit in own):
            _Rates(training, name, optimizer).override(script, job, saved, own)


class _Rates:
    """Of one optimizer."""

    def __init__(self, training: TrainingState, name: str, optimizer: Optimizer) -> None:
        self._training, self._name, self._optimizer = training, name, optimizer
        self._schedulers = schedulers_in(training, optimizer)
        self._steps: dict[str, int] = {}  # of the schedulers that have to be stepped again

    def override(self, script: Snapshot, job: Snapshot, saved: Mapping[str, Any], edits: Sequence[Edit]) -> None:
        now = self._read()
        self._reset_schedulers(script, saved, edits)
        if self._steps and len(self._groups(script)) < len(now):
            raise UsageError(
                "override_settings cannot work out the learning rate of a parameter group that was added inside the "
                f"loop, under a scheduler: add it between two phases, {_BY_HAND}"
            )
        orders = self._orders()
        is_replayable = self._steps.keys() <= job["classes"].keys() and all("lr" in s for _, s in self._groups(job))
        if is_replayable and not any(edit.key in ("class", "lr_lambdas") for edit in edits):
            factors = {order: list(map(_factor, now, self._replay(job, order))) for order in orders}
            factors = {order: each for order, each in factors.items() if set(each) == {1}} or factors
        elif len(self._schedulers) == 1 or not self._steps:
            factors = {orders[0]: [1.0] * len(now)}
        else:
            raise self._unknown_order()
        self._write(now)
        results = [self._rates(script, order, each) for order, each in factors.items()]
        if not all(all(map(_are_close, each, results[-1])) for each in results):
            raise self._unknown_order()
        self._write(results[-1])

    def _reset_schedulers(self, script: Snapshot, saved: Mapping[str, Any], edits: Sequence[Edit]) -> None:
        for name, scheduler in self._schedulers.items():
            start = copy.deepcopy(script["schedulers"][name])
            if not counts_steps(scheduler):
                keys = {edit.key for edit in edits if edit.owner == name} & start.keys()
                scheduler.load_state_dict(scheduler.state_dict() | {key: start[key] for key in keys})
                continue
            if (steps := steps_taken(saved[name])) > steps_taken(start):
                self._steps[name] = steps
            scheduler.load_state_dict(start)

    def _orders(self) -> list[_Order]:
        if len(self._steps) > _MOST_SCHEDULERS:
            raise self._unknown_order()
        ways = [False] + [True] * (len(self._steps) > 1 and len(set(self._steps.values())) == 1)
        return [_Order(names, together) for names in itertools.permutations(self._steps) for together in ways]

    def _rates(self, script: Snapshot, order: _Order, factors: Sequence[float]) -> list[float]:
        known = {id(group) for group, _ in self._groups(script)}
        rates = zip(self._optimizer.param_groups, self._replay(script, order), factors, strict=True)
        return [rate * factor if id(group) in known else rate for group, rate, factor in rates]

    def _replay(self, start: Snapshot, order: _Order) -> list[float]:
        for group, settings in self._groups(start):
            update_group(group, settings, [key for key in settings if key.endswith(_SHAPES_THE_RATE)])
        schedulers = [(self._schedulers[name], self._steps[name]) for name in order.names]
        for name in order.names:
            self._schedulers[name].load_state_dict(copy.deepcopy(start["schedulers"][name]))
        try:
            if order.together:
                step_together(schedulers)
            for scheduler, steps in schedulers:
                fast_forward(scheduler, steps)
        except (TypeError, ValueError) as error:
            names = " and ".join(f"state[{name!r}] to its step {self._steps[name]}" for name in order.names)
            raise UsageError(f"override_settings cannot bring {names}: {error}") from error
        return self._read()

    def _groups(self, snapshot: Snapshot) -> list[tuple[dict[str, Any], Mapping[str, Any]]]:
        return with_settings(self._training, self._optimizer, snapshot["groups"].get(self._name, []))

    def _read(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _write(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            update_group(group, {"lr": rate}, ["lr"])

    def _unknown_order(self) -> UsageError:
        names = " and ".join(f"state[{name!r}]" for name in self._schedulers)
        return UsageError(
            f"override_settings cannot tell how the loop steps {names}, and the rate depends on that: "
            f"in a new run join them in a SequentialLR or a ChainedScheduler, {_BY_HAND}"
        )


def _factor(rate: float, scheduled: float) -> float:
    """Nothing can be told at the end of a decay to zero."""
    return 1.0 if _are_close(rate, scheduled) or _are_close(scheduled, 0) else rate / scheduled


def _are_close(first: float, second: float) -> bool:
    """A formula rounds otherwise than millions of steps do."""
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-15)
