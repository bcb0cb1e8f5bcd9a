"""What a `Trainer` cannot train. Each error names the alternative."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from elf._base.fsdp import Sharding, sharding_of
from elf_proto._errors import UsageError

_WRAPPERS = {"DistributedDataParallel", "DataParallel"}


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be an nn.Module, not a {type(model).__name__}; put several in an nn.ModuleDict")
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}  # by name, since importing FSDP is slow
        if wrapper := kinds & _WRAPPERS:
            raise UsageError(
                f"the model is wrapped in {min(wrapper)}: pass the plain model, since elf does that work. "
                "If Accelerate's prepare has wrapped it, call prepare_model(model, evaluation_mode=True) in its place"
            )
        if "FullyShardedDataParallel" in kinds:
            raise UsageError(
                "the model is wrapped in FullyShardedDataParallel, which is FSDP1: use FSDP2's fully_shard"
            )
        if isinstance(module, nn.SyncBatchNorm) and module.process_group is not None:
            raise UsageError("a SyncBatchNorm spans all members, whoever they are: leave its process_group out")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise UsageError("the model has lazy parameters: run one forward pass before making the Trainer")


def check_sharded(model: nn.Module, sharding: Sharding | None) -> None:
    """At each phase. `sharding` is as the Trainer has found it."""
    now = sharding_of(model)
    if (now and now.units) != (sharding and sharding.units):
        raise UsageError("fully_shard was called after the Trainer was made: shard the whole model before that")
    for name, module in model.named_modules() if sharding else ():
        if isinstance(module, nn.SyncBatchNorm) and sharding and sharding.size > 1:
            raise UsageError(f"{name} is a SyncBatchNorm, which cannot be sharded: use BatchNorm and micro_batch_size")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UsageError(f"{name} has max_norm, but FSDP discards what a forward pass writes: leave that out")


def check_options(optimizers: Sequence[object], state: object, scaler: object) -> None:
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise UsageError("optimizer must be a torch.optim.Optimizer, or a list of them")
    if any(type(each).__name__ == "AcceleratedOptimizer" for each in optimizers):
        raise UsageError(
            "Accelerate's prepare has wrapped the optimizer: pass the plain one, with scaler=accelerator.scaler"
        )
    if not (scaler is None or isinstance(scaler, torch.amp.GradScaler)):
        raise UsageError(f"scaler must be a torch.amp.GradScaler, not a {type(scaler).__name__}")
    if not isinstance(state, Mapping):
        raise UsageError('state must be a dict of names and objects, such as {"scheduler": scheduler}')
    for name, holder in state.items():
        if not (hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")):
            raise UsageError(f"state[{name!r}] has no state_dict and load_state_dict: put plain values in elf.State")


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        names = ", ".join(sorted(map(str, devices)))
        raise UsageError(f"the model is on several devices ({names}): use model.to(elf.device()), one worker a GPU")
    return devices.pop()
