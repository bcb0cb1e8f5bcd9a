"""Shares follow the workers' real speeds."""

import time

import torch.nn.functional as F
from torch import nn

import elf
from support.regression import assert_finished, build, dataset

SCHEDULE = {"batch_size": 10, "epochs": 3}


def train(actor, batch_norm=False):
    model, optimizer, warm_up = build()
    if batch_norm:
        model[1].unused = nn.BatchNorm1d(1)
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}) as trainer:
        for step in trainer.steps(dataset(), **SCHEDULE):
            for x, y in step:
                time.sleep(0.015 * len(x) * trainer.rank)  # rank 1 is a slow machine
                step.backward(F.mse_loss(model(x), y))
                actor.tell("samples", len(x))
            optimizer.step()
            warm_up.step()
    return {"weights": model.state_dict(), "leader": trainer.is_leader, "run_id": trainer.run_id}


def test_a_slow_worker_gets_less_and_the_weights_are_the_same(cluster):
    fast, slow = cluster.start(train, [{}, {}])
    assert_finished([fast, slow], **SCHEDULE)
    assert slow.told("samples")[0] == 5 > slow.told("samples")[-1]
    assert "the members' speeds differ" in slow.output


def test_batch_norm_keeps_the_shares_even(cluster):
    _, slow = cluster.start(train, [{}, {}], batch_norm=True)
    slow.result()
    assert slow.told("samples") == [5] * 15
