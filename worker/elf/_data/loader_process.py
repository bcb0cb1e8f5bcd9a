"""Ties a DataLoader's process to its worker: it ends when the worker does, and no sooner."""

import ctypes
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import get_worker_info

_PR_SET_PDEATHSIG = 1


def tie_to_worker() -> None:
    # Die with the worker at once: this process holds copies of its sockets, which would hide its death.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A signal to the whole process group asks the worker to leave, and until it has left it needs its data.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_exit_when_terminated_by_worker, daemon=True).start()


def prepare_process(users_own: Callable[[int], None] | None, number: int) -> None:
    tie_to_worker()
    # A worker_init_fn looks for the user's dataset here, to open its files. The record is frozen.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_own:
        users_own(number)


def _exit_when_terminated_by_worker() -> None:
    worker = multiprocessing.parent_process()
    while worker and signal.sigwaitinfo([signal.SIGTERM]).si_pid != worker.pid:
        pass
    os._exit(0)
