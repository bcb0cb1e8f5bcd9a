"""Small mistakes in options get the obvious result, or an error that names the cause."""

import math
import re
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch

import elf
from elf._base.settings import resolve, seconds, whole_number


def train(trainer_options=None, **options):
    """The number of steps, of which there are two an epoch. It breaks out at five."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with elf.Trainer(model, optimizer, **trainer_options or {}) as trainer:
        for step in trainer.steps(torch.ones(4, 1), **{"batch_size": 2} | options):
            for x in step:
                step.backward(model(x).mean())
            optimizer.step()
            if step.index == 4:
                break
    return step.index + 1


@pytest.mark.parametrize("value", [3.0, np.float32(3), np.int8(3), np.array(3), torch.tensor(3), torch.tensor(3.0)])
def test_a_whole_number_of_any_type(value):
    for number in (whole_number("n", value), resolve("127.0.0.1:1", initial_workers=value).initial_workers):
        assert (type(number), number) == (int, 3)
    assert seconds("t", value) == 3


@pytest.mark.parametrize("value", [2.5, math.nan, math.inf, "3", True, torch.tensor(True), torch.ones(2), 3j, None])
def test_what_is_no_whole_number(value):
    with pytest.raises(elf.UsageError, match="n must be a whole number"):
        whole_number("n", value)


def test_a_large_integer_stays_exact():
    assert whole_number("seed", 10**400 + 1) == 10**400 + 1


def test_a_timeout_may_be_a_timedelta():
    assert resolve(step_timeout=timedelta(minutes=2)).step_timeout == 120


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"epochs": sys.maxsize}, 5),
        ({"epochs": sys.maxsize, "max_steps": 3e0}, 3),
        ({"max_steps": 1e30}, 5),
        ({"epochs": math.inf, "max_steps": math.inf}, 5),
        ({"epochs": torch.tensor(2), "max_steps": math.inf, "batch_size": 2.0, "seed": np.float64(1)}, 4),
        ({"epochs": 1, "unused": None}, 2),
    ],
)
def test_limits(options, steps):
    assert train(**options) == steps


def test_names_are_trimmed():
    settings = resolve(job=" b ", name="w\n", host=" 127.0.0.1 ")
    assert (settings.job, settings.name, settings.host) == ("b", "w", "127.0.0.1")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: train({"chekpoint_dir": "x"}),
            "Trainer() has no option 'chekpoint_dir'; did you mean checkpoint_dir?",
        ),
        (lambda: train({"step_timout": 1}), "did you mean step_timeout?"),
        (lambda: train(epoch=1), "steps() has no option 'epoch'; did you mean epochs?"),
        (lambda: train(num_worker=1), "did you mean num_workers?"),
        (lambda: elf.Worker(shard_per_batch=1), "did you mean shards_per_batch?"),
        (lambda: elf.Worker(zzz=1), "Worker() has no option 'zzz'"),
    ],
)
def test_a_misspelt_option(call, message):
    with pytest.raises(elf.UsageError, match=re.escape(message) + "$"):
        call()


@pytest.mark.parametrize(("platform", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_training_needs_linux(monkeypatch, platform, name):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(sys, "platform", platform)
    for make in (elf.Worker, lambda: elf.Trainer(model, optimizer)):
        with pytest.raises(elf.UsageError, match=f"Linux only, and this is {name}"):
            make()
