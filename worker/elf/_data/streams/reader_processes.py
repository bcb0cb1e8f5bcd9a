"""Lanes' readers in loader processes. A result travels as a file in memory, so that handing it over never waits."""

import multiprocessing
import os
import pickle
import select
import time
import traceback
from collections.abc import Callable, Collection, Hashable
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, TypeVar

import torch
from torch.utils.data._utils import worker as torch_worker

from elf._data.loader_process import tie_to_worker
from elf._data.streams import wire
from elf._data.streams.readers import Deadline, Delivery, LocalReaders, Order
from elf._data.streams.shard import Pulse, Reading, Work
from elf_proto._errors import DataError, ElfError, UsageError

_T = TypeVar("_T")

_TURN_SECONDS = 0.02  # of each reader in a process, and between two looks at a deadline
_EXIT_SECONDS = 5.0


class ReaderProcesses:
    """`Readers`. `prepare` runs first in each process, with its number."""

    works_ahead = True

    def __init__(
        self, reading: Reading, count: int, context: Any, prepare: Callable[[int], None], seconds: float
    ) -> None:
        context = multiprocessing.get_context(context) if context is None or isinstance(context, str) else context
        self._processes = [_Process(reading, context, prepare, number, seconds) for number in range(count)]
        self._placed: dict[Hashable, _Process] = {}
        self._received: list[Delivery] = []

    def order(self, key: Hashable, order: Order | None) -> None:
        if key not in self._placed:
            loads = list(self._placed.values())
            self._placed[key] = min(self._processes, key=loads.count)
        process = self._placed[key] if order else self._placed.pop(key)
        while process.pipe.poll():  # or with many lanes each side could wait for room in the pipe
            self._received.append(process.receive())
        process.send((key, order))

    def collect(self, keys: Collection[Hashable], seconds: float) -> list[Delivery]:
        until, deliveries, self._received = time.monotonic() + seconds, self._received, []
        pipes, patience = {process.pipe: process for process in self._processes}, 0.0
        while True:
            while ready := wait(list(pipes), patience):
                deliveries += [process.receive() for pipe, process in pipes.items() if pipe in ready]
                patience = 0.0
            if any(each.key in keys for each in deliveries) or (left := until - time.monotonic()) <= 0:
                return deliveries
            patience = min(left, _TURN_SECONDS)
            for process in {self._placed[key] for key in keys if key in self._placed}:
                process.check()

    def call(self, function: Callable[[Reading, Pulse], Work[_T]]) -> _T:
        """Before any order."""
        process = self._processes[0]
        process.send(function)
        while not process.pipe.poll(_TURN_SECONDS):
            process.check()
        result: _T = process.receive()
        return result

    def close(self) -> None:
        for process in self._processes:
            process.close()


class _Process:
    def __init__(
        self, reading: Reading, context: Any, prepare: Callable[[int], None], number: int, seconds: float
    ) -> None:
        self._spec, self._pulse = reading.spec, Pulse(context.RawArray("q", Pulse.CELLS))
        self._deadline, self._parent = Deadline(reading, self._pulse, seconds), os.getpid()
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, reading, self._pulse, prepare, number), daemon=True
        )
        self._process.start()
        theirs.close()

    def send(self, message: Any) -> None:
        poller = select.poll()
        poller.register(self.pipe, select.POLLOUT)
        while not poller.poll(_TURN_SECONDS * 1000):
            self.check()
        try:
            self.pipe.send(message)
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        self._deadline.check(is_reading=False)
        try:
            descriptor = recv_handle(self.pipe)
        except (EOFError, OSError):
            raise self._death() from None
        with open(descriptor, "rb") as file:
            file.seek(0)
            result = pickle.load(file)
        if isinstance(result, ElfError):
            raise result
        return result

    def check(self) -> None:
        if error := self._deadline.check():
            raise error

    def _death(self) -> DataError:
        self._process.join(_EXIT_SECONDS)
        return DataError(
            f"a loader process has exited with {self._process.exitcode}, at {self._pulse.place(self._spec)}"
        )

    def close(self) -> None:
        if os.getpid() == self._parent:
            self._process.kill()
            self._process.join(_EXIT_SECONDS)
        self.pipe.close()


def run_worker_init(dataset: Any, seed: int, users_own: Callable[[int], None] | None, _number: int) -> None:
    """As in a DataLoader's only process, so that a function that divides the data among them leaves it whole."""
    if users_own:
        torch_worker._worker_info = torch_worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=dataset)  # noqa: SLF001
        users_own(0)
        torch_worker._worker_info = None  # noqa: SLF001


def _serve(pipe: Connection, reading: Reading, pulse: Pulse, prepare: Callable[[int], None], number: int) -> None:
    tie_to_worker()
    torch.set_num_threads(1)
    prepare(number)
    readers = LocalReaders(reading, pulse)
    while True:
        if not readers.busy:
            _obey(pipe, readers)
        for key in readers.busy:
            while pipe.poll():
                _obey(pipe, readers)
            for delivery in readers.collect([key], _TURN_SECONDS):
                _send(pipe, delivery._replace(result=_with_traceback(delivery.result)))


def _obey(pipe: Connection, readers: LocalReaders) -> None:
    if not callable(message := pipe.recv()):
        return readers.order(*message)
    try:
        return _send(pipe, readers.call(message))
    except ElfError as error:
        return _send(pipe, _with_traceback(error))


def _with_traceback(result: _T) -> _T:
    """Pickle leaves it out."""
    if isinstance(result, ElfError) and result.__cause__:
        result.add_note("In a loader process:\n" + "".join(traceback.format_exception(result.__cause__)).rstrip())
    return result


def _send(pipe: Connection, value: Any) -> None:
    with open(os.memfd_create("elf-window"), "w+b") as file:
        try:
            wire.dump(value, file)
        except Exception as error:
            return _send(pipe, UsageError(f"with num_workers, a stream's samples must be picklable: {error}"))
        file.flush()
        return send_handle(pipe, file.fileno(), 0)
