"""Programs that run on every release, so they use elf's public interface and nothing else of tests/support.

`train` and `fit` take a job through the memberships in `SIZES`. What to do next follows from the job's own state, and
the job lasts until all of it has happened, however long a join takes.
"""

import itertools
import os
import signal
import sys
import time
from collections import Counter, deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import elf
from elf_controller._cli import main

SIZES = [2, 1, 2, 1, 2]
# What ends each of those, once it has lasted `STAY` steps.
_CUES = ["kill", "first join", "leave", "second join", "finish"]
STAY = 3
_SECONDS = 120


def _cue(sizes, after=STAY):
    """`sizes` has the world size of each committed step."""
    stays = [len(list(stay)) for _, stay in itertools.groupby(sizes)]
    return _CUES[len(stays) - 1] if stays and stays[-1] == after else ""


def _follow(cue, member, folder):
    """Between steps. Before a join, the job holds until the test has made the file `CUE.go`."""
    if cue == "leave" and member.rank == 0:
        member.leave()
    elif cue.endswith("join"):
        (folder / f"{cue}.held").touch()
        deadline = time.monotonic() + _SECONDS
        while not (folder / f"{cue}.go").exists():
            assert time.monotonic() < deadline, f"the {cue} never came"
            time.sleep(0.005)


def _die_on(cue, member):
    if cue == "kill" and (member.rank, member.world_size) == (0, 2):  # not the survivor, in its retry
        os.kill(os.getpid(), signal.SIGKILL)


def command(*arguments):
    sys.argv = ["elf", *map(str, arguments)]
    main()


# On a Trainer

SAMPLES, BATCH_SIZE, MICRO_BATCH_SIZE = 46, 12, 4


class Network(nn.Module):
    """Has dense and sparse gradients, BatchNorm's statistics, and another buffer that the forward pass changes."""

    def __init__(self, width):
        super().__init__()
        self.dense = nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 1))
        self.offsets = nn.Embedding(7, 1, sparse=True)
        self.register_buffer("last_bias", torch.zeros(1))

    def forward(self, x, category):
        if self.training:
            self.last_bias.copy_(self.dense[-1].bias.detach())
        return self.dense(x) + self.offsets(category)


def _build(width, seed=0):
    torch.manual_seed(seed)
    model = Network(width).double()
    groups = [{"params": model.dense.parameters(), "momentum": 0.5}, {"params": model.offsets.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1 / width)
    return model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=20)


def _dataset():
    x = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, torch.arange(SAMPLES) % 7, x.sum(1, keepdim=True).sin())


def _measure(model, batch):
    x, category, y = batch
    errors = (model(x, category) - y).flatten()
    return {"squares": errors.square().sum().item(), "errors": errors.tolist(), "inputs": x.sum(0)}


def values():
    """One of each kind that the state may hold."""
    scalars = [None, True, 2**70, -0.5, float("inf"), "é", b"\0\xff", np.float32(1.5)]
    containers = [(1, 2), {3}, deque([4], maxlen=2), {5: "five"}, Counter("aab")]
    return [*scalars, *containers, np.arange(6, dtype=np.int16).reshape(2, 3), torch.ones(2, dtype=torch.bfloat16)]


def train(folder, *, width=8, max_steps=None, founder=False, **options):
    """With `max_steps` it follows no cues. Only a `founder` has the right state without being given it."""
    model, optimizer, warm_up = _build(width, seed=0 if founder else 1)
    history = elf.State(sizes=[], batches=[], losses=[], evaluations=[])
    extras = elf.State(values=values(), large=torch.arange(300_000.0)) if founder else elf.State()
    state, data = {"warm_up": warm_up, "history": history, "extras": extras}, _dataset()

    def cue(after=STAY):
        return "" if max_steps else _cue(history.sizes, after)

    with elf.Trainer(model, optimizer, state=state, drift_every=1, progress=False, **options) as trainer:
        for step in trainer.steps(data, batch_size=BATCH_SIZE, micro_batch_size=MICRO_BATCH_SIZE, max_steps=max_steps):
            for x, category, y in step:
                step.backward(F.mse_loss(model(x, category), y))
                step.add(samples=len(x))
                _die_on(cue(), trainer)
            optimizer.step()
            warm_up.step()
            assert step.totals == {"samples": len(step.indices)}
            history.sizes.append(trainer.world_size)
            history.batches.append(step.indices)
            history.losses.append(step.loss)
            if cue(after=1):
                totals = trainer.evaluate(data, lambda batch: _measure(model, batch), micro_batch_size=10)
                history.evaluations.append((step.index, totals))
                trainer.save(step.index, folder / f"saved-{step.index}.pt")
                if trainer.rank == 1:
                    model.dense[0].weight.detach().add_(1)  # a drift, which elf is to repair
            if cue() == "finish":
                break
            _follow(cue(), trainer, folder)
    assert torch.equal(extras.large, torch.arange(300_000.0))
    result = {"weights": model.state_dict(), "leader": trainer.is_leader, "run_id": trainer.run_id}
    return result | vars(history) | {"values": extras.values}


