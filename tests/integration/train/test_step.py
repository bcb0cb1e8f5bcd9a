"""What a `Step` says about its batch: its place, its totals and its loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import elf
from support.both_ways import assert_same, disturbed
from support.regression import SAMPLES, SCHEDULE, STEPS, batches, build, dataset


def observe(actor, micro_batch_size):
    model, optimizer, _ = build(actor.device)
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(range(SAMPLES), micro_batch_size=micro_batch_size, **SCHEDULE):
            for indices in step:
                step.add(samples=len(indices), total=indices.sum(), halves=np.float32(len(indices) / 2))
                step.add(samples=len(indices), histogram=F.one_hot(indices, SAMPLES).sum(0))
                actor.at("inside", step.index, trainer)
            actor.tell("step", (step.index, trainer.world_size))
            actor.tell("seen", (step.index, step.epoch, step.ends_epoch, step.is_last, step.indices, step.totals))
            actor.at("after", step.index, trainer)
    return trainer.run_id


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_a_step_describes_the_whole_batch_and_dropped_attempts_do_not_count(cluster, micro_batch_size):
    survivor, joiner = disturbed(cluster, micro_batch_size, function=observe)
    assert survivor.result() == joiner.result()
    expected = list(batches(SAMPLES, **SCHEDULE))
    assert len(survivor.told("seen")) == STEPS
    for index, epoch, ends_epoch, is_last, indices, totals in survivor.told("seen") + joiner.told("seen"):
        assert (epoch, ends_epoch, is_last, indices) == (index // 7, index % 7 == 6, index == 20, expected[index])
        assert totals.pop("histogram").tolist() == np.bincount(indices, minlength=SAMPLES).tolist()
        assert totals == {"samples": 2 * len(indices), "total": sum(indices), "halves": len(indices) / 2}


def count_tokens(actor, **options):
    model, optimizer, _ = build(actor.device)
    with elf.Trainer(model, optimizer, **options) as trainer:
        for step in trainer.steps(range(SAMPLES), micro_batch_size=3, **SCHEDULE):
            for indices in step:
                counts = torch.bincount(indices, minlength=10**6)
                step.add(counts=counts, halves=counts[:5000] / 2)
                actor.at("inside", step.index, trainer)
            expected = torch.bincount(torch.tensor(step.indices), minlength=10**6)
            assert torch.equal(step.totals["counts"], expected)
            assert torch.equal(step.totals["halves"], expected[:5000].double() / 2)
            actor.tell("step", (step.index, trainer.world_size))
            actor.at("after", step.index, trainer)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_million_counts_are_summed_through_kills_and_a_join(any_cluster, deterministic):
    survivor, _ = disturbed(any_cluster, function=count_tokens, deterministic=deterministic)
    assert len(survivor.told("step")) == STEPS


def weigh_nothing(actor, scaled):
    model, _, _ = build()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", enabled=scaled)
    with elf.Trainer(model, optimizer, scaler=scaler if scaled else None) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=2):
            for x, _ in step:
                step.backward(model(x).sum() * torch.nan, weight=0)
            scaler.step(optimizer)
            scaler.update()
    return model.state_dict(), step.loss


@pytest.mark.parametrize(("count", "scaled"), [(1, False), (2, False), (2, True)])
def test_a_whole_batch_of_weight_zero_changes_nothing(cluster, count, scaled):
    for worker in cluster.start(weigh_nothing, [{}] * count, scaled):
        assert_same(worker.result(), (build()[0].state_dict(), 0.0))
