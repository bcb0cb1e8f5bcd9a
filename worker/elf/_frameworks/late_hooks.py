"""Hooks that a worker runs late. The state that it has got has their effects already."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves


@contextmanager
def updates_undone(
    model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], *, to_tensors: bool
) -> Iterator[None]:
    """To what any checkpoint holds."""
    states = [{parameter: dict(values) for parameter, values in each.state.items()} for each in optimizers]
    held = (*model.parameters(), *model.buffers(), *filter(torch.is_tensor, tree_leaves(states)))
    copies = [(_local(each), _local(each).to("cpu", copy=True)) for each in held] if to_tensors else []
    layers = [(m, name, child) for m in model.modules() for name, child in m.named_children() if _has_tensors(child)]
    schedules = [copy.deepcopy(each.state_dict()) for each in schedulers]
    groups = [[(group, dict(group)) for group in each.param_groups] for each in optimizers]
    yield
    for tensor, saved in copies:
        tensor.copy_(saved)
    for parent, name, layer in layers:
        parent._modules[name] = layer
    for scheduler, schedule in zip(schedulers, schedules, strict=True):
        scheduler.load_state_dict(schedule)
    for optimizer, state, kept in zip(optimizers, states, groups, strict=True):
        optimizer.state.clear()
        optimizer.state.update(state)
        optimizer.param_groups[:] = [group for group, _ in kept]
        for group, settings in kept:
            group.update(settings)


@contextmanager
def settings_undone(model: nn.Module) -> Iterator[None]:
    """Those that elf's state has, and a framework's checkpoint lacks."""
    trained = [(each, each.requires_grad) for each in model.parameters()]
    numbers = [(m, {k: v for k, v in vars(m).items() if isinstance(v, int | float)}) for m in model.modules()]
    yield
    for parameter, flag in trained:
        parameter.requires_grad_(flag)
    for module, values in numbers:
        vars(module).update(values)


def _has_tensors(module: nn.Module) -> bool:
    return any(True for _ in module.parameters()) or any(True for _ in module.buffers())


def _local(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor.data.to_local() if hasattr(tensor, "to_local") else tensor.data
    return local
