"""A small float64 regression, trained with elf and in plain PyTorch. Most fault tests compare the two."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import elf
from elf._data.plan import Cursor
from elf._data.schedule import BatchSchedule

SAMPLES = 50
SCHEDULE = {"batch_size": 8, "epochs": 3}  # seven steps an epoch, the last of two samples
STEPS = 21


def dataset(samples=SAMPLES):
    x = torch.randn(samples, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True).sin())


def build(device="cpu", width=16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 1)).to(device, torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    return model, optimizer, warm_up


def batches(length, **options):
    """Each step's dataset indices."""
    schedule, cursor = BatchSchedule(length, **options), Cursor()
    while not schedule.is_over(cursor):
        yield schedule.indices(cursor, range(schedule.size(cursor)))
        cursor = schedule.after(cursor)


def plain(width=16, **schedule):
    model, optimizer, warm_up = build(width=width)
    data = dataset()
    for indices in batches(SAMPLES, **SCHEDULE | schedule):
        x, y = data[indices]
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        warm_up.step()
    return model.state_dict()


def train(actor, schedule=None, width=16, samples=SAMPLES, **trainer_options):
    """Its script's places are "before", "inside" (after the backward pass), "committed" and "after"."""
    model, optimizer, warm_up = build(actor.device, width)
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}, **trainer_options) as trainer:
        for step in trainer.steps(dataset(samples), **SCHEDULE | (schedule or {})):
            actor.at("before", step.index, trainer)
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
                step.add(samples=len(x))
                actor.at("inside", step.index, trainer)
            actor.at("committed", step.index, trainer)
            optimizer.step()
            warm_up.step()
            assert step.totals["samples"] == len(step.indices)
            actor.tell("step", (step.index, trainer.world_size))
            if actor.at("after", step.index, trainer) == "break":
                break
    return {"weights": model.state_dict(), "leader": trainer.is_leader, "run_id": trainer.run_id}


def assert_close(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-8, check_device=False)


def assert_finished(processes, **schedule):
    """All exited with 0 and hold the same bits, those of one plain process up to rounding; and one leads."""
    results = [process.result() for process in processes]
    assert_close(results[0]["weights"], plain(**schedule))
    for result in results[1:]:
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
    assert sum(result["leader"] for result in results) == 1
    assert len({result["run_id"] for result in results}) == 1


def sizes(process):
    """The successive world sizes that it trained at."""
    seen = [size for _, size in process.told("step")]
    return [size for place, size in enumerate(seen) if not place or size != seen[place - 1]]


def saved_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("step-*.pt"))
