"""A trial pass before a worker joins, so that nobody waits while it compiles or chooses kernels."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from elf._state.training_state import TrainingState


def run_warm_up(fn: Callable[[Any], object], load: Callable[[], Any], training: TrainingState) -> None:
    modules = [training.model, *(each for each in training.holders.values() if isinstance(each, nn.Module))]
    parameters = [*training.parameters, *(each for module in modules[1:] for each in module.parameters())]
    with _generators_kept(training.device), _buffers_kept(modules), _gradients_kept(parameters):
        fn(load())


@contextmanager
def _generators_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextmanager
def _buffers_kept(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Non-persistent ones are caches, which are meant to be filled."""
    saved = [
        (layer, name, buffer, None if buffer is None else buffer.detach().clone())
        for module in modules
        for layer in module.modules()
        for name, buffer in layer._buffers.items()
        if name not in layer._non_persistent_buffers_set
    ]
    try:
        yield
    finally:
        for layer, name, buffer, value in saved:
            layer._buffers[name] = buffer
            if buffer is not None and value is not None:
                buffer.detach().copy_(value)  # compiled code may know its address


@contextmanager
def _gradients_kept(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    saved = {parameter: parameter.grad for parameter in parameters}
    for parameter in saved:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in saved.items():
            parameter.grad = gradient
