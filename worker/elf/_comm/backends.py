"""What differs between gloo and NCCL: building a group, waiting for its work, and aborting it."""

import ctypes
import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elf._client.stream import KeyStore
from elf._comm.control_channel import POLL_SECONDS

# Deadlines are elf's to keep. The back ends' own would end the process, or fail a step that is only slow.
_FOREVER = timedelta(days=20)
_CONNECT = timedelta(seconds=30)
_POLL = timedelta(seconds=POLL_SECONDS)
_UNUSED_TAG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Gloo:
    def __init__(self, store: KeyStore, rank: int, size: int, host: str, step_timeout: float) -> None:
        # Now and then gloo loses a send whose connection closes under it, and only its timeout frees that group.
        self.timeout = timedelta(seconds=min(2 * step_timeout, _FOREVER.total_seconds()))
        # Gradients are freed as they reach their buckets. Giving those pages back in every step would cost 10%.
        _fix_heap_limit(32 << 20)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host)], _CONNECT
        self.group = gloo(store, rank, size, options)
        self._store = store  # torch holds only the C++ half of it

    def poll(self, work: Any) -> bool:
        """Waits a little for a collective, and says whether it is done."""
        try:
            work.wait(_POLL)
        except RuntimeError:
            if not work.is_completed():
                return False
            work.wait()
        return True

    def poll_transfer(self, work: Any) -> bool:
        # Gloo can neither poll a send or a receive, nor time one out without closing the connection.
        work.wait(self.timeout)
        return True

    def abort(self) -> None:
        # Gloo's own abort does nothing. A receive that times out closes all connections, which fails all work.
        for peer in range(self.group.size()):
            if peer != self.group.rank():
                with suppress(RuntimeError):
                    self.group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Nccl:
    """Built in blocking mode. If a peer dies meanwhile the build may never return, and its thread is abandoned."""

    timeout = _FOREVER

    def __init__(self, store: KeyStore, rank: int, size: int, device: torch.device) -> None:
        # Torch's watchdog would end the process on a failure, and torchrun switches that on.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
        os.environ["TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"] = "0"
        # Connect now, in the background, and not in the first step.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        # Each group has blocks of about 30 MiB, which on the heap leave holes that grow with every rebuild.
        _fix_heap_limit(16 << 20)
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout, options.config.blocking = self.timeout, 1
        torch.cuda.set_device(device)
        self.group = nccl(store, rank, size, options)
        self._store, self._device = store, device
        self.group.eager_connect_single_device(device)

    def poll(self, work: Any) -> bool:
        # Work is joined to the training stream only once it has ended, so a frozen peer cannot block that stream.
        until = time.monotonic() + POLL_SECONDS / 10
        while not work.is_completed():
            if time.monotonic() > until:
                return False
            time.sleep(1e-5)
        work.wait()
        if error := self.group.get_error().value:
            raise RuntimeError(f"NCCL reported an error ({error})")
        return True

    poll_transfer = poll

    def abort(self) -> None:
        torch.cuda.set_device(self._device)
        self.group.abort()
        ctypes.CDLL(None).malloc_trim(0)  # or glibc keeps what each group's threads have freed


def _fix_heap_limit(size: int) -> None:
    """Blocks under `size` come from the heap and stay there when freed. Left to itself, glibc moves that limit."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, size)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * size)
