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


class Lazy(nn.Linear):
    """Its first pass leaves a trace of every kind."""

    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("table", torch.zeros(1))
        self.register_buffer("resized", torch.zeros(0))
        self.register_buffer("cache", None, persistent=False)
        self.is_set_up, self.by_shape, self.passes = False, {"nested": []}, torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        if not self.is_set_up:
            self.is_set_up, self.cache, self.derived = True, self.bias.detach() * 2, self.bias.detach() * 3
            self.table.add_(1)
            self.resized.resize_(len(x)).fill_(len(x))
            self.weight.register_hook(lambda gradient: gradient * 2)
        self.by_shape["nested"].append(self.by_shape.setdefault(x.shape, self.bias.item()))
        self.passes += 1
        noise = torch.rand((), generator=self.generator)
        return super().forward(x) * (self.cache + self.derived + sum(self.by_shape["nested"]) + self.passes + noise)


def warm_up_only(model, fn, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with elf.Trainer(model, optimizer, **options) as trainer:
        warm_up = lambda x: fn(x, optimizer)  # noqa: E731
        return trainer.steps(torch.ones(4, 1), batch_size=4, micro_batch_size=2, warm_up=warm_up)


def test_a_model_is_as_new_even_for_other_weights():
    model, cold = Lazy(), Lazy()
    warm_up_only(model, lambda x, _: model(x).sum().backward())
    model.load_state_dict(cold.state_dict())  # as a joiner does
    for each in (model, cold):
        each(torch.ones(3, 1)).sum().backward()
    torch.testing.assert_close((model.weight.grad, model.state_dict()), (cold.weight.grad, cold.state_dict()))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda _, optimizer: optimizer.step(), r"take optimizer.step\(\) out"),
        (lambda _, optimizer: optimizer.param_groups[0]["params"][1].data.add_(1), "changed the parameter bias"),
    ],
)
def test_what_cannot_be_undone_is_refused(fn, words):
    with pytest.raises(elf.UsageError, match=words):
        warm_up_only(nn.Linear(1, 1), fn)


def test_it_runs_with_the_algorithms_of_the_steps():
    seen, is_on = [], torch.are_deterministic_algorithms_enabled
    warm_up_only(nn.Linear(1, 1), lambda *_: seen.append(is_on()), deterministic=True)
    assert seen == [True] and not is_on()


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
