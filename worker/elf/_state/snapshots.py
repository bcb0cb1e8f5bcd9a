"""A copy of the optimizers' and schedulers' settings, as the job's history keeps one from each end of a phase."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.optim import Optimizer

from elf._state.schedulers import with_nested
from elf._state.training_state import TrainingState
from elf._state.traits import NO_SETTING

# {"groups": {optimizer: a list of its groups' settings}, "schedulers": {name: state}, "classes": {name: text}}
Snapshot: TypeAlias = dict[str, Any]

FIRST = "first parameter"  # tells a group from the others


def take_snapshot(training: TrainingState) -> Snapshot:
    schedulers = schedulers_in(training)
    snapshot = {
        "groups": {name: settings_of_groups(training, each) for name, each in optimizers_in(training).items()},
        "schedulers": {name: each.state_dict() for name, each in schedulers.items()},
        "classes": {name: _classes(each) for name, each in schedulers.items()},
    }
    return copy.deepcopy(snapshot)


def guess_start(now: Snapshot) -> Snapshot:
    """For a checkpoint of format 1, which does not say how its job began: without what a scheduler moves."""
    start = copy.deepcopy(now)
    for group in (group for groups in start["groups"].values() for group in groups):
        for key in ["lr"] * ("initial_lr" in group) + ["momentum", "betas"] * ("base_momentum" in group):
            group.pop(key, None)
    return start | {"classes": {}}


def load_snapshot(training: TrainingState, snapshot: Snapshot) -> None:
    snapshot = copy.deepcopy(snapshot)
    for name, optimizer in optimizers_in(training).items():
        for group, saved in with_settings(training, optimizer, snapshot["groups"].get(name, [])):
            update_group(group, saved, saved.keys() - {FIRST})
    for name, scheduler in schedulers_in(training).items():
        if name in snapshot["schedulers"]:
            scheduler.load_state_dict(snapshot["schedulers"][name])


def optimizers_in(training: TrainingState) -> dict[str, Optimizer]:
    """The Trainer's and those in `state=`, by what a message calls them."""
    own = training.optimizers
    found = {f"optimizer {number}" if number else "the optimizer": each for number, each in enumerate(own)}
    held = {f"state[{name!r}]": each for name, each in training.holders.items() if isinstance(each, Optimizer)}
    return found | {name: each for name, each in held.items() if each not in own}


def schedulers_in(training: TrainingState, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Whatever in `state=` has an optimizer of the job's as its `optimizer`, and is not a part of another such."""
    owners = [optimizer] if optimizer else optimizers_in(training).values()
    found = {
        id(each): (name, each)
        for name, each in training.holders.items()
        if any(getattr(each, "optimizer", None) is owner for owner in owners)
        and not isinstance(each, Optimizer | torch.nn.Module)
    }
    nested = {id(part) for _, each in found.values() for part in list(with_nested(each))[1:]}
    return dict(pair for identity, pair in found.items() if identity not in nested)


def settings_of_groups(training: TrainingState, optimizer: Optimizer) -> list[dict[str, Any]]:
    names = dict(zip(training.parameters, training.structure.names, strict=True))
    return [
        {key: value for key, value in group.items() if key not in NO_SETTING or key == "initial_lr"}
        | {FIRST: names.get(next(iter(group["params"]), None))}  # type: ignore[arg-type]
        for group in optimizer.param_groups
    ]


def with_settings(
    training: TrainingState, optimizer: Optimizer, saved: Sequence[Mapping[str, Any]]
) -> list[tuple[dict[str, Any], Mapping[str, Any]]]:
    """Each of the optimizer's groups that a snapshot has, with its settings there."""
    pairs = same_groups(settings_of_groups(training, optimizer), saved)
    return [(optimizer.param_groups[own], saved[other]) for own, other in pairs]


def same_groups(ours: Sequence[Mapping[str, Any]], theirs: Sequence[Mapping[str, Any]]) -> list[tuple[int, int]]:
    """Their places in both. A loop may have added some."""
    if len(ours) == len(theirs):
        return [(place, place) for place in range(len(ours))]
    places = {group[FIRST]: place for place, group in enumerate(theirs)}
    return [(place, places[group[FIRST]]) for place, group in enumerate(ours) if group[FIRST] in places]


def update_group(group: dict[str, Any], values: Mapping[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        if isinstance(group.get(key), torch.Tensor):  # compiled code and CUDA graphs know it by its address
            group[key].copy_(values[key])
        else:
            group[key] = copy.deepcopy(values[key])


def _classes(scheduler: Any) -> str:
    outer, *parts = (type(each).__name__ for each in with_nested(scheduler))
    return f"{outer} of {', '.join(parts)}" if parts else outer
