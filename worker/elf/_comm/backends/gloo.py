"""Gloo, for workers on the CPU."""

import math
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from elf._comm.backends.gloo_port import RecordingStore, shut_port
from elf._comm.control_channel import POLL_SECONDS

_LONGEST = timedelta(days=20)
_CONNECT = timedelta(seconds=30)
_POLL = timedelta(seconds=POLL_SECONDS)
_UNUSED_TAG = 1


class Gloo:
    runs_in_order = abort_spoils_data = False
    abort_seconds = math.inf  # nothing depends on it

    def __init__(self, store: Store, rank: int, size: int, host: str, step_timeout: float) -> None:
        # Now and then gloo loses a send whose connection closes under it, and only its timeout frees that group.
        self.timeout = timedelta(seconds=min(2 * step_timeout, _LONGEST.total_seconds()))
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=host, lazy_init=False)], _CONNECT
        self._store = RecordingStore(store)  # torch holds only the C++ half of it
        self.process_group = gloo(self._store, rank, size, options)
        shut_port(self._store.published)

    def start(self, collective: str, *arguments: Any) -> Any:
        return getattr(self.process_group, collective)(*arguments)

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
        for peer in range(self.process_group.size()):
            if peer != self.process_group.rank():
                with suppress(RuntimeError):
                    self.process_group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        del self.process_group
