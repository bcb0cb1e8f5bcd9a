"""The Trainer's `Accelerator`, without its DDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import accelerate
import torch
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

import elf


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Its process group is this worker alone, or the replica that shards the model."""

    _is_in_part = False
    _backward: Callable[[torch.Tensor], None] | None = None

    @contextmanager
    def in_part(self, backward: Callable[[torch.Tensor], None] | None = None) -> Iterator[None]:
        """A part is computed as one process would compute it. elf sums the results."""
        self._is_in_part, self._backward = True, backward
        try:
            yield
        finally:
            self._is_in_part, self._backward = False, None

    @property
    def num_processes(self) -> int:
        return 1 if self._is_in_part else int(super().num_processes)

    def gather(self, tensor: Any) -> Any:
        return tensor if self._is_in_part else super().gather(tensor)

    def reduce(self, tensor: Any, *arguments: Any, **options: Any) -> Any:
        return tensor if self._is_in_part else super().reduce(tensor, *arguments, **options)

    def pad_across_processes(self, tensor: Any, *arguments: Any, **options: Any) -> Any:
        return tensor if self._is_in_part else super().pad_across_processes(tensor, *arguments, **options)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        if self._backward is None:
            super().backward(loss, **options)
        else:
            self._backward(loss, **options)

    def prepare_model(self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False) -> Any:
        is_whole = self.distributed_type != DistributedType.FSDP
        return super().prepare_model(model, device_placement, evaluation_mode=evaluation_mode or is_whole)

    def prepare_data_loader(self, data_loader: Any, *arguments: Any, **options: Any) -> Any:
        prepared = super().prepare_data_loader(data_loader, *arguments, **options)
        prepared.unprepared = unprepared(data_loader)
        return prepared


def unprepared(loader: Any) -> Any:
    return getattr(loader, "unprepared", loader)


def use_one_device(args: Any) -> None:
    """With no process group, Transformers would take the host's first GPU, and copy the model to all others."""
    if args.device.type == "cuda" and args.distributed_state.distributed_type == DistributedType.NO:
        torch.cuda.set_device(device := elf.device())
        args.distributed_state.device = device
        vars(args).update(_setup_devices=device, _n_gpu=1)
    elif args.device.type == "cuda":  # Accelerate's barrier takes this for the GPU's index, even if workers share one
        args.distributed_state.local_process_index %= torch.cuda.device_count()


def shard_on_the_cpu_too(accelerator: Accelerator, args: Any) -> None:
    """Accelerate would pass over `fsdp` there, and use DDP."""
    if args.fsdp and accelerator.distributed_type == DistributedType.MULTI_CPU:
        state = accelerator.state
        state.distributed_type = args.distributed_state.distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
        if accelerator.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(accelerator.mixed_precision)
