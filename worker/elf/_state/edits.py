"""The optimizers' and schedulers' settings that a script has changed since its checkpoint, and making them count.

A loop changes settings too, so what is compared is how the script and the job each began a phase.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from elf._state.schedulers import counts_steps, fast_forward, steps_taken, with_nested
from elf._state.training_state import TrainingState
from elf._state.traits import NO_SETTING
from elf_proto._errors import UsageError

# {"groups": for each optimizer, a list of its groups' settings; "schedulers": {name: {"class": ..., "state": ...}}}
Snapshot: TypeAlias = dict[str, Any]

_FIRST = "first parameter"  # tells a group from the others
_DERIVED = {"last_epoch", "_step_count", "_last_lr", "base_lrs", "_get_lr_called_within_step", "_is_initial"}
_DERIVED |= {"T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter", "verbose"}


class Edit(NamedTuple):
    optimizer: int
    owner: int | str  # a group of the script's, or a name in `state=`
    key: str
    text: str


def take_snapshot(training: TrainingState) -> Snapshot:
    schedulers = {
        name: {"class": type(each).__name__, "state": each.state_dict()} for name, each in _schedulers(training).items()
    }
    return copy.deepcopy(
        {"groups": [_groups(training, each) for each in training.optimizers], "schedulers": schedulers}
    )


def guess_start(now: Snapshot) -> Snapshot:
    """For a checkpoint of format 1, which does not say how its job began: without what a scheduler moves."""
    start = copy.deepcopy(now)
    for group in (group for groups in start["groups"] for group in groups):
        for key in ["lr"] * ("initial_lr" in group) + ["momentum", "betas"] * ("base_momentum" in group):
            group.pop(key, None)
    for scheduler in start["schedulers"].values():
        del scheduler["class"]
    return start


def load_snapshot(training: TrainingState, snapshot: Snapshot) -> None:
    snapshot = copy.deepcopy(snapshot)
    for optimizer, saved in zip(training.optimizers, snapshot["groups"], strict=True):
        for own, other in _pairs(_groups(training, optimizer), saved):
            _update(optimizer.param_groups[own], saved[other], [key for key in saved[other] if key != _FIRST])
    for name, scheduler in _schedulers(training).items():
        if name in snapshot["schedulers"]:
            scheduler.load_state_dict(snapshot["schedulers"][name]["state"])


def find_edits(training: TrainingState, script: Snapshot, job: Snapshot) -> list[Edit]:
    """`training` has the job's present state."""
    edits = []
    for number, optimizer in enumerate(training.optimizers):
        found = [*_in_groups(number, script, job), *_in_schedulers(number, optimizer, training, script, job)]
        has_other_cause = any(edit.key == "initial_lr" or isinstance(edit.owner, str) for edit in found)
        edits += [edit._replace(text="") if edit.key == "lr" and has_other_cause else edit for edit in found]
    return edits


def apply_edits(training: TrainingState, script: Snapshot, job: Snapshot, edits: Sequence[Edit]) -> None:
    """Leaves the settings as the script would have them by now. What it has not changed stays the job's."""
    script = copy.deepcopy(script)
    for number, optimizer in enumerate(training.optimizers):
        own, wanted = [edit for edit in edits if edit.optimizer == number], script["groups"][number]
        groups = {place: optimizer.param_groups[live] for place, live in _pairs(wanted, _groups(training, optimizer))}
        for edit in own:
            if isinstance(edit.owner, int) and edit.owner in groups and edit.key != "lr":
                _update(groups[edit.owner], wanted[edit.owner], [edit.key])
        if not any(isinstance(edit.owner, str) or edit.key.endswith(("lr", "_momentum")) for edit in own):
            continue
        moved = _reset_schedulers(_schedulers(training, optimizer), script, own)
        if moved:
            _replay(optimizer, [(group, wanted[place]) for place, group in groups.items()], moved)
            continue
        for place, other in _pairs(wanted, began := job["groups"][number]):
            if place in groups:  # a loop or a plateau has lowered the rate by a factor, which stays
                now, start = float(groups[place]["lr"]), float(began[other].get("lr") or 0)
                _update(groups[place], {"lr": wanted[place]["lr"] * (now / start if start else 1)}, ["lr"])


def _reset_schedulers(schedulers: Mapping[str, Any], script: Snapshot, edits: Sequence[Edit]) -> list[tuple[Any, int]]:
    """Returns those that have to be stepped again, each with how far."""
    moved = []
    for name, scheduler in schedulers.items():
        now, start = scheduler.state_dict(), script["schedulers"][name]["state"]
        if not counts_steps(scheduler):
            keys = {edit.key for edit in edits if edit.owner == name}
            scheduler.load_state_dict(now | {key: start[key] for key in keys & start.keys()})
            continue
        if (steps := steps_taken(now)) > steps_taken(start):
            moved.append((scheduler, steps))
        scheduler.load_state_dict(start)
    return moved


