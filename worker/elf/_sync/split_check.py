"""Layers and losses whose result depends on how a batch is divided among the members.

What is sure to give other weights than one process is an error. What may be meant, or harmless, gets a warning.
"""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from elf._base.warnings import Warnings
from elf._comm.group import Group
from elf_proto._errors import UsageError

_MEAN, _SUM = 1, 2  # torch's codes for a loss's reduction
_LOSSES_INSPECTED = 8
_BATCH_NORM = "BatchNorm sees only this member's part of the batch"


class SplitCheck:
    def __init__(self, model: nn.Module, warnings: Warnings, *, micro_batches: bool, deterministic: bool) -> None:
        self._warnings = warnings
        modules = list(model.named_modules())
        split_varies = [] if micro_batches else modules
        synced = {name for name, module in modules if isinstance(module, nn.SyncBatchNorm)}
        self._batch_norms = [(n, each) for n, each in split_varies if isinstance(each, _BatchNorm) and n not in synced]
        if synced and micro_batches:
            advice = "for statistics over the whole batch, leave micro_batch_size unset"
            warnings.once("SyncBatchNorm sees one micro-batch at a time, as in one process", advice, module=min(synced))
        self._by_frequency = [
            (name, module)
            for name, module in split_varies
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.scale_grad_by_freq
        ]
        self._spectral = {name for name, module in modules if _has_spectral_norm(module)}
        self._hooked = next((name for name, each in model.named_parameters() if each._backward_hooks), None)
        self._buffers_in_sequence = micro_batches and not deterministic
        self._losses_inspected = 0
        self.is_new = True

    def check(self, group: Group, changed_buffers: Sequence[str], *, shared: bool) -> None:
        """After an attempt's parts. It is `shared` if several members had some; all of them then raise alike."""
        self.is_new = False
        if obstacle := self._obstacle(changed_buffers):
            if shared:
                group.raise_together(UsageError(obstacle))
            self._warnings.once("this model cannot share a batch with another member", obstacle)
        if not shared:
            return
        if self._hooked:
            advice = "if it clips, or is otherwise not linear, do that to .grad after the inner loop"
            self._warnings.once("a parameter's hook sees only one part's gradient", advice, parameter=self._hooked)
        if others := [name for name in changed_buffers if name.rpartition(".")[0] not in self._spectral]:
            self._warnings.once(
                "a forward pass changes a buffer, and every member takes the first one's",
                "if it depends on the samples or counts passes, it is not one process's: sum with step.add, and "
                "update it from step.totals after the inner loop",
                buffer=others[0],
            )
        for name, layer in () if _BATCH_NORM in self._warnings else self._batch_norms:
            if layer.training or layer.running_mean is None:
                advice = "the weights depend on the number of workers: pass micro_batch_size, or use SyncBatchNorm"
                self._warnings.once(_BATCH_NORM, advice, module=name)

    def _obstacle(self, changed_buffers: Sequence[str]) -> str | None:
        for name, embedding in self._by_frequency:
            if embedding.weight.requires_grad:
                return (
                    f"the module {name} has scale_grad_by_freq=True, which would count indices in one member's part of "
                    "the batch: pass micro_batch_size, or leave that option off"
                )
        for name in changed_buffers if self._buffers_in_sequence else ():
            if (owner := name.rpartition(".")[0]) in self._spectral:
                return (
                    f"the module {owner} has a spectral norm, whose estimate moves on with each micro-batch that a "
                    "member runs: leave micro_batch_size unset, or pass deterministic=True, with which it moves once "
                    "a step"
                )
        return None

    def inspect_loss(self, loss: torch.Tensor) -> None:
        """For a loss of one part among several, given with no weight. Its graph says how torch reduced it."""
        if self._losses_inspected >= _LOSSES_INSPECTED:
            return
        self._losses_inspected += 1
        node = loss.grad_fn
        reduction = getattr(node, "_saved_reduction", None)
        if reduction == _SUM:
            advice = "the gradient depends on how the batch is divided: use reduction='mean'"
            self._warnings.once("step.backward was given a sum, and takes a mean", advice)
        with suppress(AttributeError):
            total, targets = (getattr(node, f"_saved_{name}") for name in ("total_weight", "target"))
            if reduction == _MEAN and total != total.new_tensor(targets.numel()):
                self._warnings.once(
                    "step.backward was given a loss with class weights or ignored targets, and no weight",
                    "pass weight=, the count of targets that are not ignored, or the sum of their class weights",
                )


def _has_spectral_norm(module: nn.Module) -> bool:
    """By name, since torch keeps the class private."""
    return any("SpectralNorm" in type(each).__name__ for each in (module, *module._forward_pre_hooks.values()))
