"""What a `Trainer` cannot train. Each error names the alternative."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from elf_proto._errors import UsageError

# By name, since importing FSDP is slow.
_WRAPPERS = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be an nn.Module, not a {type(model).__name__}; put several in an nn.ModuleDict")
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if wrapper := kinds & _WRAPPERS:
            raise UsageError(
                f"the model is wrapped in {min(wrapper)}: pass the plain model, since elf does the work of DDP itself "
                "and does not shard as FSDP does"
            )
        if isinstance(module, nn.SyncBatchNorm) and module.process_group is not None:
            raise UsageError("a SyncBatchNorm spans all members, whoever they are: leave its process_group out")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise UsageError("the model has lazy parameters: run one forward pass before making the Trainer")


def check_options(optimizers: Sequence[object], state: object, scaler: object) -> None:
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise UsageError("optimizer must be a torch.optim.Optimizer, or a list of them")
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
