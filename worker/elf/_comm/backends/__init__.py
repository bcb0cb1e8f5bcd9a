"""What differs between gloo and NCCL: building a process group, waiting for its work, and aborting it."""

import re
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch._C._distributed_c10d import Store

from elf._base.settings import Settings
from elf._comm.backends.gloo import Gloo
from elf._comm.backends.nccl import Nccl, load_kernels, make_room
from elf._comm.backends.nccl_env import adopt_connect_mode, offer_connect_mode
from elf_proto import elf_pb2 as pb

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


def library_versions(device: torch.device) -> list[pb.Trait]:
    """NCCL refuses a peer of any other version. Torch's may differ, though its kernels may then round otherwise."""
    traits = [pb.Trait(name="torch's version", value=torch.__version__, advisory=True)]
    if device.type == "cuda":
        traits.append(pb.Trait(name="NCCL's version", value=".".join(map(str, torch.cuda.nccl.version()))))
    return traits


def prepare_device(device: torch.device) -> bytes:
    """Before the members meet for a build. Returns this member's offer for `agree_on_build`."""
    if device.type != "cuda":
        return b""
    make_room(device)
    return offer_connect_mode()


def agree_on_build(device: torch.device, offers: Sequence[bytes], rank: int) -> None:
    if device.type == "cuda":
        adopt_connect_mode(offers, rank)


def load_backend(device: torch.device) -> None:
    """The part of a first build that needs no peer."""
    if device.type == "cuda":
        load_kernels(device)


def build_backend(store: Store, rank: int, size: int, host: str, settings: Settings) -> Backend:
    """Returns once every rank has called it. It cannot be interrupted."""
    if settings.device.type == "cuda":
        return Nccl(store, rank, size, settings.device)
    return Gloo(store, rank, size, host, settings.step_timeout)
