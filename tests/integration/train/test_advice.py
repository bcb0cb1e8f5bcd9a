"""A loop that runs without an error, and does not do what its author meant, gets one warning."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset

from support.both_ways import SAMPLES, Recipe, elastic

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


@warned
class UpdateEverySecondStep(Recipe):
    words = "steps without optimizer.step() are lost"

    def update(self, step):
        if step.index % 2:
            super().update(step)


@warned
class OneOfTwoSchedulersLeftOut(SchedulerLeftOut):
    def optimize(self):
        optimizers = super().optimize()
        self.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0])
        self.state["other"] = torch.optim.lr_scheduler.LinearLR(optimizers[0])
        return optimizers


@warned
class SchedulerMadeLate(Recipe):
    words, only_on_the_leader = SchedulerLeftOut.words, True

    def update(self, step):
        super().update(step)
        if step.index == 3:
            self.scheduler = torch.optim.lr_scheduler.LinearLR(self.optimizers[0])


@warned
class SchedulerInTheInnerLoop(Recipe):
    words = "learning rate changes in the inner loop"

    def loss(self, batch):
        self.optimizers[0].param_groups[0]["lr"] *= 0.9
        return super().loss(batch)


@warned
class GroupAddedUnderALambda(Recipe):
    words, only_on_the_leader = "will lack the new group's lr_lambda", True

    def optimize(self):
        optimizer = self.adam(self.model[2].parameters())
        self.state["scheduler"] = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        return [optimizer]

    def update(self, step):
        super().update(step)
        if step.index == 3:
            self.optimizers[0].add_param_group({"params": self.model[0].parameters()})


@warned
class ALossWithAnOptimizerOfItsOwn(OptimizerLeftOut):
    words = "steps on this worker's gradients alone"

    def optimize(self):
        self.scale = nn.Parameter(torch.ones(()))
        self.other = self.state["other"] = self.adam([self.scale])
        return Recipe.optimize(self)

    def loss(self, batch):
        return super().loss(batch) * self.scale


@warned
class ATeacherInTrainMode(Recipe):
    words = "a buffer of a module in state="

    def optimize(self):
        self.state["teacher"] = nn.BatchNorm1d(2).double()
        return super().optimize()

    def loss(self, batch):
        return super().loss(batch) * self.state["teacher"](batch[0].view(-1, 2)).square().mean()


@warned
class ClippedByAHook(Recipe):
    words = "hook sees only one part's gradient"

    def optimize(self):
        self.model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return super().optimize()


class Noisy(Subset):
    def __getitems__(self, indices):
        return [(x + self.generator.normal(), y) for x, y in map(self.dataset.__getitem__, indices)]


@warned
class ADatasetWithItsOwnGenerator(Recipe):
    words = "generator=dataset.generator"

    def dataset(self):
        self.data = Noisy(super().dataset(), range(SAMPLES))
        self.data.generator = np.random.default_rng(0)
        return self.data

    def prepare(self, step):
        assert step.index or self.data.generator.random() == np.random.default_rng(0).random()


def warnings(worker):
    return [line for line in worker.output.splitlines() if re.search(r"\[(warning|error)", line)]


@pytest.mark.parametrize("kind", CASES)
def test_one_warning_names_the_mistake(cluster, kind):
    workers = cluster.start(elastic, [{}, {}], kind)
    counts = [worker.result() and sum(kind.words in line for line in warnings(worker)) for worker in workers]
    assert counts == [1, 0 if hasattr(kind, "only_on_the_leader") else 1]


def test_a_sound_loop_gets_none(cluster):
    for worker in cluster.start(elastic, [{}, {}], Long):
        worker.result()
        assert not warnings(worker)
