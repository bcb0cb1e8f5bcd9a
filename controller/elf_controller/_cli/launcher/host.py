"""How a launcher's workers fit on its host: GPUs, cores and address."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import pynvml

from elf_controller._cli.launcher.seats import Seats
from elf_proto import elf_pb2 as pb
from elf_proto._address import Address
from elf_proto._errors import UsageError


class Placement:
    """Fits `count` workers, or one a GPU, beside those that are on this host. `others` are the job's workers."""

    def __init__(
        self, count: int | None, controller: Address, job: str, others: Sequence[pb.WorkerInfo], replica_size: int = 1
    ) -> None:
        gpus = visible_gpus()
        count = count or max(len(gpus) // replica_size, 1) * replica_size
        others = [worker for worker in others if worker.state in ("joining", "training")]
        # By the port alone, since launchers may spell the controller's host differently.
        self.seats = Seats(gpus, f"{controller.port} {job}", {worker.telemetry.gpu.uuid for worker in others})
        self.ranks = [self.seats.take() for _ in range(count)]  # each worker's LOCAL_RANK
        neighbours = sum(worker.host == socket.gethostname() for worker in others)
        self.threads = max(_cores() // (count + neighbours), 1)  # for each


def nccl_network(controller: Address) -> dict[str, str]:
    """Defaults that keep NCCL on loopback, where all the members that a job can have are on one GPU.

    Members that differ in their transport hang. So this does not depend on who shares a GPU, which a later launcher
    may change.
    """
    own = os.environ.get("ELF_HOST", "").strip()
    local = controller.is_loopback and (not own or controller._replace(host=own).is_loopback)
    if local and len(_installed_gpus()) == 1 and not os.environ.get("NCCL_NET"):
        return {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return {}


def visible_gpus() -> list[str]:
    """Their UUIDs. As in CUDA, the first entry of CUDA_VISIBLE_DEVICES that names no GPU ends the list."""
    installed = _installed_gpus()
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return installed
    visible = []
    for entry in map(str.strip, setting.split(",")):
        matches = [
            uuid
            for index, uuid in enumerate(installed)
            if entry == str(index) or (entry.startswith("GPU-") and uuid.startswith(entry))
        ]
        if entry.startswith("MIG-"):
            return [entry]  # a process can use one instance only
        if len(matches) != 1:
            break
        visible += matches
    return visible


def _installed_gpus() -> list[str]:
    uuids = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # one that this process may not use
                uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
        pynvml.nvmlShutdown()
    return uuids


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def advertised_address(listening: Address) -> Address:
    """The address to give to workers. Each tells its peers the address from which it reached the controller."""
    if not listening.is_wildcard:
        return _resolved(listening)
    if host := os.environ.get("ELF_HOST", "").strip():
        return _resolved(listening._replace(host=host))
    address = _resolved(listening._replace(host=socket.gethostname()))
    if address.is_loopback:
        raise UsageError(
            f"this host's name resolves to {address.host}, which other hosts cannot reach: "
            f"give --listen the host's address in place of {listening.host}, or set ELF_HOST"
        )
    return address


def _resolved(address: Address) -> Address:
    """A host's own name often stands for loopback there, and for something else elsewhere."""
    try:
        return address if ":" in address.host else address._replace(host=socket.gethostbyname(address.host))
    except OSError as error:
        raise UsageError(f"cannot resolve {address.host} ({error}): give --listen this host's address") from None
