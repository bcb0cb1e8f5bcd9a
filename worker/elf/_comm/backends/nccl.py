"""NCCL, for workers on a GPU."""

import ctypes
import functools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

from elf._base.threads import call_on_pooled_thread
from elf._comm.backends.nccl_env import set_variables
from elf._comm.control_channel import POLL_SECONDS

BUILD_SECONDS = 120.0  # for a whole group, of which NCCL's part is the slowest

_ROOM_BYTES = 2 << 30
_CALL_SECONDS = 1.0


def make_room(device: torch.device) -> None:
    """A communicator needs memory outside torch's allocator, whose cache fills the GPU in a well-tuned job."""
    if torch.cuda.mem_get_info(device)[0] < _ROOM_BYTES:
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()


@functools.cache
def load_kernels(device: torch.device) -> None:
    """That takes up most of a process's first build, and each peer would have to abandon its own if this one died."""
    torch.cuda.set_device(device)
    alone = Nccl(HashStore(), 0, 1, device)
    alone.process_group.shutdown()
    alone.close()


class Nccl:
    """Built in blocking mode. If a peer dies meanwhile the build may never return, and its thread is abandoned."""

    # Deadlines are elf's to keep. NCCL's own would end the process, or fail a step that is only slow.
    timeout = timedelta(days=20)
    runs_in_order = True  # on one stream, and an error is the whole communicator's
    abort_spoils_data = True
    abort_seconds = 60.0  # after which its kernels are taken to be stuck on the GPU

    def __init__(self, store: Store, rank: int, size: int, device: torch.device) -> None:
        set_variables()
        self._in_call, self._aborting = threading.Lock(), False
        self._store, self._device = store, device  # torch holds only the C++ half of the store
        # A build takes 37 MiB from its thread's malloc arena, which keeps them. One thread uses the same ones again.
        self.process_group = call_on_pooled_thread(lambda: self._connect(rank, size), BUILD_SECONDS)

    def _connect(self, rank: int, size: int) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout, options.config.blocking = self.timeout, 1
        torch.cuda.set_device(self._device)
        process_group = nccl(self._store, rank, size, options)
        process_group.eager_connect_single_device(self._device)
        return process_group

    def start(self, collective: str, *arguments: Any) -> Any:
        with self._unless_aborting():
            return getattr(self.process_group, collective)(*arguments)

    def poll(self, work: Any) -> bool:
        """Waits a little for some work, and says whether it is done. It never waits for an abort."""
        # Work is joined to the training stream only once it has ended, so a frozen peer cannot block that stream.
        until = time.monotonic() + POLL_SECONDS / 10
        while not self._join_unless_failed(work):
            if time.monotonic() > until:
                return False
            time.sleep(1e-5)
        return True

    poll_transfer = poll

    def _join_unless_failed(self, work: Any) -> bool:
        with self._unless_aborting():
            if not work.is_completed():
                return False
            # Failed work counts as completed too, and `wait` would abort the group on this thread.
            if (result := work.get_future_result()).done() and result.value():
                raise RuntimeError("NCCL reported that its work has failed")
            work.wait()
            if error := self.process_group.get_error().value:
                raise RuntimeError(f"NCCL reported an error ({error})")
            return True

    @contextmanager
    def _unless_aborting(self) -> Iterator[None]:
        """NCCL allows no call beside an abort, and one into torch's group would wait for it, perhaps with the GIL."""
        with self._in_call:
            if self._aborting:
                raise RuntimeError("its group is being aborted")
            yield

    def abort(self) -> None:
        self._aborting = True
        if self._in_call.acquire(timeout=_CALL_SECONDS):  # a call that takes longer may need the abort to end it
            self._in_call.release()
        torch.cuda.set_device(self._device)
        self.process_group.abort()

    def close(self) -> None:
        del self.process_group
        ctypes.CDLL(None).malloc_trim(0)  # hands the pages that it has freed back to the kernel
