"""Finds copies of the trained weights that the job's state does not have, such as a teacher made between two phases.

A worker that passes over the first phase runs that same line on untrained weights.
"""

import gc
from collections import defaultdict
from typing import TypeAlias

import torch
from torch import nn

from elf._base.checksums import digest
from elf._base.shards import local
from elf._base.tensors import is_plain
from elf._state.training_state import TrainingState

_Kind: TypeAlias = tuple[torch.Size, torch.dtype]


class CopyFinder:
    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self._trained: set[torch.Tensor] = set()  # in some phase so far
        self._digests: dict[torch.Tensor, int] = {}  # of the weights in `state=`, such as an average, when first seen

    def note_phase(self) -> None:
        """At the start of one that another follows."""
        self._trained.update(each for each in self._training.parameters if each.requires_grad)
        self._digests |= {each: digest([each]) for each in self._held().values() if each not in self._digests}

    def copied_parameter(self) -> str | None:
        """The name of one that has such a copy. This searches the heap, which takes some milliseconds."""
        training, others = self._training, self._tensors_elsewhere()
        named = zip(training.structure.names, training.parameters, strict=True)
        changed = {name: each for name, each in named if each in self._trained}
        changed |= {
            name: p for name, p in self._held().items() if p in self._digests and self._digests[p] != digest([p])
        }
        digests: dict[_Kind, set[int]] = {}
        for name, parameter in zip(changed, map(local, changed.values()), strict=True):
            if (kind := (parameter.shape, parameter.dtype)) in others:
                if kind not in digests:
                    digests[kind] = {digest([each]) for each in others[kind]}
                if digest([parameter]) in digests[kind] and parameter.ne(parameter.reshape(-1)[0]).any():
                    return name
        return None

    def _held(self) -> dict[str, torch.Tensor]:
        modules = {name: each for name, each in self._training.holders.items() if isinstance(each, nn.Module)}
        named = ((f"state[{name!r}].{key}", p) for name, each in modules.items() for key, p in each.named_parameters())
        return {name: parameter for name, parameter in named if is_plain(local(parameter))}

    def _tensors_elsewhere(self) -> dict[_Kind, list[torch.Tensor]]:
        gc.collect()
        training, others = self._training, defaultdict(list)
        gradients = [each.grad for each in training.parameters if each.grad is not None]
        known = {0, *map(_memory, map(local, [*training.encoded().tensors, *gradients, *training.parameters]))}
        for each in gc.get_objects():
            if type(each) in (torch.Tensor, nn.Parameter) and _memory(each) not in known:
                others[each.shape, each.dtype].append(each)
        return others


def _memory(tensor: torch.Tensor) -> int:
    """Its storage's address, or 0 if it has no elements there."""
    has_memory = is_plain(tensor) and torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes()
    return tensor.untyped_storage().data_ptr() if has_memory and tensor.numel() else 0
