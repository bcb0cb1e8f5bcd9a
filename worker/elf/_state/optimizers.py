"""Loads an optimizer's state as its holder has it. Torch's own loading would cast it to the parameters' type."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only


def with_wrapped(owner: object) -> list[Optimizer]:
    """It, if it is an optimizer, and those that it keeps as attributes, as Lookahead and SAM do."""
    return [each for each in (owner, *getattr(owner, "__dict__", {}).values()) if isinstance(each, Optimizer)]


def regroup(optimizer: Optimizer, groups: Sequence[Sequence[torch.Tensor]]) -> None:
    """Gives it these groups of parameters. Their settings come with the state."""
    kept = 0
    for own, wanted in zip(optimizer.param_groups, groups, strict=False):
        if list(map(id, own["params"])) != list(map(id, wanted)):
            break
        kept += 1
    del optimizer.param_groups[kept:]
    named = any("param_names" in group for group in optimizer.param_groups)
    for parameters in groups[kept:]:
        optimizer.add_param_group({"params": [("", each) for each in parameters] if named else list(parameters)})


def load_optimizer(optimizer: Optimizer, saved: dict[str, Any], move_to: torch.device | None) -> None:
    """`move_to` is for a state that was saved on the CPU and goes on on a GPU."""
    with ExitStack() as hooks:
        for each in with_wrapped(optimizer):
            if hasattr(each, "_optimizer_load_state_dict_pre_hooks"):  # a wrapper may not have called Optimizer's init
                _load_as_saved(each, move_to, hooks)
        optimizer.load_state_dict(saved)


def _load_as_saved(optimizer: Optimizer, move_to: torch.device | None, hooks: ExitStack) -> None:
    """By hooks, so that a subclass's own loading, and the user's hooks, still run around this."""
    withheld: dict[str, Any] = {}

    def withhold(_: Optimizer, values: dict[str, Any]) -> dict[str, Any]:
        withheld.update(values)
        return values | {"state": {}}

    def put_back(_: Optimizer) -> None:
        states = dict(withheld["state"])
        for group, saved_group in zip(optimizer.param_groups, withheld["param_groups"], strict=True):
            for parameter, number in zip(group["params"], saved_group["params"], strict=True):
                if number in states:
                    state = states.pop(number)
                    optimizer.state[parameter] = _moved(state, group, move_to) if move_to else state
        optimizer.state.update(states)  # what belongs to no parameter

    hooks.enter_context(optimizer.register_load_state_dict_pre_hook(withhold))
    hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back, prepend=True))


def _moved(state: dict[str, Any], group: dict[str, Any], device: torch.device) -> dict[str, Any]:
    moved: dict[str, Any] = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), state)
    if "step" in state and not (group.get("fused") or group.get("capturable")):
        moved["step"] = state["step"]
    return moved
