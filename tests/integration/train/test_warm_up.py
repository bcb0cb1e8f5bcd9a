"""`steps(warm_up=)` runs before a worker joins, and leaves no trace."""

import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import elf
from support import regression
from support.both_ways import Recipe, assert_as_plain
from support.harness import await_go, wait_until


class WarmedUp(Recipe):
    in_parts = True

    def network(self):
        norm = nn.Sequential(nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten())
        return nn.Sequential(nn.Linear(4, 8), norm, nn.Dropout(), nn.Linear(8, 1))

    def step_options(self):
        return {"micro_batch_size": 2, "warm_up": lambda part: self.loss(part).backward()}


def test_the_weights_are_those_of_one_process_that_never_warmed_up(any_cluster):
    assert_as_plain(any_cluster, WarmedUp)


def draw():
    return torch.rand(1).item(), np.random.rand(), random.random()


def test_gradients_and_generators_are_put_back():
    def seed():
        return torch.manual_seed(1), np.random.seed(1), random.seed(1)

    model, parts = nn.Linear(1, 1), []
    model.bias.grad = gradient = torch.zeros(1)
    with elf.Trainer(model, torch.optim.SGD(model.parameters())) as trainer:
        seed()
        warm_up = lambda x: (parts.append(x), draw(), model(x).sum().backward())  # noqa: E731
        trainer.steps(torch.arange(6.0)[:, None], batch_size=4, shuffle=False, warm_up=warm_up)
        assert draw() == (seed() and draw())
        assert model.weight.grad is None and model.bias.grad is gradient and not gradient.any()
    assert [part.flatten().tolist() for part in parts] == [[0, 1, 2, 3]]


def cold_start(actor, warm):
    model, optimizer, _ = regression.build()
    seconds = [2.5 if actor.name == "joiner" else 0]

    def loss(part):
        time.sleep(seconds.pop() if seconds else 0)
        return F.mse_loss(model(part[0]), part[1])

    def warm_up(part):
        actor.tell("warming", len(part[0]))
        loss(part).backward()

    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(regression.dataset(), warm_up=warm_up if warm else None, **regression.SCHEDULE):
            for part in step:
                step.backward(loss(part))
            optimizer.step()
            actor.at("after", step.index, trainer)


@pytest.mark.parametrize("warm", [False, True])
def test_a_slow_first_step_gets_a_hint_unless_it_was_warmed_up(cluster, warm):
    first = cluster.spawn(cold_start, warm, script={("after", 1): await_go})
    first.reached("after", 1)
    wait_until(lambda: cluster.job().members)
    joiner = cluster.spawn(cold_start, warm, name="joiner")
    joiner.result()
    assert ("steps(warm_up=fn)" in joiner.output) != warm
    assert joiner.told("warming") == [4] * warm  # its share of a batch of 8
