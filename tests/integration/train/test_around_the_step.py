"""Totals, evaluation, saving, drift and the progress bar."""

import os
import pty
import re
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import elf
from support.both_ways import assert_same, disturbed
from support.harness import kill
from support.regression import PLAN, SAMPLES, STEPS, assert_close, assert_finished, batches, build, dataset, train


def observe(actor, micro_batch_size):
    model, optimizer, _ = build(actor.device)
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(range(SAMPLES), micro_batch_size=micro_batch_size, **PLAN):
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
    expected = list(batches(SAMPLES, **PLAN))
    assert len(survivor.told("seen")) == STEPS
    for index, epoch, ends_epoch, is_last, indices, totals in survivor.told("seen") + joiner.told("seen"):
        assert (epoch, ends_epoch, is_last, indices) == (index // 7, index % 7 == 6, index == 20, expected[index])
        assert totals.pop("histogram").tolist() == np.bincount(indices, minlength=SAMPLES).tolist()
        assert totals == {"samples": 2 * len(indices), "total": sum(indices), "halves": len(indices) / 2}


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


# Evaluation and saving


def measure(model, batch):
    x, y = batch
    errors = (model(x) - y).square()
    return {"error": errors.sum(), "count": len(x), "columns": x.sum(0), "each": errors.flatten().tolist()}


def evaluate(actor):
    """Validates after each epoch, and once more after the job has finished."""
    network, optimizer, _ = build(actor.device)
    model = nn.Sequential(network, nn.Dropout(0.5), nn.Dropout(0.5).eval())

    def validate(index):
        def fn(batch):
            assert not torch.is_grad_enabled()
            actor.at("evaluating", index, trainer)
            return measure(model, batch)

        totals = trainer.evaluate(dataset(23), fn, micro_batch_size=2)
        assert [layer.training for layer in model] == [True, True, False]
        with torch.no_grad():
            expected = measure(network, [tensor.to(actor.device) for tensor in dataset(23).tensors])
        assert_close(totals, expected | {"error": expected["error"].item()})
        actor.tell("totals", (totals, torch.rand((), device=actor.device)))

    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset(), **PLAN):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            if step.ends_epoch:
                validate(step.index)
    validate(None)
    return True


def test_an_evaluation_counts_each_sample_once_through_kills(any_cluster):
    scripts = [{("evaluating", 6): kill}, {}, {("evaluating", 20): kill}, {}]
    _, a, _, b = any_cluster.start(evaluate, scripts)
    assert a.result() and b.result()
    assert len(a.told("totals")) == 4
    assert_same(a.told("totals")[:3], b.told("totals")[:3])


class Fatal:
    """Kills the worker that is saving it, if its script says so."""

    def __init__(self, actor):
        self.actor = actor

    def __reduce__(self):
        self.actor.tell("writing")
        self.actor.at("writing", 0)
        return str, (self.actor.name,)


def save(actor, path):
    model, optimizer, _ = build()
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=2):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            if step.index == 0:
                trainer.save({"model": model.state_dict(), "writer": Fatal(actor)}, path)
                saved = torch.load(path, weights_only=False)
                assert_same(saved["model"], model.state_dict())
    trainer.save(Fatal(actor), path.with_name("final.pt"))
    return saved["writer"], trainer.is_leader


def test_one_member_saves_and_another_takes_over_if_it_dies(cluster, tmp_path):
    path = tmp_path / "new folder" / "best.pt"
    _, b, c = cluster.start(save, [{("writing", 0): kill}, {}, {}], path)
    assert b.result()[0] == c.result()[0] == b.name
    (leader,) = [worker for worker in (b, c) if worker.result()[1]]
    assert torch.load(path.with_name("final.pt"), weights_only=False) == leader.name
    assert len(b.told("writing") + c.told("writing")) == 2


# Drift


def flip_a_bit(actor, trainer):
    trainer._training.model[2].weight.detach().view(torch.int64)[0, 3] ^= 1


def test_drift_by_one_bit_is_named_and_repaired_from_the_oldest(any_cluster):
    workers = any_cluster.start(train, [{}, {}, {("after", 7): flip_a_bit}], drift_every=5)
    assert_finished(workers)
    (line,) = [line for line in workers[0].output.splitlines() if "drifted" in line]
    assert re.search(r"drifted=w2 tensors=2.weight count=1 source=w0", line)
    assert "drifted" in workers[2].output and "drifted" not in workers[1].output


# Progress


def train_on_a_terminal(actor, **options):
    ours, theirs = pty.openpty()
    shown = []

    def read():
        with suppress(OSError):  # how a terminal says that its other end is closed
            while data := os.read(ours, 4096):
                shown.append(data)

    reader = threading.Thread(target=read)
    reader.start()
    with open(theirs, "w") as sys.stderr:
        train(actor, **options)
    sys.stderr = sys.__stderr__
    reader.join()
    return b"".join(shown).decode()


def test_the_leader_draws_a_bar_on_a_terminal_and_its_successor_goes_on(cluster):
    terminal = {"TERM": "xterm", "COLUMNS": "100"}
    _, b, c = cluster.start(train_on_a_terminal, [{("inside", 3): kill}, {}, {}], env=terminal)
    assert re.search(r"━+.* step 21/21  loss [\d.e-]+  [\d,.]+ samples/s  2 workers", b.result())
    assert b.result().rindex("\x1b[?25h") > b.result().rindex("\x1b[?25l")  # the cursor is back
    assert "progress" not in b.result()
    assert "samples/s" not in c.result()


def test_the_bar_can_be_switched_off(cluster):
    assert "samples/s" not in cluster.spawn(train_on_a_terminal, progress=False).result()


def test_elsewhere_the_leader_logs_plain_lines(cluster):
    a, b = cluster.start(train, [{}, {}])
    assert_finished([a, b])
    assert re.search(r"progress .*step=21/21 loss=[\d.e-]+ samples_per_second=[\d.]+ workers=2\n", a.output)
    assert "\x1b" not in a.output
    assert "progress" not in b.output
