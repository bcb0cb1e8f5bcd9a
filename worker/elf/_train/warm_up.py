"""A trial pass before a worker joins, so that nobody waits while it compiles or chooses kernels.

It runs on the script's own weights, which the job's may then replace. So even a cache that it fills is emptied again.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from elf._base.checksums import digest
from elf._base.shards import local
from elf._base.tensors import is_plain
from elf._data.generators import generators_kept
from elf._state.training_state import TrainingState
from elf_proto._errors import UsageError


def run_warm_up(fn: Callable[[Any], object], load: Callable[[], Any], training: TrainingState) -> None:
    held = {f"state[{name!r}]": each for name, each in training.holders.items() if isinstance(each, nn.Module)}
    parameters = dict(zip(training.structure.names, training.parameters, strict=True))
    parameters |= {name: each for prefix, module in held.items() for name, each in module.named_parameters(prefix)}
    digests = _digests(parameters)
    with ExitStack() as undo:
        undo.enter_context(_global_generators_kept(training.device))
        for optimizer in training.optimizers:
            undo.enter_context(optimizer.register_step_pre_hook(_refuse_update))
        for parameter in set(parameters.values()):
            _keep_gradient_and_hooks(parameter, undo)
        seen: set[int] = set()
        for unit in training.sharding.units if training.sharding else ():  # FSDP adds these in its first pass only
            seen |= {id(vars(unit)[hooks]) for hooks in ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks")}
        for layer in {layer for module in (training.model, *held.values()) for layer in module.modules()}:
            undo.enter_context(generators_kept(layer, lambda _: None))
            _keep(vars(layer), undo, seen)
        fn(load())
        if training.sharding:
            training.sharding.reshard()
    for name, value in _digests(parameters).items():
        if value != digests[name]:
            raise UsageError(
                f"warm_up has changed the parameter {name}, which cannot be undone: "
                "keep that write out of the forward pass, or leave warm_up out"
            )


def _digests(parameters: Mapping[str, torch.Tensor]) -> dict[str, int]:
    return {name: digest([each]) for name, each in parameters.items() if is_plain(local(each))}


def _refuse_update(*_: Any) -> NoReturn:
    raise UsageError("warm_up runs a forward and a backward pass only: take optimizer.step() out of it")


@contextmanager
def _global_generators_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _keep_gradient_and_hooks(parameter: torch.Tensor, undo: ExitStack) -> None:
    """A forward pass that adds a hook does so again, once its flag has been put back."""

    def remove_hooks(kind: str, earlier: set[int]) -> None:
        hooks = getattr(parameter, kind) or {}
        for key in hooks.keys() - earlier:
            del hooks[key]

    for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        undo.callback(remove_hooks, kind, set(getattr(parameter, kind) or ()))
    undo.callback(setattr, parameter, "grad", parameter.grad)
    parameter.grad = None


def _keep(value: Any, undo: ExitStack, seen: set[int]) -> None:
    """Has `undo` put back what a tensor or a container holds now. In place, since compiled code may know it."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        if is_plain(value) and not value.requires_grad and not isinstance(value, nn.Parameter):
            undo.callback(_restore_tensor, value, value.clone())
    elif isinstance(value, dict | list | set | deque | tuple):
        undo.callback(_restore_items, value, items := _items(value))
        for item in items:
            _keep(item, undo, seen)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore_items(container: Any, items: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, items)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(items, items[len(items) // 2 :], strict=False)))
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _restore_tensor(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (value.shape, value.dtype, value.device):
        tensor.data = value
    elif digest([tensor]) != digest([value]):
        tensor.copy_(value)
