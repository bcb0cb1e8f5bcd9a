"""elf with its defaults. The controller has a process of its own, and a state file."""

import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch
from torch.nn.utils import parameters_to_vector

import elf
from benchmarks import in_frameworks
from benchmarks.contestants import Commit, Seat, Terms
from benchmarks.contestants.with_ddp import shard_over_replica
from benchmarks.devices import now
from benchmarks.workloads import Rig, collated


def coordinate(pipe: Connection, terms: Terms) -> None:
    with elf.create_controller(state=terms.folder / "controller.db", lease=terms.lease) as controller:
        pipe.send(controller.address)
        pipe.recv()


class Stopwatch:
    """Travels with the job's state: it starts as the donor gathers that, and stops once the joiner has loaded it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0

    def state_dict(self) -> dict[str, float]:
        return {"started": time.monotonic()}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._seconds = now(self._device) - state["started"]

    def take(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def trainer_for(rig: Rig, seat: Seat, stopwatch: Stopwatch) -> elf.Trainer:
    return elf.Trainer(
        rig.model,
        rig.optimizer,
        state={"stopwatch": stopwatch},
        controller=seat.address,
        initial_workers=seat.terms.workers,
        **seat.options,
    )


def train(rig: Rig, seat: Seat) -> Iterator[Commit]:
    if rig.workload.framework:
        yield from in_frameworks.train(rig, seat, is_elastic=True)
    if size := rig.workload.replica_size:
        shard_over_replica(rig, seat, size)
    stopwatch = Stopwatch(rig.device)
    with trainer_for(rig, seat, stopwatch) as trainer:
        yield from loop(trainer, rig, seat, stopwatch)


def loop(trainer: elf.Trainer, rig: Rig, seat: Seat, stopwatch: Stopwatch) -> Iterator[Commit]:
    for step in trainer.steps(
        rig.dataset,
        batch_size=rig.workload.samples_each * seat.terms.workers,
        micro_batch_size=seat.micro_batch_size,
        shuffle=seat.shuffle,
        drop_last=True,
        collate_fn=collated,
    ):
        for batch in step:
            step.backward(rig.loss(rig.model, batch))
        rig.optimizer.step()
        yield Commit(step.index, trainer.world_size, stopwatch.take(), _checksum(rig) if seat.checksums else 0.0)


def _checksum(rig: Rig) -> float:
    return float(parameters_to_vector(rig.model.parameters()).detach().view(torch.int32).sum())
