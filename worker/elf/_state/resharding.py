"""Cuts a checkpoint for this process, however many wrote it. Only one tensor at a time is read into memory."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.fsdp import Sharding
from elf._base.shards import Layout, is_sharded, layout_of
from elf._state.sharded_files import StoredTensor
from elf._state.training_state import TrainingState


def whole(state: Encoded) -> Encoded:
    """For `codec.copy_into`, as the next one is."""
    return _cut(state, {}, None)


def for_this_process(state: Encoded, training: TrainingState) -> Encoded:
    """A tensor is cut like the script's own in its place, or like the parameter whose state it is, or as it was."""
    if training.sharding is None:
        return whole(state)
    own = training.encoded()
    own_paths, layouts = list(codec.by_path(own)), codec.layouts(state)
    by_path = dict.fromkeys(own_paths) | {own_paths[index]: layout for index, layout in codec.layouts(own).items()}
    by_identity = _of_optimizers(codec.decode(state), training)
    for index, (path, tensor) in enumerate(codec.by_path(state).items()):
        if layout := by_identity.get(id(tensor), by_path.get(path)):
            layouts[index] = layout._replace(shape=list(tensor.shape))
        elif path in by_path:
            layouts.pop(index, None)
    return _cut(state, layouts, training.sharding)


def _of_optimizers(values: Mapping[str, Any], training: TrainingState) -> dict[int, Layout]:
    saved, found = values["optimizer"], {}
    for number, optimizer in enumerate(saved if isinstance(saved, list) else [saved]):
        if extras := values.get("extras"):
            parameters = [training.parameters[index] for group in extras["groups"][number] for index in group]
        else:
            parameters = [each for group in training.optimizers[number].param_groups for each in group["params"]]
        keys = [key for group in optimizer["param_groups"] for key in group["params"]]
        for key, parameter in zip(keys, parameters, strict=False):
            for value in optimizer["state"].get(key, {}).values() if is_sharded(parameter) else ():
                if getattr(value, "shape", None) == parameter.shape:
                    found[id(value)] = layout_of(parameter, "a parameter")
    return found


def _cut(state: Encoded, layouts: Mapping[int, Layout], sharding: Sharding | None) -> Encoded:
    skeleton = json.loads(state.skeleton) | {"layouts": layouts}
    rank, size = (sharding.rank, sharding.size) if sharding else (0, 1)
    for index, layout in layouts.items() if sharding else ():
        shape = layout.local_shape(rank, size)
        on_gpu = sharding is not None and sharding.mesh.device_type == "cuda"
        skeleton["tensors"][index][2:] = shape, torch.empty(shape, device="meta").stride(), on_gpu

    def read() -> Iterator[torch.Tensor]:
        for index, tensor in enumerate(cast(list[Any], state.tensors)):
            dim = layouts[index].dim if index in layouts else None
            places = range(0) if dim is None else layouts[index].span(rank, size)
            if isinstance(tensor, StoredTensor):
                yield tensor.read(dim, places)
            else:
                yield tensor if dim is None else tensor.narrow(dim, places.start, len(places))

    return Encoded(json.dumps(skeleton).encode(), cast(list[torch.Tensor], read()))
