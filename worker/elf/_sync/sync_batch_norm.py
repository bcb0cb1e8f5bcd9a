"""Makes `nn.SyncBatchNorm` take its statistics over the whole batch. Torch's own needs a group that never changes.

The class's `forward` is replaced while a Trainer is open, and no module is touched: the model can still be copied,
pickled and compiled, and subclasses work. Outside a part it does what it always does.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules.batchnorm import _BatchNorm

Gather: TypeAlias = Callable[[torch.Tensor], torch.Tensor]

_TORCHS_FORWARD = nn.SyncBatchNorm.forward
_trainers: list[object] = []
_in_part: dict[int, Gather | None] = {}  # by thread. None if the part is all that the layer is to see


@contextmanager
def sync_batch_norm_replaced() -> Iterator[None]:
    _trainers.append(mark := object())
    nn.SyncBatchNorm.forward = _forward  # type: ignore[method-assign]
    try:
        yield
    finally:
        _trainers.remove(mark)
        if not _trainers:
            nn.SyncBatchNorm.forward = _TORCHS_FORWARD  # type: ignore[method-assign]


def enter_part(gather: Gather | None) -> None:
    _in_part[threading.get_ident()] = gather


def leave_part() -> None:
    _in_part.pop(threading.get_ident(), None)


def _forward(self: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    if self.training or self.running_mean is None:
        output: torch.Tensor = _with_batch_statistics(self, input)
        return output
    return _TORCHS_FORWARD(self, input)


@_disable_dynamo
def _with_batch_statistics(layer: nn.SyncBatchNorm, x: torch.Tensor) -> torch.Tensor:
    thread = threading.get_ident()
    if thread not in _in_part and len(_in_part) == 1 and torch._C._current_graph_task_id() != -1:
        (thread,) = _in_part  # activation checkpointing runs the layer again, on autograd's thread for a GPU
    if thread not in _in_part:
        return _TORCHS_FORWARD(layer, x)
    if (gather := _in_part[thread]) is None:
        return _BatchNorm.forward(layer, x)
    layer._check_input_dim(x)
    wide, shape = x.to(torch.promote_types(x.dtype, torch.float32)), (1, -1, *[1] * (x.dim() - 2))
    mean, variance, count = _statistics(wide, gather)
    if layer.training and layer.track_running_stats:
        _track(layer, mean.detach(), variance.detach() * count / (count - 1))
    scale = (variance + layer.eps).rsqrt()
    output = (wide - mean.view(shape)) * (scale if layer.weight is None else scale * layer.weight).view(shape)
    return (output if layer.bias is None else output + layer.bias.view(shape)).to(x.dtype)


def _statistics(x: torch.Tensor, gather: Gather) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From each part's mean and variance, since sums of squares would cancel."""
    others = [0, *range(2, x.dim())]
    variance, mean = torch.var_mean(x, others, correction=0) if x.numel() else (x.sum(others),) * 2
    own = torch.stack([mean, variance, torch.full_like(mean, x.numel() // x.shape[1])])
    means, variances, counts = gather(own[None]).unbind(1)
    count = (counts := counts.detach()).sum(0)
    mean = (means * counts).sum(0) / count
    return mean, ((variances + (means - mean).square()) * counts).sum(0) / count, count


def _track(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.num_batches_tracked += 1
    factor = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    for running, value in ((layer.running_mean, mean), (layer.running_var, variance)):
        running.lerp_(value.to(running.dtype), factor)
