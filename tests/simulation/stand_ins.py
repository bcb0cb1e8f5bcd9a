"""Puts the simulated world in the place of the SDK's I/O and time. Nothing else in it is replaced."""

import concurrent.futures
import faulthandler
import gc
import queue
import select
import signal
import socket
import sys
import threading
import time
import uuid
from contextlib import contextmanager
from types import SimpleNamespace

import filelock
import pytest
import torch
import torch._dynamo  # or an optimizer would, after the heap is frozen

from elf._base.fsdp import sharding_of
from elf._base.gpu import GpuMonitor
from elf._comm.backends import build_backend
from elf._comm.siblings import Siblings
from elf._protocol.member import Member
from elf._state import checkpoint_files, sharded_files
from elf._state.manager import StateManager
from elf._state.resharding import for_this_process
from elf._sync.bucketed import BucketedReducer
from elf._train.copies import CopyFinder
from elf_proto._client import Client
from elf_proto._log import get_logger
from simulation import backend, disk, fsdp, observer, rpc, sockets, threads
from simulation.threads import current_process


class _Log:
    def __init__(self, **_context):
        self._process = current_process()

    def info(self, event, **fields):
        self._process.world.say(self._process.name, "logs:", event, fields)
        self._process.run.referee.logged(self._process, event, fields)

    warning = error = info


class _CopyFinder(CopyFinder):
    def copied_parameter(self):
        return None


class _Gpu:
    def __init__(self, _device):
        self._process = current_process()

    def read(self):
        return None

    def fault(self):
        return "its GPU has failed" if self._process.gpu_failed else None

    def close(self):
        pass


class _FinishedJobs:
    """A global variable, which each process has to itself."""

    def add(self, job):
        current_process().finished_jobs.add(job)

    def __contains__(self, job):
        return job in current_process().finished_jobs


_STAND_INS = [
    (threading, threads),
    (time, threads),
    (queue, SimpleNamespace(SimpleQueue=threads.SimpleQueue, Empty=queue.Empty)),
    (concurrent.futures.Future, threads.Future),
    (concurrent.futures.wait, threads.wait),
    (socket, sockets),
    (select, sockets),
    (Client, rpc.Client),
    (build_backend, backend.Backend),
    (checkpoint_files.check_writable, lambda _folder: None),
    (checkpoint_files.list_files, disk.list_files),
    (checkpoint_files.read_file, disk.read_file),
    (checkpoint_files.write_file, disk.write_file),
    (checkpoint_files.remove_files, lambda *_, **__: None),
    (sharded_files.has_shard, disk.has_shard),
    (sharded_files.write_shard, disk.write_shard),
    (sharded_files.publish, disk.publish),
    (sharded_files.remove_unpublished, lambda *_, **__: None),
    (sharded_files.unshared_tensor, lambda _digests: None),  # simulated shards are no DTensors
    (for_this_process, lambda state, _training: state),
    (sharding_of, fsdp.sharding_of),
    (faulthandler, fsdp),
    (filelock.FileLock, disk.FileLock),
    (GpuMonitor, _Gpu),
    (CopyFinder, _CopyFinder),  # all simulated processes have one heap
    (get_logger, _Log),
    (uuid, SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=current_process().new_identity()))),
    (
        signal,
        SimpleNamespace(
            **{name: getattr(signal, name) for name in ("Signals", "SIGINT", "SIGTERM", "SIG_DFL")},
            signal=lambda number, handler: current_process().set_handler(number, handler),
            getsignal=lambda number: current_process()._handlers.get(number),
            pthread_kill=lambda _thread, number: current_process().signal(number),
        ),
    ),
    (Member, observer.ObservedMember),  # the same, with the referee looking on
    (Siblings, observer.ObservedSiblings),
    (StateManager, observer.ObservedStateManager),
]


def _in_some_runs(method):
    return lambda reducer: current_process().run.sums_on_channel and method(reducer)


@contextmanager
def installed():
    """In every module of the SDK, so that one which is added later cannot slip out of the simulation."""
    stand_ins = {id(real): stand_in for real, stand_in in _STAND_INS}
    with pytest.MonkeyPatch.context() as patch, torch.enable_grad():
        for name, module in list(sys.modules.items()):
            if name.startswith("elf._"):
                for attribute, value in list(vars(module).items()):
                    if id(value) in stand_ins:
                        patch.setattr(module, attribute, stand_ins[id(value)])
        patch.setattr("elf._comm.arrays._SMALL_BYTES", 64)  # so that gradients cross the back end, as on a GPU
        patch.setattr(
            BucketedReducer, "_has_nothing_to_overlap", _in_some_runs(BucketedReducer._has_nothing_to_overlap)
        )
        patch.setattr("elf._train.trainer._finished_jobs", _FinishedJobs())
        gc.freeze()  # each Trainer searches the heap for schedulers
        try:
            yield
        finally:
            gc.unfreeze()
