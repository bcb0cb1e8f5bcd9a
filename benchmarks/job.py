"""A running job of any elastic contestant, from outside: add workers, signal them, and watch their commits."""

import itertools
import signal
import statistics
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection

import torch

from benchmarks import contestants
from benchmarks.arena import DEADLINE, Arena, Process, TrialFailed
from benchmarks.contestants import Seat
from benchmarks.devices import usage
from benchmarks.journal import Entry, Journal, record
from benchmarks.workloads import Rig, Workload

WORKERS = 3
LEASE = 0.5

_POLL_SECONDS = 0.05
_PATIENCE = 20.0  # for those that recover in a second or so


class Job:
    def __init__(
        self,
        arena: Arena,
        contestant: str,
        workload: Workload,
        device: torch.device,
        lease: float = LEASE,
        fewest: int = WORKERS - 1,
        checksums: bool = False,
    ) -> None:
        self.members: dict[int, Process] = {}
        self._arena, self._contestant, self._workload, self._device = arena, contestant, workload, device
        self.replica_size = workload.replica_size or 1
        seat = contestants.open_job(arena, contestant, WORKERS * self.replica_size, fewest=fewest, lease=lease)
        self._seat = replace(seat, checksums=checksums)
        self._patience = DEADLINE if contestant == "torchrun" or not workload.sleep_a_step else _PATIENCE
        self._numbers = itertools.count()
        self._spares: list[tuple[int, Process]] = []
        self.journal = Journal(self._seat)

    def prepare(self, count: int) -> None:
        """Starts that many workers, or replicas, and waits until each has built its model."""
        count *= self.replica_size
        for number in itertools.islice(self._numbers, count):
            arguments = (self._contestant, self._workload, self._device, replace(self._seat, number=number))
            self._spares.append((number, self._arena.spawn(f"{self._contestant} {number}", _work, *arguments)))
        for _, process in self._spares[-count:]:
            process.receive()

    def add(self, count: int = 1) -> None:
        """Lets prepared workers join."""
        for _ in range(count * self.replica_size):
            number, process = self._spares.pop(0)
            self.members[number] = process
            process.send()

    def remove(self, place: int, number: signal.Signals) -> Process:
        """Signals the member with that place by age. The rest of its replica are no members any more."""
        process, size = self.members[victim := list(self.members)[place]], self.replica_size
        self.members = {each: member for each, member in self.members.items() if each // size != victim // size}
        process.signal(number)
        return process

    def check(self) -> None:
        if dead := [process.name for process in self.members.values() if not process.alive]:
            raise TrialFailed(f"{', '.join(dead)} died without a signal")

    def settle(self, steps: int) -> float:
        """Waits until all members, and no one else, have made that many more steps in a row. Returns a usual one."""
        start, deadline = len(self.journal.read()), time.monotonic() + self._patience
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self.check()
            entries = self.journal.read()[start:]
            runs = [[entry for entry in entries if entry.worker == number][-steps:] for number in self.members]
            if all(len(run) == steps and all(entry.workers == len(runs) for entry in run) for run in runs):
                return statistics.median(gaps(runs[0]))
        raise TrialFailed(f"{len(self.members)} workers made no {steps} steps together in {self._patience:g} s")


def gaps(entries: Sequence[Entry]) -> list[float]:
    return [later.time - earlier.time for earlier, later in itertools.pairwise(entries)]


def _work(pipe: Connection, contestant: str, workload: Workload, device: torch.device, seat: Seat) -> None:
    rig = Rig(workload, device)
    rig.warm_up()
    pipe.send("ready")
    pipe.recv()
    threading.Thread(target=_tell_usage, args=(pipe, device), daemon=True).start()
    record(contestants.module(contestant).train(rig, seat), seat)


def _tell_usage(pipe: Connection, device: torch.device) -> None:
    while True:
        pipe.recv()
        pipe.send(usage(device))