def train_plainly(batches, width=8):
    """The weights, and each step's loss and evaluation."""
    (model, optimizer, warm_up), data, losses, evaluations = _build(width), _dataset(), [], []
    for indices in batches:
        optimizer.zero_grad()
        losses.append(0.0)
        for part in torch.tensor(indices).split(MICRO_BATCH_SIZE):
            x, category, y = data[part]
            loss = F.mse_loss(model(x, category), y) * len(part) / len(indices)
            loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        warm_up.step()
        with torch.no_grad():
            evaluations.append(_measure(model.eval(), data.tensors))
        model.train()
    return model.state_dict(), losses, evaluations


# On a Worker

SHARDS = 4


def _gradient(weights, shards):
    total = torch.zeros_like(weights)
    for shard in shards:
        x = torch.randn(8, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(shard))
        total += x.T @ (x @ weights - x.sum(1).sin()) / len(x)
    return total


def _check_collectives(worker):
    """Each kind, on arrays that are small enough to travel with the call, and on larger ones."""
    rank, size = worker.rank, worker.world_size
    for length in (3, 30_000):
        parts = [np.arange(length) + 7 * each for each in range(size)]
        for op, expected in (("sum", np.add), ("max", np.maximum), ("bxor", np.bitwise_xor), (np.subtract,) * 2):
            assert np.array_equal(worker.allreduce(parts[rank].copy(), op), expected.reduce(parts))
        assert np.array_equal(worker.broadcast(parts[rank].copy(), root=size - 1), parts[-1])
        assert np.array_equal(worker.broadcast(None if rank else parts[0]), parts[0])
        assert np.array_equal(worker.allgather(parts[rank]), np.concatenate(parts))
        uneven = [part[each:] for each, part in enumerate(parts)]
        for algorithm in ("ring", "broadcast"):
            assert np.array_equal(worker.allgather_v(uneven[rank], algorithm=algorithm)[0], np.concatenate(uneven))
    assert repr(worker.broadcast(None if rank else values())) == repr(values())
    worker.barrier()


def fit(folder, *, founder=False):
    """The weights travel by a variable, and the history by `checkpoint`."""
    weights, sizes = torch.full((3,), 1.0 if founder else torch.nan, dtype=torch.float64), []
    with elf.Worker(shards_per_batch=SHARDS) as worker:
        share, total = worker.add_global_variable("weights"), worker.add_weight_variable("gradient")
        worker.commit_and_join()
        while (batch := worker.begin_batch()).should_continue:
            try:
                if batch.needs_broadcast:
                    weights = share.execute(weights, torch.empty_like(weights))
                version, sizes = worker.load_checkpoint()
                assert version == worker.step
                gradient = total.execute_async(_gradient(weights, worker.shards)).result(_SECONDS)
                _die_on(_cue(sizes or []), worker)
                sizes = [*(sizes or []), worker.world_size]
                if _cue(sizes, after=1):
                    _check_collectives(worker)
                worker.checkpoint(sizes)
                if not worker.end_batch():
                    continue
            except elf.CollectiveError:
                continue
            weights -= 0.01 * gradient
            if _cue(sizes) == "finish":
                return {"weights": weights, "sizes": sizes, "leader": worker.finish()}
            _follow(_cue(sizes), worker, folder)
    return {"weights": weights, "sizes": sizes, "leader": False}


def fit_plainly(steps):
    weights = torch.ones(3, dtype=torch.float64)
    for step in range(steps):
        weights -= 0.01 * _gradient(weights, range(step * SHARDS, (step + 1) * SHARDS))
    return weights


# Pickles


def save_objects(folder):
    """Writes each public object that can be pickled to `NAME.pt`, as a user would. Returns the errors' names."""
    errors = [
        kind for kind in map(vars(elf).get, elf.__all__) if isinstance(kind, type) and issubclass(kind, Exception)
    ]
    objects = [
        elf.State(best=0.25, weights=torch.arange(3)),
        elf.Batch(True, False, 7),
        elf.testing.FaultPlan().on("allreduce", rank=0, outcomes=[True, False]),
        *(kind("the reason") for kind in errors),
    ]
    model = nn.Linear(1, 1)
    with elf.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), progress=False) as trainer:
        for step in trainer.steps(torch.ones(1, 1), batch_size=1, epochs=1):
            for x in step:
                step.backward(model(x).mean())
            for each in objects:
                trainer.save(each, folder / f"{type(each).__name__}.pt")
    return [kind.__name__ for kind in errors]
