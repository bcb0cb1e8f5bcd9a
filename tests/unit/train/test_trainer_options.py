"""What `Trainer` and `steps` refuse before joining, each with an error that names the alternative."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import elf
from support.regression import SCHEDULE, build, dataset


class Stream(IterableDataset):
    def __iter__(self):
        yield from dataset()


def linear(*others):
    return nn.Sequential(nn.Linear(5, 1), *others)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: nn.DataParallel(linear()), {}, "pass the plain model"),
        (lambda: linear(nn.SyncBatchNorm(1, process_group=object())), {}, "leave its process_group out"),
        (lambda: linear(nn.Linear(1, 1, device="meta")), {}, r"several devices \(cpu, meta\): use model.to"),
        (lambda: linear(nn.LazyLinear(1)), {}, "run one forward pass"),
        (linear, {"state": {"best": 0.5}}, "put plain values in elf.State"),
        (linear, {"state": {"notes": elf.State(log=print)}}, r"\['notes'\]\['log'\] is a builtin"),
        (linear, {"checkpoint_every": 5}, "needs a checkpoint_dir"),
        (linear, {"device": "cpu"}, "the device is the model's"),
    ],
)
def test_what_a_trainer_refuses(model, options, message):
    model = model()
    with pytest.raises(elf.UsageError, match=message):
        elf.Trainer(model, torch.optim.SGD(model.parameters()), **options)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Stream(), {"order": list}, "need indices, which a stream lacks"),
        (iter([]), {}, "an IterableDataset or an elf.Stream"),
        (DataLoader(dataset()), {}, "pass the dataset itself"),
        ([], {}, "has no samples"),
        (dataset(), {"sampler": range(5)}, "pass order="),
        (dataset(), {"batch_sampler": [[0]]}, "pass batches="),
        (dataset(), {"num_worker": 2}, "num_worker"),
        (dataset(), {"batch_size": 0}, "batch_size must be a whole number"),
        (dataset(), {"batch_size": 64, "drop_last": True}, "fewer than batch_size"),
        (dataset(), {"order": [0, 1]}, "order must be a function"),
        (dataset(), {"order": lambda *_: [0.5]}, "whole numbers"),
        (dataset(), {"order": lambda *_: [50]}, "the index 50, but the dataset has 50 samples"),
    ],
)
def test_what_steps_refuses(data, options, message):
    model, optimizer, _ = build()
    with pytest.raises(elf.UsageError, match=message), elf.Trainer(model, optimizer) as trainer:
        trainer.steps(data, **SCHEDULE | options)


def test_deterministic_needs_micro_batches():
    model, optimizer, _ = build()
    with pytest.raises(elf.UsageError, match="needs a micro_b"), elf.Trainer(model, optimizer, deterministic=True) as t:
        t.steps(dataset(), **SCHEDULE)
