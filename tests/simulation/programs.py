"""What the workers run: a user's loop on `Trainer`, or one on `Worker`. Both check every step against one process."""

import functools
import signal
from contextlib import suppress

import torch
from torch import nn

import elf
from simulation.threads import sleep
from simulation.world import require

STEP_TIMEOUT = 6
STALL = 10
LEAVE_TIMEOUT = 15
MOST_STEPS = 30

SAMPLES, BATCH_SIZE, WIDTH = 10, 4, 12
DATA = torch.randn(SAMPLES, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Mishap(Exception):
    """A bug in the user's code."""


def _options(process):
    options = {"controller": "controller:1", "job": "job", "name": process.name, "host": process.name}
    timeouts = {"step_timeout": STEP_TIMEOUT, "connect_timeout": 100}
    return options | timeouts | {"initial_workers": process.run.initial_workers}


def _compute(process, faults, rank):
    """Takes time, and suffers what the process has coming."""
    mishap, world = process.mishap, process.world
    if mishap in ("stall", "collective", "exception"):
        process.mishap = None
    sleep(STALL if mishap == "stall" else process.run.step_time * world.dice.random())
    if mishap == "exception":
        raise Mishap
    if mishap == "collective" or process.flaky_until > world.now:
        faults.on("allreduce", rank=rank, outcomes=[False])


# Trainer


def _build():
    model = nn.Module()
    model.weight = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False)


def _loss(model, x):
    return (x @ model.weight).square().mean()


@functools.cache
def _plain_weights():
    """Before each step of one plain process."""
    model, optimizer = _build()
    history = []
    for x in (DATA.split(BATCH_SIZE) * MOST_STEPS)[: MOST_STEPS + 1]:
        history.append(model.weight.tolist())
        optimizer.zero_grad()
        _loss(model, x).backward()
        optimizer.step()
    return history


def require_plain(weight, step, what):
    error = max(abs(ours - plain) for ours, plain in zip(weight.tolist(), _plain_weights()[step], strict=True))
    require(error < 1e-9, f"{what} are not those of one process at step {step}")


def with_trainer(process):
    run, faults = process.run, elf.testing.FaultPlan()
    model, optimizer = _build()
    _plain_weights()  # now, or the Trainer would see that optimizer's steps
    options = _options(process) | {"faults": faults, "leave_timeout": LEAVE_TIMEOUT, "progress": False}
    if run.checkpoints:
        options |= {"checkpoint_dir": "/", "checkpoint_every": 3}  # any folder that exists: its files are made up
    with elf.Trainer(model, optimizer, **options) as trainer:
        schedule = {"batch_size": BATCH_SIZE, "max_steps": process.total_steps, "shuffle": False}
        for step in trainer.steps(torch.utils.data.TensorDataset(DATA), **schedule):
            for (x,) in step:
                step.backward(_loss(model, x))
                step.add(samples=len(x))
                _compute(process, faults, trainer.rank)
            optimizer.step()
            require(step.totals["samples"] == len(step.indices), "a step's totals are wrong")
            require_plain(model.weight, step.index + 1, "the weights")
            if step.index + 1 in run.evaluations:
                totals = trainer.evaluate(range(5), _score, micro_batch_size=2)
                require(totals == {"seen": [0, 1, 2, 3, 4]}, "an evaluation's result is wrong")
            if process.mishap == "break":
                break
    run.referee.ended_quietly(process, model.weight, trainer.is_leader)


def _score(indices):
    sleep(0.02)
    return {"seen": indices.tolist()}


# Worker. Its transfers ride on a batch, where a Trainer's have a ballot of their own.


def with_worker(process):
    faults, total = elf.testing.FaultPlan(), 0
    options = _options(process) | {"controller_timeout": 60}  # which is also how long it may take to leave
    with elf.Worker(shards_per_batch=BATCH_SIZE, faults=faults, **options) as worker:
        process.set_handler(signal.SIGTERM, lambda *_: worker.leave())
        worker.commit_and_join()
        while (batch := worker.begin_batch()).should_continue:
            with suppress(elf.CollectiveError, elf.Evicted):
                before = worker.broadcast(total) if batch.needs_broadcast else total
                _compute(process, faults, worker.rank)
                shards = worker.allreduce(torch.full((WIDTH,), sum(worker.shards)))
                if worker.end_batch():
                    total, steps = before + int(shards[0]), worker.step + 1
                    require(total == sum(range(steps * BATCH_SIZE)), f"the total is wrong after {steps} batches")
                    if steps >= process.total_steps or process.mishap == "break":
                        worker.finish()
                        return
