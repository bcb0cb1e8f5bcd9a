"""A worker with other data or other settings is refused by name. One that differs harmlessly is not."""

import os
import random

import pytest
import torch
from torch import nn

import elf
from support import regression
from support.harness import await_go, pause, prepared, wait_until

FILES = [f"{number}.bin" for number in range(40)]


class Files:
    """As `os.listdir` gives them on some host. Each sample also has a random crop and a path."""

    def __init__(self, names=FILES, root="/data", rounding=0.0):
        self.names, self.root, self.rounding = names, root, rounding

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        x = torch.tensor([1.0, int(name.removesuffix(".bin"))]).sin() * (1 + self.rounding)
        return {"x": x, "path": f"{self.root}/{name}", "crop": random.random(), "noise": os.urandom(8)}


def train(actor, data=None, lr=0.1, decay=0.0, gamma=0.9, dropout=0.0, max_steps=12, **options):
    model = nn.Sequential(nn.Linear(2, 1), nn.Dropout(dropout))
    optimizer = torch.optim.SGD(model.parameters(), lr, weight_decay=decay)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)
    with elf.Trainer(model, optimizer, state={"scheduler": scheduler}, **options) as trainer:
        for step in trainer.steps(data or Files(), batch_size=8, max_steps=max_steps):
            for batch in step:
                step.backward(model(batch["x"]).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.param_groups[0]["weight_decay"] += 0.01
            actor.at("after", step.index, trainer)
    return trainer.world_size


OTHER_ORDER = {"data": Files(FILES[::-1])}


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        (OTHER_ORDER, r"the sample at index \d+"),
        ({"data": Files(rounding=0.1)}, r"the sample at index \d+, in \['x'\]"),
        ({"lr": 0.2}, r"learning rate, lr, is 0.2 here.* 0.1 in"),
        ({"decay": 0.5}, "weight_decay is 0.5"),
        ({"gamma": 0.5}, r"state\['scheduler'\].gamma is 0.5"),
        ({"dropout": 0.5}, "Dropout.p is 0.5"),
    ],
)
def test_a_joiner_that_differs_is_refused(cluster, difference, words):
    first = cluster.spawn(train, script={("after", 3): pause})
    first.reached("after", 3)
    with pytest.raises(elf.Refused, match=words):
        raise cluster.spawn(train, **difference).error()
    first.resume()
    assert first.result() == 1


def test_at_the_start_the_odd_one_is_refused_though_it_came_first(cluster):
    odd = cluster.spawn(train, initial_workers=3, **OTHER_ORDER)
    wait_until(lambda: odd.name in cluster.workers())
    others = [cluster.spawn(train, initial_workers=3) for _ in range(2)]
    assert isinstance(odd.error(), elf.Refused)
    assert [each.result() for each in others] == [2, 2]


@pytest.mark.parametrize(
    "difference",
    [{}, {"data": Files(root="/mnt/other")}, {"data": Files(rounding=2e-7)}, OTHER_ORDER | {"check_data": False}],
    ids=["only what the job has changed", "another mount", "rounding", "unchecked"],
)
def test_a_joiner_that_differs_harmlessly_is_admitted(cluster, difference):
    first = cluster.spawn(train, script={("after", 3): await_go})
    first.reached("after", 3)
    assert cluster.spawn(train, **difference).result() == first.result() == 2


def pretend_another_torch(actor):
    torch.__version__ = "2.99.0"


def pretend_another_nccl(actor):
    torch.cuda.nccl.version = lambda: (2, 99, 0)


def test_another_torch_is_a_warning(cluster):
    workers = [cluster.spawn(prepared, each, train, initial_workers=2) for each in ([], [pretend_another_torch])]
    assert [worker.result() for worker in workers] == [2, 2]
    (event,) = cluster.events("warning")
    assert "torch's version" in event.reason and "2.99.0" in event.reason


@pytest.mark.gpu
def test_another_nccl_is_refused(make_cluster):
    cluster = make_cluster(device="cuda:0")
    cluster.spawn(regression.train, script={("after", 3): pause}).reached("after", 3)
    with pytest.raises(elf.Refused, match=r"NCCL's version is 2\.99\.0 here"):
        raise cluster.spawn(prepared, [pretend_another_nccl], regression.train).error()


@pytest.mark.parametrize(("difference", "warnings"), [({}, 0), (OTHER_ORDER, 1)])
def test_a_resume_on_changed_data_only_warns(cluster, tmp_path, difference, warnings):
    cluster.spawn(train, max_steps=3, checkpoint_dir=tmp_path, job="first").result()
    resumed = cluster.spawn(train, checkpoint_dir=tmp_path, job="second", **difference)
    assert resumed.result() == 1
    assert resumed.output.count("resuming on data that has changed") == warnings
