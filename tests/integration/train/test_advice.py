"""A loop that runs without an error, and does not do what its author meant, gets one warning."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.both_ways import Recipe, elastic

CASES = []


def warned(kind):
    CASES.append(kind)
    return kind


class Long(Recipe):
    def step_options(self):
        return {"epochs": 8}


@warned
class NoBackward(Long):
    words = "step.backward() has had no effect"

    def backward(self, batch, step):
        self.loss(batch)


@warned
class NoUpdate(Long):
    words = "optimizer.step() has had no effect"

    def update(self, step):
        pass


@warned
class NoUpdateInAShortJob(NoUpdate):
    def step_options(self):
        return {"max_steps": 4}


@warned
class LeaderAskedTooEarly(Recipe):
    words = "'Logging from the leader' in docs/recipes.md"

    def dataset(self):
        assert not self.trainer.is_leader and not self.trainer.is_leader
        return super().dataset()


@warned
class SchedulerLeftOut(Recipe):
    words = "a scheduler that is not in state="

    def optimize(self):
        optimizers = super().optimize()
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 2)
        return optimizers


@warned
class OptimizerLeftOut(Recipe):
    words = "an optimizer that the Trainer was not given"

    def optimize(self):
        self.other = self.adam(self.model[0].parameters())
        return [self.adam(self.model[2].parameters())]

    def update(self, step):
        super().update(step)
        self.other.step()


@warned
class RateByRank(Recipe):
    words = "learning rates differ"

    def update(self, step):
        self.optimizers[0].param_groups[0]["lr"] = 0.01 * (1 + self.trainer.rank) * (step.index == 3)
        self.optimizers[0].zero_grad() if step.index == 3 else super().update(step)


@warned
class SummedLoss(Recipe):
    words = "was given a sum"

    def loss(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1], reduction="sum")


@warned
class IgnoredTargets(Recipe):
    words = "ignored targets, and no weight"

    def network(self):
        return nn.Linear(4, 3)

    def loss(self, batch):
        return F.cross_entropy(self.model(batch[0]), torch.arange(len(batch[0])) % 3, ignore_index=1)


@warned
class PassesCounted(Recipe):
    words = "a forward pass changes an attribute"

    def loss(self, batch):
        self.model.passes = getattr(self.model, "passes", 0) + 1
        return super().loss(batch)


def warnings(worker):
    return [line for line in worker.output.splitlines() if re.search(r"\[(warning|error)", line)]


@pytest.mark.parametrize("kind", CASES)
def test_one_warning_names_the_mistake(cluster, kind):
    for worker in cluster.start(elastic, [{}, {}], kind):
        worker.result()
        assert len([line for line in warnings(worker) if kind.words in line]) == 1


def test_a_sound_loop_gets_none(cluster):
    for worker in cluster.start(elastic, [{}, {}], Long):
        worker.result()
        assert not warnings(worker)
