"""A compiled model's gradients are sent during its backward pass, if it is compiled by block or may be split."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import elf
from elf._comm.group import Group
from elf._sync import buckets
from support.harness import kill
from support.regression import assert_close, batches, dataset

SCHEDULE = {"batch_size": 8, "max_steps": 4}


def build(device="cpu"):
    torch.manual_seed(0)
    hidden = [layer for _ in range(3) for layer in (nn.Tanh(), nn.Linear(400, 400))]  # over 1 MiB each
    model = nn.Sequential(nn.Linear(5, 400), *hidden, nn.Linear(400, 1)).to(device, torch.float64)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def noting_backward_passes(name, events):
    def backend(graph, inputs):
        compiled = torch._dynamo.lookup_backend(name)(graph, inputs)

        def run(*arguments):
            outputs = compiled(*arguments)
            last = [each for each in outputs if isinstance(each, torch.Tensor)][-1]
            last.register_hook(lambda _: events.append("backward"))
            return outputs

        return run

    return backend


def train(actor, how):
    events, start = [], Group.start_allreduce
    patch.object(Group, "start_allreduce", lambda *given: events.append("allreduce") or start(*given)).start()
    patch.object(buckets, "BUCKET_BYTES", 1 << 20).start()
    torch._inductor.config.compile_threads = 1
    model, optimizer = build(actor.device)
    backend = "inductor" if actor.device.type == "cuda" else "aot_eager"
    compile_ = partial(torch.compile, backend=noting_backward_passes(backend, events))
    compiled = nn.Sequential(compile_(model[:4]), compile_(model[4:])) if how == "by block" else compile_(model)

    def loss(part):
        return F.mse_loss(compiled(part[0]), part[1])

    with elf.Trainer(model, optimizer, split_compiled_graphs=how != "by block") as trainer:
        warm_up = (lambda part: loss(part).backward()) if how == "split in warm_up" else None
        for step in trainer.steps(dataset(), **SCHEDULE, warm_up=warm_up):
            events.clear()
            for part in step:
                step.backward(loss(part))
                actor.at("inside", step.index, trainer)
            optimizer.step()
            actor.tell("events", events)
            assert DistributedDataParallel._get_active_ddp_module() is None
    return model.state_dict()


@pytest.mark.parametrize("how", ["by block", "split", "split in warm_up"])
@pytest.mark.long
def test_it_overlaps_and_follows_a_change_of_shares(any_cluster, how):
    survivor, _ = any_cluster.start(train, [{}, {("inside", 2): kill}], how)
    model, optimizer = build()
    for indices in batches(len(data := dataset()), **SCHEDULE):
        x, y = data[indices]
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    assert_close(survivor.result(), model.state_dict())
    events = survivor.told("events")[1]
    assert "backward" in events[events.index("allreduce") :], events


def stop_gradient(actor):
    model, optimizer = build()

    @torch.compile(backend="aot_eager")
    def forward(x):
        hidden = model[:2](x)
        target = model[2](hidden)
        return model[4:](hidden + model[4](hidden) + target.detach())

    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset(), **SCHEDULE):
            for x, y in step:
                step.backward(F.mse_loss(forward(x), y))
            optimizer.step()
    return model[2].weight.grad


def test_a_graph_is_left_whole_unless_asked_so_a_stopped_gradient_stays_none(cluster):
    assert cluster.spawn(stop_gradient).result() is None
