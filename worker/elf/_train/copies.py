"""Finds copies of the trained weights that the job's state does not have, such as a teacher made between two phases.

A worker that passes over the first phase runs that same line on untrained weights.
"""

import gc
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import nn

from elf._base import codec
from elf._base.checksums import digest
from elf._base.tensors import is_plain
from elf._state.training_state import TrainingState


def copied_parameter(training: TrainingState, trained: Collection[torch.Tensor]) -> str | None:
    """The name of one that has such a copy. This searches the heap, which takes some milliseconds."""
    gc.collect()
    kept = codec.encode(training.state_dict()).tensors + [p.grad for p in training.parameters if p.grad is not None]
    known = set(map(_memory, [*kept, *training.parameters])) | {0}
    others = defaultdict(list)
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, nn.Parameter) and _memory(each) not in known:
            others[each.shape, each.dtype].append(each)
    digests: dict[tuple[torch.Size, torch.dtype], set[int]] = {}
    for name, parameter in zip(training.structure.names, training.parameters, strict=True):
        if parameter in trained and (kind := (parameter.shape, parameter.dtype)) in others:
            if kind not in digests:
                digests[kind] = {digest([each]) for each in others[kind]}
            if digest([parameter]) in digests[kind] and parameter.ne(parameter.reshape(-1)[0]).any():
                return name
    return None


def _memory(tensor: torch.Tensor) -> int:
    """Its storage's address, or 0 if it has no elements there."""
    has_memory = is_plain(tensor) and torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes()
    return tensor.untyped_storage().data_ptr() if has_memory and tensor.numel() else 0
