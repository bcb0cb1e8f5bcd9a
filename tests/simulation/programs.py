"""What the workers run: a user's loop on `Trainer`, or one on `Worker`. Both check every step against one process."""

import functools
import signal
from contextlib import suppress

import torch
from torch import nn

import elf
from simulation.fsdp import Sharding
from simulation.threads import current_process, sleep
from simulation.world import require

STEP_TIMEOUT = 6
STALL = 10
LEAVE_TIMEOUT = 15
MOST_STEPS = 100

SAMPLES, BATCH_SIZE, WIDTH = 10, 4, 12
DATA = torch.randn(SAMPLES, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Mishap(Exception):
    """A bug in the user's code."""


def _options(process):
    options = {"controller": "controller:1", "job": "job", "name": process.name, "host": process.name}
    timeouts = {"step_timeout": STEP_TIMEOUT, "connect_timeout": 100}
    return options | timeouts | {"initial_workers": process.run.initial_workers * process.replica.size}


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


def _build(shards):
    model = nn.Module()
    model.weight = nn.Parameter(torch.ones(WIDTH // shards, dtype=torch.float64))
    model.sharding = Sharding(model.weight) if shards > 1 else None
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=False)


def _loss(model, x):
    return (x @ _whole_weight(model, "a forward pass")).square().mean()


def _whole_weight(model, purpose):
    return model.sharding.unshard(purpose) if model.sharding else model.weight


def _between_phases(weight, settings):
    """Twice is not the same as once."""
    weight.detach().mul_(0.9)
    settings["lr"] *= 0.5


@functools.cache
def _plain_state(batch_size, phases, phase):
    """Weights, momentum and rate of one plain process that is in `phase`, after a step in each of `phases`."""
    if phase > (phases[-1] if phases else 0):
        weight, momentum, rate = _plain_state(batch_size, phases, phase - 1)
        return weight * 0.9, momentum, rate * 0.5
    if not phases:
        return torch.ones(WIDTH, dtype=torch.float64), 0, 0.01
    weight, momentum, rate = _plain_state(batch_size, phases[:-1], phase)
    x = (DATA.split(batch_size) * MOST_STEPS)[phases.count(phase) - 1]
    momentum = 0.9 * momentum + 2 * x.T @ (x @ weight) / len(x)
    return weight - rate * momentum, momentum, rate


def require_plain(weight, phases, phase, what):
    process = current_process()
    expected = _plain_state(process.run.batch_size, tuple(phases), phase)[0].split(len(weight))[process.shard]
    error = (weight.detach() - expected).abs().max()
    require(error < 1e-9, f"{what} are not those of one process at step {len(phases)}")


def with_trainer(process):
    run, faults = process.run, elf.testing.FaultPlan()
    model, optimizer = _build(run.replica_size)
    notes = elf.State(phases=())  # of each step so far, since a `break` can end one anywhere
    leave_timeout = LEAVE_TIMEOUT * (2 if run.gathers or model.sharding else 1)  # a step has twice the exchanges
    options = _options(process) | {"faults": faults, "leave_timeout": leave_timeout, "progress": False}
    if run.checkpoints:
        options |= {"checkpoint_dir": "/", "checkpoint_every": 3}  # any folder that exists: its files are made up
    lengths = [*(length for length, _ in run.phases), process.total_steps - sum(length for length, _ in run.phases)]
    with elf.Trainer(model, optimizer, state={"notes": notes}, **options) as trainer:
        for phase, (length, ending) in enumerate(zip(lengths, [*(e for _, e in run.phases), None], strict=True)):
            if phase:
                _between_phases(model.weight, optimizer.param_groups[0])
                sleep(run.step_time * process.world.dice.choice([0, 1, 5]))
            schedule = {"batch_size": run.batch_size, "shuffle": False, "final": ending is None}
            schedule["micro_batch_size"] = run.micro_batch_size
            schedule["max_steps"] = length if ending in (None, "limit") else None
            for step in trainer.steps(torch.utils.data.TensorDataset(DATA), **schedule):
                if ending == "break first" and notes.phases.count(phase) >= length:
                    break
                _train(process, trainer, step, model, optimizer, faults)
                notes.phases += (phase,)
                require(step.phase == phase and len(notes.phases) == step.index + 1, "a step is in the wrong place")
                require_plain(model.weight, notes.phases, phase, "the weights")
                if step.index + 1 in run.evaluations:
                    _evaluate(trainer, model)
                breaks = ending == "break" or (ending == "leader breaks" and trainer.rank < run.replica_size)
                if process.mishap == "break" or (breaks and notes.phases.count(phase) >= length):
                    process.mishap = None if ending else process.mishap
                    break
    run.referee.ended_quietly(process, model.weight, notes.phases, phase, trainer.is_leader)


def _train(process, trainer, step, model, optimizer, faults):
    if step.index in process.run.first_evaluations:
        _evaluate(trainer, model)
    for (x,) in step:
        step.backward(_loss(model, step.all_gather(x) if process.run.gathers else x))
        step.add(samples=len(x))
        _compute(process, faults, trainer.rank)
    _whole_weight(model, f"clipping in step {step.index}")
    optimizer.step()
    require(step.totals["samples"] == len(step.indices), "a step's totals are wrong")


def _evaluate(trainer, model):
    totals = trainer.evaluate(range(5), functools.partial(_score, model), micro_batch_size=2)
    require(totals == {"seen": [0, 1, 2, 3, 4]}, "an evaluation's result is wrong")


def _score(model, indices):
    _whole_weight(model, "an evaluation")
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
