"""What differs between gloo and NCCL: building a process group, waiting for its work, and aborting it."""

import re
from typing import TypeAlias

from torch._C._distributed_c10d import Store

from elf._base.settings import Settings
from elf._comm.backends.gloo import Gloo
from elf._comm.backends.nccl import Nccl

Backend: TypeAlias = Gloo | Nccl

# Torch raises the same types whoever is at fault, so only the words tell that a peer or the store was lost.
_SYMPTOMS = re.compile(
    r"ncclRemoteError|remote process exited|connection (closed|reset|refused|abort)|broken pipe|timed out|timeout"
    r"|key-value store",
    re.IGNORECASE,
)


class BuildError(Exception):
    """What a back end's build raised, on one line: NCCL gives the cause in its last, before any C++ stack."""

    def __init__(self, error: Exception) -> None:
        text = " ".join(str(error).partition("\nException raised from")[0].split())
        self.is_symptom = bool(_SYMPTOMS.search(text))
        super().__init__(text or type(error).__name__)


def build_backend(store: Store, rank: int, size: int, host: str, settings: Settings) -> Backend:
    """Returns once every rank has called it. It cannot be interrupted."""
    if settings.device.type == "cuda":
        return Nccl(store, rank, size, settings.device)
    return Gloo(store, rank, size, host, settings.step_timeout)