def _replay(optimizer: Optimizer, groups: Sequence[tuple[Any, Any]], moved: Sequence[tuple[Any, int]]) -> None:
    if len(groups) < len(optimizer.param_groups):
        raise UsageError(
            "override_settings cannot work out the learning rate of a parameter group that was added inside the loop, "
            "under a scheduler: add it between two phases, or change the rates by hand at some step.index"
        )
    for group, start in groups:
        _update(group, start, ["lr"])
    for scheduler, steps in moved:
        try:
            fast_forward(scheduler, steps, alone=len(moved) == 1)
        except (TypeError, ValueError) as error:
            name = type(scheduler).__name__
            raise UsageError(f"override_settings cannot bring the {name} to its step {steps}: {error}") from error


def _update(group: dict[str, Any], values: Mapping[str, Any], keys: Sequence[str]) -> None:
    for key in keys:
        if isinstance(group.get(key), torch.Tensor):  # compiled code and CUDA graphs know it by its address
            group[key].copy_(values[key])
        else:
            group[key] = values[key]


def _schedulers(training: TrainingState, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Whatever in `state=` has an optimizer of the job's as its `optimizer`, and is not a part of another such."""
    owners = [optimizer] if optimizer else training.optimizers
    found = {
        id(each): (name, each)
        for name, each in training.holders.items()
        if any(getattr(each, "optimizer", None) is owner for owner in owners)
        and not isinstance(each, Optimizer | torch.nn.Module)
    }
    nested = {id(part) for _, each in found.values() for part in list(with_nested(each))[1:]}
    return dict(pair for identity, pair in found.items() if identity not in nested)


def _groups(training: TrainingState, optimizer: Optimizer) -> list[dict[str, Any]]:
    names = dict(zip(training.parameters, training.structure.names, strict=True))
    return [
        {key: value for key, value in group.items() if key not in NO_SETTING or key == "initial_lr"}
        | {_FIRST: names.get(next(iter(group["params"]), None))}  # type: ignore[arg-type]
        for group in optimizer.param_groups
    ]


def _pairs(ours: Sequence[Mapping[str, Any]], theirs: Sequence[Mapping[str, Any]]) -> list[tuple[int, int]]:
    """The places of the same groups. A loop may have added some."""
    if len(ours) == len(theirs):
        return [(place, place) for place in range(len(ours))]
    places = {group[_FIRST]: place for place, group in enumerate(theirs)}
    return [(place, places[group[_FIRST]]) for place, group in enumerate(ours) if group[_FIRST] in places]


def _in_groups(number: int, script: Snapshot, job: Snapshot) -> Iterator[Edit]:
    ours, theirs = script["groups"][number], job["groups"][number]
    owner = f"optimizer {number}" if len(script["groups"]) > 1 else "the optimizer"
    for own, other in _pairs(ours, theirs):
        for key, value in ours[own].items():
            if key != _FIRST and key in theirs[other] and not _are_close(value, theirs[other][key]):
                name = f"{owner}'s {'lr' if key == 'initial_lr' else key}" + f" in group {own}" * (len(ours) > 1)
                yield Edit(number, own, key, _say(name, value, theirs[other][key]))


def _in_schedulers(
    number: int, optimizer: Optimizer, training: TrainingState, script: Snapshot, job: Snapshot
) -> Iterator[Edit]:
    for name, scheduler in _schedulers(training, optimizer).items():
        if not ((ours := script["schedulers"].get(name)) and (theirs := job["schedulers"].get(name))):
            continue
        if theirs.get("class", ours["class"]) != ours["class"]:
            yield Edit(number, name, "class", _say(f"the class of state[{name!r}]", ours["class"], theirs["class"]))
        for path, own, other in _differences(ours["state"], theirs["state"]):
            yield Edit(number, name, path[0], _say(f"state[{name!r}].{'.'.join(map(str, path))}", own, other))
        for each in with_nested(scheduler):  # a function is in no state_dict, but its last result is
            if isinstance(each, LambdaLR) and each.last_epoch >= 0 and hasattr(each, "_last_lr"):
                rates = [base * f(each.last_epoch) for base, f in zip(each.base_lrs, each.lr_lambdas, strict=False)]
                if not _are_close(rates, saved := each.get_last_lr()[: len(rates)]):
                    what = f"the rate from state[{name!r}]'s lr_lambda, which no checkpoint can hold,"
                    yield Edit(number, name, "lr_lambdas", _say(what, rates, saved))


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
