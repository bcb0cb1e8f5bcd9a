"""Whether the weights in a checkpoint are finite."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any

import torch

from elf._base import codec
from elf._base.codec import Encoded

_CHUNK = 1 << 22


class Health(IntEnum):
    """Higher is better. Infinities rank above NaN, since a parameter may hold them on purpose."""

    DAMAGED = 0
    NAN = 1
    INFINITE = 2
    FINITE = 3


def health_of(state: Encoded) -> Health:
    """It reads every weight, so it is not for the training thread while steps go on."""
    if (stored := json.loads(state.skeleton).get("health")) is not None:  # by those who wrote its shards
        return Health(stored)
    return min(map(_health_of_tensor, _weights(codec.decode(state))), default=Health.FINITE)


def _weights(values: Mapping[str, Any]) -> Iterator[torch.Tensor]:
    """Buffers and `state=` are left out: a mask or a best loss is often infinite."""
    model, described = values.get("model", {}), values.get("description", {})
    # By identity, since a buffer that layers share is described under one of its names.
    added = set(values.get("extras", {}).get("model", {}).get("buffers", ()))
    buffers = {id(value) for name, value in model.items() if f"the buffer {name}" in described or name in added}
    for value in [*model.values(), *values.get("other_parameters", ())]:
        if isinstance(value, torch.Tensor) and id(value) not in buffers:
            yield value.values() if value.is_sparse else value


def _health_of_tensor(tensor: torch.Tensor) -> Health:
    health = Health.FINITE
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor.is_floating_point() and tensor.numel():
        with suppress(NotImplementedError):  # a packed type, which has no arithmetic
            for chunk in tensor.reshape(-1).split(_CHUNK):
                low, high = map(float, torch.aminmax(chunk.float() if chunk.element_size() == 1 else chunk))
                if math.isnan(high):
                    return Health.NAN
                if math.isinf(low) or math.isinf(high):
                    health = Health.INFINITE
    return health
