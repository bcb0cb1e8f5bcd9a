"""NCCL, for workers on a GPU."""

import ctypes
import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from elf._base.threads import call_on_pooled_thread
from elf._comm.control_channel import POLL_SECONDS


class Nccl:
    """Built in blocking mode. If a peer dies meanwhile the build may never return, and its thread is abandoned."""

    # Deadlines are elf's to keep. NCCL's own would end the process, or fail a step that is only slow.
    timeout = timedelta(days=20)
    abort_spoils_data = True

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        # Torch's watchdog would end the process on a failure, and torchrun switches that on.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        # After an error that watchdog would sleep for a minute, and the group's destructor waits for it.
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
        os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
        os.environ["TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"] = "0"
        # Connect now, in the background, and not in the first step.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        self._store, self._device = store, device  # torch holds only the C++ half of the store
        # A build takes 37 MiB from its thread's malloc arena, which keeps them. One thread uses the same ones again.
        self.process_group = call_on_pooled_thread(lambda: self._connect(rank, size))

    def _connect(self, rank: int, size: int) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout, options.config.blocking = self.timeout, 1
        torch.cuda.set_device(self._device)
        process_group = nccl(self._store, rank, size, options)
        process_group.eager_connect_single_device(self._device)
        return process_group

    def poll(self, work: Any) -> bool:
        """Waits a little for a collective, and says whether it is done."""
        # Work is joined to the training stream only once it has ended, so a frozen peer cannot block that stream.
        until = time.monotonic() + POLL_SECONDS / 10
        while not work.is_completed():
            if time.monotonic() > until:
                return False
            time.sleep(1e-5)
        work.wait()
        if error := self.process_group.get_error().value:
            raise RuntimeError(f"NCCL reported an error ({error})")
        return True

    poll_transfer = poll

    def abort(self) -> None:
        torch.cuda.set_device(self._device)
        self.process_group.abort()

    def close(self) -> None:
        del self.process_group
        ctypes.CDLL(None).malloc_trim(0)  # hands the pages that it has freed back to the kernel
