"""Small streams, and the batches that they must give, worked out sample by sample in plain Python."""

import itertools
import json
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

import elf
from elf._base.seeding import derive_seed
from elf._data.shuffle import Shuffle, permutation
from support import regression

SIZES = (23, 0, 41, 7, 30, 19)  # records in each shard
SCHEDULE = {"batch_size": 8, "epochs": 2}


def epoch_of(stream, epoch, seed, shuffle):
    """Each sample with its lane, in the order in which batches take them."""
    count, lanes = len(stream.shards), stream.lanes
    order = Shuffle(count, seed, epoch)[:count] if shuffle else range(count)

    def samples_of(lane):
        for place in range(lane * count // lanes, (lane + 1) * count // lanes):
            records = iter(stream.read(stream.shards[order[place]]))
            for number in itertools.count():
                if not (window := list(itertools.islice(records, stream.window))):
                    break
                if stream.transform:
                    shard_seed = derive_seed(seed, "shard", epoch, order[place])
                    own = torch.Generator().manual_seed(derive_seed(shard_seed, "generator", number * stream.window))
                    window = list(stream.transform(window, own))
                if shuffle:
                    window = [
                        window[i] for i in permutation(len(window), derive_seed(seed, "window", epoch, place, number))
                    ]
                yield from ((lane, sample) for sample in window)

    return (each for turn in itertools.zip_longest(*map(samples_of, range(lanes))) for each in turn if each)


def batches(stream, *, batch_size, epochs=None, max_steps=None, seed=0, shuffle=True, drop_last=False, skip=()):
    """Each step's index, epoch and samples."""
    size_at, step = batch_size if callable(batch_size) else lambda _: batch_size, 0
    for epoch in range(epochs) if epochs else itertools.count():
        samples = epoch_of(stream, epoch, seed, shuffle)
        while step != max_steps and (batch := list(itertools.islice(samples, size_at(step)))):
            if drop_last and len(batch) < size_at(step):
                break
            if step not in skip:
                yield step, epoch, [sample for _, sample in sorted(batch, key=lambda each: each[0])]
            step += 1
        if step == max_steps:
            return


# A regression on files of JSON lines


def write_shards(folder, sizes=SIZES):
    folder.mkdir(exist_ok=True)
    numbers = itertools.count()
    for shard, size in enumerate(sizes):
        lines = [json.dumps({"id": next(numbers)}) + "\n" for _ in range(size)]
        (folder / f"part-{shard}.jsonl").write_text("".join(lines))
    return sorted(folder.glob("*.jsonl"))


def tally(what):
    """Leaves a line in the file that $TALLY names."""
    if path := os.environ.get("TALLY"):
        with open(path, "a") as file:
            file.write(f"{os.environ['ELF_NAME']} {what}\n")


def tallied(path, what):
    """By whom, each time."""
    return [name for name, each in map(str.split, Path(path).read_text().splitlines()) if each == what]


def read_lines(path):
    with open(path) as file:
        for line in file:
            tally("read")
            yield json.loads(line)


class SeekingLines:
    def __init__(self, path):
        self._path, self._offset = path, 0

    def __iter__(self):
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                self._offset += len(line)
                tally("read")
                yield json.loads(line)

    def state_dict(self):
        return {"offset": self._offset}

    def load_state_dict(self, state):
        self._offset = state["offset"]


def to_samples(records, generator):
    """Filters, and draws noise."""
    for record in records:
        tally("transform")
        if record["id"] % 7 != 3:
            x = (torch.arange(1.0, 6, dtype=torch.float64) * record["id"]).sin()
            yield record["id"], x + 0.1 * torch.randn(5, generator=generator, dtype=torch.float64), x.sum()[None].cos()


def stream_of(paths, read=read_lines, **options):
    return elf.Stream(paths, read, **{"lanes": 3, "window": 5, "transform": to_samples} | options)


def plain(stream, **schedule):
    """The weights of one plain process, and each step's ids."""
    (model, optimizer, warm_up), ids = regression.build(), {}
    for index, _, samples in batches(stream, **SCHEDULE | schedule):
        numbers, x, y = default_collate(samples)
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        warm_up.step()
        ids[index] = numbers.tolist()
    return model.state_dict(), ids


def train(actor, data, schedule=None, **trainer_options):
    """Like `regression.train`. It tells the ids in each part that it has had, by step and offset."""
    model, optimizer, warm_up = regression.build(actor.device)
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}, **trainer_options) as trainer:
        for step in trainer.steps(data() if callable(data) else data, **SCHEDULE | (schedule or {})):
            actor.at("before", step.index, trainer)
            parts = {}
            for ids, x, y in step:
                step.backward(F.mse_loss(model(x), y))
                parts[step.index, step.offset] = ids.tolist()
                actor.at("inside", step.index, trainer)
            optimizer.step()
            warm_up.step()
            assert step.indices is None
            actor.tell("parts", parts)
            actor.tell("step", (step.index, trainer.world_size))
            actor.at("after", step.index, trainer)
    return model.state_dict()


def assert_trained(processes, stream, **schedule):
    """They have one plain process's weights, and each part that they had was that stretch of its batch."""
    weights, ids = plain(stream, **schedule)
    for process in processes:
        regression.assert_close(process.result(), weights)
        for parts in process.told("parts"):
            assert all(part == ids[index][offset : offset + len(part)] for (index, offset), part in parts.items())
