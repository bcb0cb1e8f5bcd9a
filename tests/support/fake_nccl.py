"""A stand-in for torch's `ProcessGroupNCCL` on CPU tensors, so that elf's NCCL code runs where there is no GPU.

It takes every liberty that the real one may take:

- A call only queues work. A thread, in place of the GPU's stream, runs that in order. It writes a result as late as it
  can: once someone has asked whether the work is complete, or more is queued behind it.
- A peer that is dead or frozen makes work hang. With `reports_errors`, as over a network, a dead one is an error.
- An abort ends outstanding work with no error. That work goes on sending, but garbage, which the peers take for data.
- An abort is slow, and calls into the group wait for it. At its very end it fills outstanding outputs with garbage.
- A build that a peer is missing from never returns. With `reports_errors` it raises, once that peer is gone.

What elf does only for a CUDA device is not reached: streams, staging CPU arrays, and folding bitwise reductions.
"""

import collections
import dataclasses
import functools
import math
import os
import select
import socket
import threading
import time
import uuid
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from elf._client import session
from elf._comm import arrays, collectives, group
from elf._comm.backends import build_backend
from elf._sync import buckets

ABORT_SECONDS = 0.2  # the real one takes 0.5 s; this too is several of elf's polls, and longer than a rebuild

_GARBAGE = 0xFF  # NaN in every float type
_POLL_SECONDS = 0.005
_REMOTE_ERROR = "NCCL error: remote process exited or there was a network error"
_TYPES = {"bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
_OPERATIONS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.fmin,
    "MAX": torch.fmax,
    # NCCL has none of these, but elf knows that only of a CUDA device.
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def install():
    """For good, so call it in a worker's process. From then on a worker on the CPU takes the paths of one on a GPU."""

    def build_as_on_a_gpu(store, rank, size, host, settings):
        return build_backend(store, rank, size, host, dataclasses.replace(settings, device=torch.device("cuda", 0)))

    dist.ProcessGroupNCCL = ProcessGroupNCCL
    for owner, name, value in [
        (torch.cuda, "set_device", lambda device: None),
        (group, "build_backend", build_as_on_a_gpu),
        (arrays, "_SMALL_BYTES", 0),  # no tensor goes through the control channel
        (collectives, "_RING_BYTES", math.inf),
        (buckets, "BUCKET_BYTES", 128),  # even a tiny model has several collectives in flight
        (session, "_FREE_SECONDS", 5 * ABORT_SECONDS),  # for which an abandoned build holds up its worker's exit
    ]:
        patch.object(owner, name, value).start()


class Work:
    """`kernel()` does the communication, and returns the bytes for `output`."""

    def __init__(self, process_group, output, kernel):
        self.output, self.kernel = output, kernel
        self.polled = self.ended = self.failed = False
        self._group = process_group

    def is_completed(self):
        """True also if it has failed, though it is then still running."""
        with self._group.communicator, self._group.changed:
            if not self._group.aborted.is_set():
                self.failed = self._group.get_error() != ErrorType.SUCCESS
            if not self.polled:
                self.polled = True
                self._group.changed.notify_all()
            return self.ended or self.failed

    def get_future_result(self):
        return SimpleNamespace(done=lambda: self.failed, value=lambda: 2)  # COMM_ERROR

    def wait(self):
        """The real one blocks the caller's stream, which here is its thread."""
        while not self.is_completed():
            time.sleep(_POLL_SECONDS)
        if self.failed:
            self._group.abort()
            raise dist.DistBackendError(_REMOTE_ERROR)
        return True


class ProcessGroupNCCL:
    """Tests steer the newest through `stalled`, `may_end_abort` and `cut_links`."""

    newest = None
    reports_errors = False
    build_error = None  # the text with which this process's builds fail

    class Options:
        def __init__(self):
            self.config = SimpleNamespace()

    def __init__(self, store, rank, size, options):
        assert options.config.blocking == 1, "only the blocking mode is modelled"
        self.calls = collections.Counter()
        self.stalled = False  # if so, no further work begins until an abort
        self.may_end_abort = threading.Event()
        self.may_end_abort.set()
        self.aborting, self.aborted = threading.Event(), threading.Event()
        self.communicator = threading.Lock()  # held for the whole of an abort
        self.changed = threading.Condition()
        self._store, self._rank, self._size = store, rank, size
        self._watchdog_kills = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
        self._peers, self._queue, self._spoiled = {}, collections.deque(), []
        self._error = ErrorType.SUCCESS
        self._stream = threading.Thread(target=self._run, name="fake-nccl", daemon=True)

    # From its build to its end

    def eager_connect_single_device(self, device):
        """Only the unique ID goes through the store, so a store that fails does not end the wait for a peer."""
        if self._rank == 0:
            self._store.set("nccl", uuid.uuid4().hex)
        prefix = b"\0fake-nccl-" + self._store.get("nccl")
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(prefix + bytes([self._rank]))
            listener.listen(self._size)
            try:
                self._connect(listener, prefix)
            except (OSError, IndexError):
                if self.reports_errors:
                    raise dist.DistBackendError(_REMOTE_ERROR) from None
                threading.Event().wait()
        self._stream.start()
        ProcessGroupNCCL.newest = self

    def _connect(self, listener, prefix):
        for peer in range(self._rank):
            connection = self._peers[peer] = socket.socket(socket.AF_UNIX)
            while connection.connect_ex(prefix + bytes([peer])):
                time.sleep(_POLL_SECONDS)
            connection.sendall(bytes([self._rank]))
        while len(self._peers) < self._size - 1:
            connection, _ = listener.accept()
            self._peers[connection.recv(1)[0]] = connection
        self.finish_build()
        for connection in self._peers.values():
            connection.sendall(b"!")
        for connection in self._peers.values():
            if not connection.recv(1):
                raise ConnectionResetError
            connection.setblocking(False)

    def finish_build(self):
        """Every peer is connected, and waits for this rank."""
        if self.build_error:
            for connection in self._peers.values():
                connection.close()
            raise dist.DistBackendError(self.build_error)

    def get_error(self):
        return self._error

    def abort(self):
        with self.communicator:
            if self.aborted.is_set():
                return
            with self.changed:
                self.aborting.set()
                self.changed.notify_all()
            self._stream.join()
            time.sleep(ABORT_SECONDS)
            self.may_end_abort.wait()
            while self._spoiled:
                work = self._spoiled.pop()
                work.output[:], work.ended = _GARBAGE, True
            for connection in self._peers.values():
                connection.close()
            self.aborted.set()

    def cut_links(self):
        """For a test: NCCL's own fabric fails, while every process and the control channel live."""
        for connection in self._peers.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    # Calls

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        if str(dtype := tensor.dtype).removeprefix("torch.") not in _TYPES:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {dtype}")
        memory, operation = _memory(tensor), _OPERATIONS[options.reduceOp.op.name]

        def kernel():
            terms = [torch.from_numpy(each).view(dtype) for each in self._ring(memory)]
            return _memory(functools.reduce(operation, terms))

        return self._enqueue("allreduce", memory, kernel)

    def broadcast(self, tensors, options):
        memory, root = _memory(*tensors), options.rootRank

        def kernel():
            data = memory if self._rank == root else self._move(source=self._neighbour(-1), size=len(memory))
            if self._neighbour(1) != root:
                self._move(data, target=self._neighbour(1))
            return data

        return self._enqueue("broadcast", memory, kernel)

    def _allgather_base(self, output, tensor, options):
        memory = _memory(tensor)
        return self._enqueue("allgather", _memory(output), lambda: np.concatenate(self._ring(memory)))

    def send(self, tensors, peer, tag):
        memory = _memory(*tensors)
        return self._enqueue("send", np.empty(0, np.uint8), lambda: self._move(memory, target=peer))

    def recv(self, tensors, peer, tag):
        memory = _memory(*tensors)
        return self._enqueue("recv", memory, lambda: self._move(source=peer, size=len(memory)))

    def _enqueue(self, call, output, kernel):
        with self.communicator, self.changed:
            if self.aborted.is_set():
                raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self._rank}.")
            self.calls[call] += 1
            self._queue.append(work := Work(self, output, kernel))
            self.changed.notify_all()
            return work

    # On the stream's thread

    def _run(self):
        while self._await(lambda: self._queue and not self.stalled) or self._queue:
            self._execute(self._queue[0])

    def _execute(self, work):
        result = work.kernel()
        with self.changed:
            if self._await(lambda: work.polled or len(self._queue) > 1):
                work.output[:], work.ended = result, True
            else:
                self._spoiled.append(work)
            self._queue.popleft()

    def _await(self, condition):
        """False if an abort has begun."""
        with self.changed:
            self.changed.wait_for(lambda: self.aborting.is_set() or condition())
            return not self.aborting.is_set()

    def _neighbour(self, offset):
        return (self._rank + offset) % self._size

    def _ring(self, own):
        """Every rank's bytes, in rank order. Each rank hears only from the one before it."""
        parts = {self._rank: own}
        for hop in range(self._size - 1):
            data = parts[self._neighbour(-hop)]
            parts[self._neighbour(-hop - 1)] = self._move(data, self._neighbour(1), self._neighbour(-1), len(own))
        return [parts[rank] for rank in range(self._size)]

    def _move(self, data=b"", target=None, source=None, size=0):
        """Sends `data` to `target`, and returns `size` bytes from `source`. Once aborted, it waits for neither."""
        received = np.full(size, _GARBAGE, np.uint8)
        unsent, unfilled = memoryview(data), memoryview(received)
        while (unsent or unfilled) and not self.aborting.is_set():
            sources, targets = [self._peers[source]] if unfilled else [], [self._peers[target]] if unsent else []
            readable, writable, _ = select.select(sources, targets, [], _POLL_SECONDS)
            try:
                if writable:
                    unsent = unsent[writable[0].send(unsent, socket.MSG_NOSIGNAL) :]
                if readable:
                    if not (count := readable[0].recv_into(unfilled)):
                        raise ConnectionResetError
                    unfilled = unfilled[count:]
            except ConnectionError:
                self._lose_a_peer()
        if unsent:
            with suppress(OSError):
                self._peers[target].send(bytes([_GARBAGE]) * len(unsent), socket.MSG_NOSIGNAL)
        return received

    def _lose_a_peer(self):
        if self.reports_errors:
            if self._watchdog_kills:
                os.abort()
            self._error = ErrorType.COMM_ERROR
        self.aborting.wait()


def _memory(tensor):
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return tensor.detach().view(-1).view(torch.uint8).numpy()
