"""Finds the optimizers' and schedulers' settings that a script has changed since its checkpoint.

A loop changes settings too, so what is compared is how the script and the job each began a phase.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LambdaLR

from elf._state.schedulers import with_nested
from elf._state.snapshots import FIRST, Snapshot, optimizers_in, same_groups, schedulers_in
from elf._state.training_state import TrainingState

_DERIVED = {"last_epoch", "_step_count", "_last_lr", "base_lrs", "_get_lr_called_within_step", "_is_initial"}
_DERIVED |= {"T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter", "verbose"}


class Edit(NamedTuple):
    optimizer: str
    owner: int | str  # a group of the script's, or a name in `state=`
    key: str
    text: str


def find_edits(training: TrainingState, script: Snapshot, job: Snapshot) -> list[Edit]:
    """`training` has the job's present state."""
    edits = []
    for name, optimizer in optimizers_in(training).items():
        schedulers = schedulers_in(training, optimizer)
        found = [*_in_groups(name, script, job), *_in_schedulers(name, schedulers, script, job)]
        has_other_cause = any(edit.key == "initial_lr" or isinstance(edit.owner, str) for edit in found)
        edits += [edit._replace(text="") if edit.key == "lr" and has_other_cause else edit for edit in found]
    return edits


def other_classes(script: Snapshot, job: Snapshot) -> dict[str, str]:
    """The schedulers whose class has changed, each with a text that says how."""
    return {
        name: _say(f"the class of state[{name!r}]", ours, theirs)
        for name, ours in script["classes"].items()
        if (theirs := job["classes"].get(name, ours)) != ours
    }


def _in_groups(optimizer: str, script: Snapshot, job: Snapshot) -> Iterator[Edit]:
    ours, theirs = script["groups"].get(optimizer, []), job["groups"].get(optimizer, [])
    for own, other in same_groups(ours, theirs):
        for key, value in ours[own].items():
            if key != FIRST and key in theirs[other] and not _are_close(value, theirs[other][key]):
                name = f"{optimizer}'s {'lr' if key == 'initial_lr' else key}" + f" in group {own}" * (len(ours) > 1)
                yield Edit(optimizer, own, key, _say(name, value, theirs[other][key]))


def _in_schedulers(optimizer: str, schedulers: Mapping[str, Any], script: Snapshot, job: Snapshot) -> Iterator[Edit]:
    for name, scheduler in schedulers.items():
        if not ((ours := script["schedulers"].get(name)) and (theirs := job["schedulers"].get(name))):
            continue
        if text := other_classes(script, job).get(name):
            yield Edit(optimizer, name, "class", text)
            continue
        for path, own, other in _differences(ours, theirs):
            yield Edit(optimizer, name, path[0], _say(f"state[{name!r}].{'.'.join(map(str, path))}", own, other))
        for each in with_nested(scheduler):  # a function is in no state_dict, but its last result is
            if isinstance(each, LambdaLR) and each.last_epoch >= 0 and hasattr(each, "_last_lr"):
                rates = [base * f(each.last_epoch) for base, f in zip(each.base_lrs, each.lr_lambdas, strict=False)]
                if not _are_close(rates, saved := each.get_last_lr()[: len(rates)]):
                    what = f"the rate from state[{name!r}]'s lr_lambda, which no checkpoint can hold,"
                    yield Edit(optimizer, name, "lr_lambdas", _say(what, rates, saved))


def _differences(ours: Any, theirs: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    if isinstance(ours, dict) and isinstance(theirs, dict) and all(isinstance(key, str) for key in [*ours, *theirs]):
        for key in [key for key in ours if key in theirs and key not in _DERIVED]:
            yield from _differences(ours[key], theirs[key], (*path, key))
    elif isinstance(ours, list) and any(isinstance(each, dict) for each in ours) and len(ours) == len(theirs or ()):
        for place, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(*pair, (*path, place))
    elif path and not _are_close(ours, theirs):
        yield path, ours, theirs


def _are_close(ours: Any, theirs: Any) -> bool:
    """To twelve digits, since a host's maths library may round the last one otherwise."""
    ours, theirs = (each.tolist() if hasattr(each, "tolist") else each for each in (ours, theirs))
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_are_close, ours, theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_are_close(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-12) or (math.isnan(ours) and math.isnan(theirs))
    return bool(ours == theirs)


def _say(name: str, ours: Any, theirs: Any) -> str:
    return f"{name} is {ours!s:.80} here, but {theirs!s:.80} in the checkpoint"
