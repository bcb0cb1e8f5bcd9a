"""A training script that goes on until a file appears, and the same training in plain PyTorch.

endless.py STOP_FILE CHECKPOINT_DIR [STEP_TO_CRASH_AT]
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import elf

sys.path.append(str(Path(__file__).parents[1]))  # as a Pod's script, it has no path to the tests
from support.regression import SAMPLES, assert_close, batches, build, dataset

PLAN = {"batch_size": 8, "max_steps": 100_000}


def learner(*, is_sharded=False):
    model = build()[0]
    if is_sharded:
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group()
        fully_shard(model)
    # So slow that it never converges, which would hide a step that was lost or done twice.
    return model, torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)


def train(stop, checkpoints, crash_at=-1):
    model, optimizer = learner(is_sharded="MASTER_ADDR" in os.environ)
    with elf.Trainer(model, optimizer, checkpoint_dir=checkpoints, progress=False) as trainer:
        for step in trainer.steps(dataset(), **PLAN):
            for x, y in step:
                assert step.index != int(crash_at), "a bad sample"
                step.backward(F.mse_loss(model(x), y))
                step.add(stop=int(Path(stop).exists()))
            optimizer.step()
            if step.totals["stop"]:
                break
            time.sleep(0.05)


def assert_as_in_one_process(checkpoints, at_least):
    saved = elf.load_checkpoint(checkpoints)
    assert saved["step"] >= at_least
    (model, optimizer), data = learner(), dataset()
    for indices in batches(SAMPLES, **PLAN | {"max_steps": saved["step"]}):
        x, y = data[indices]
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
    assert_close(saved["model"], model.state_dict())


if __name__ == "__main__":
    train(*sys.argv[1:])
