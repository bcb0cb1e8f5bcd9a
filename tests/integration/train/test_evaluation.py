"""`trainer.evaluate` and `trainer.save`, through kills."""

import torch
import torch.nn.functional as F
from torch import nn

import elf
from support.both_ways import assert_same
from support.devices import also_on_fake_nccl
from support.harness import kill
from support.regression import SCHEDULE, assert_close, build, dataset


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
        for step in trainer.steps(dataset(), **SCHEDULE):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            if step.ends_epoch:
                validate(step.index)
    validate(None)
    return True


@also_on_fake_nccl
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
