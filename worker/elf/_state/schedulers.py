"""Brings a new scheduler to where it would be after some number of steps."""

import bisect
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.optim import lr_scheduler as schedulers

_STEPS_TO_REPLAY = 10_000  # up to here each step is taken, which gives the very bits. A formula differs by rounding
_BY_STEP_ALONE = (schedulers.LambdaLR, schedulers.OneCycleLR, schedulers.CyclicLR)


def with_nested(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for each in getattr(scheduler, "_schedulers", ()):
        yield from with_nested(each)


def counts_steps(scheduler: object) -> bool:
    """Whether its rates follow from how often it was stepped."""
    return isinstance(scheduler, schedulers.LRScheduler) and not isinstance(scheduler, schedulers.ReduceLROnPlateau)


def steps_taken(state: Mapping[str, Any]) -> int:
    """From a `state_dict`. A ChainedScheduler leaves the counting to its parts."""
    if "last_epoch" not in state and "_schedulers" in state:
        return steps_taken(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))


def fast_forward(scheduler: Any, steps: int) -> None:
    """`steps` counts from its start."""
    with _quietly():
        if not ((left := _steps_left(scheduler, steps)) > _STEPS_TO_REPLAY and _jump(scheduler, steps)):
            for _ in range(left):
                scheduler.step()


def step_together(targets: Sequence[tuple[Any, int]]) -> None:
    """Several of one optimizer, each with its `steps`, until the first is there. No formula holds for those."""
    with _quietly():
        for _ in range(min(_steps_left(*each) for each in targets)):
            for scheduler, _ in targets:
                scheduler.step()


def _steps_left(scheduler: Any, steps: int) -> int:
    return steps - steps_taken(vars(scheduler) if hasattr(scheduler, "last_epoch") else scheduler.state_dict())


def _quietly() -> AbstractContextManager[None]:
    """Torch warns of steps without the optimizer's, and of passing one a number."""
    return warnings.catch_warnings(action="ignore")


def _jump(scheduler: Any, steps: int) -> bool:
    kind = type(scheduler)
    if kind is schedulers.SequentialLR:
        return _jump_in_sequence(scheduler, steps)
    if kind is schedulers.CosineAnnealingWarmRestarts:  # its own formula rounds wrongly at some restarts
        place = scheduler.T_cur + steps - 1 - scheduler.last_epoch
        while scheduler.T_mult > 1 and place >= scheduler.T_i:
            place, scheduler.T_i = place - scheduler.T_i, scheduler.T_i * scheduler.T_mult
        scheduler.T_cur, scheduler.last_epoch = place % scheduler.T_i, steps - 1
        scheduler.step()
    elif kind in _BY_STEP_ALONE or _follows_its_formula(scheduler):
        scheduler.step(steps)
    else:
        return False
    return True


def _jump_in_sequence(sequence: Any, steps: int) -> bool:
    milestones, parts = vars(sequence)["_milestones"], vars(sequence)["_schedulers"]
    if any(hasattr(each, "_schedulers") for each in parts):
        return False
    place = bisect.bisect_right(milestones, steps)
    if place > bisect.bisect_right(milestones, sequence.last_epoch):
        parts[place].step(0)
    fast_forward(parts[place], steps - (milestones[place - 1] if place else 0))
    vars(sequence).update(last_epoch=steps, _last_lr=parts[place].get_last_lr())
    return True


def _follows_its_formula(scheduler: Any) -> bool:
    """One that took over from another goes on from that one's last rate, which its formula knows nothing of."""
    formula = getattr(scheduler, "_get_closed_form_lr", None)
    if formula is None or type(scheduler).__module__ != schedulers.__name__:
        return False
    return all(map(math.isclose, formula(), [group["lr"] for group in scheduler.optimizer.param_groups]))
