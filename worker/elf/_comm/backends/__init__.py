"""What differs between gloo and NCCL: building a process group, waiting for its work, and aborting it."""

from typing import TypeAlias

from torch._C._distributed_c10d import Store

from elf._base.settings import Settings
from elf._comm.backends.gloo import Gloo
from elf._comm.backends.nccl import Nccl

Backend: TypeAlias = Gloo | Nccl


def build_backend(store: Store, rank: int, size: int, host: str, settings: Settings) -> Backend:
    """Returns once every rank has called it. It cannot be interrupted."""
    if settings.device.type == "cuda":
        return Nccl(store, rank, size, settings.device)
    return Gloo(store, rank, size, host, settings.step_timeout)
