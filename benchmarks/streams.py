"""Samples a second from shards of text that are tokenised and packed on the way, beside DataLoader."""

import itertools
import json
import os
import random
import sysconfig
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from tokenizers import Tokenizer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import elf
from benchmarks import contestants
from benchmarks.arena import Arena, ask
from benchmarks.contestants import Seat
from benchmarks.report import Options, Report, judged, median_interval

_TOKENIZER = "distilbert/distilgpt2"
_SHARDS, _RECORDS, _CHARACTERS = 16, 2000, 500  # a shard, and a record
_ROW, _ROWS_EACH = 256, 32
_DDP, _BARE = "DataLoader and DDP", "DataLoader, with no sum of gradients"
_ENTRANTS = (_DDP, "elf, the same dataset", "elf.Stream", _BARE)


def write_shards(folder: Path, shards: int, records: int) -> list[str]:
    """Their text is the source of Python's library."""
    text = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    starts = itertools.cycle(range(0, len(text) - _CHARACTERS, _CHARACTERS))
    for shard in range(shards):
        lines = (json.dumps({"text": text[start : start + _CHARACTERS]}) for start in itertools.islice(starts, records))
        (folder / f"{shard:02}.jsonl").write_text("\n".join(lines))
    return sorted(map(str, folder.glob("*.jsonl")))


def read(path: str) -> Iterator[dict[str, str]]:
    with open(path) as file:
        yield from map(json.loads, file)


def load_tokenizer() -> Tokenizer:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return Tokenizer.from_pretrained(_TOKENIZER)


def pack(tokenizer: Tokenizer, texts: list[str]) -> list[torch.Tensor]:
    tokens = torch.tensor([token for each in tokenizer.encode_batch_fast(texts) for token in each.ids])
    return [row for row in tokens.split(_ROW) if len(row) == _ROW]


def small_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    """So that the data is the limit."""
    model = nn.Linear(_ROW, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.0)


def run(options: Options, report: Report) -> None:
    with Arena() as outer:
        paths = write_shards(outer.folder, _SHARDS, _RECORDS // (10 if options.tiny else 1))
        rows = outer.spawn("a count", _count_rows, paths).receive()
        for workers, loaders in itertools.product((1, 2), (0, 1)):
            name = f"{workers} worker{'s' * (workers > 1)}, num_workers={loaders}"
            if options.only not in name:
                continue
            steps = min(sum(rows[rank::workers]) for rank in range(workers)) // _ROWS_EACH  # until a rank runs out
            rates = defaultdict(list)
            with report.attempt(name):
                for _ in range(options.trials or 5):
                    for entrant in random.sample(_ENTRANTS, len(_ENTRANTS)):
                        rates[entrant].append(_trial(entrant, paths, workers, loaders, steps))
                _show(name, rates, report)


def _count_rows(pipe: Connection, paths: list[str]) -> None:
    tokenizer = load_tokenizer()
    pipe.send([len(pack(tokenizer, [each["text"] for each in read(path)])) for path in paths])


def _trial(entrant: str, paths: list[str], workers: int, loaders: int, steps: int) -> float:
    """A whole run, since in short turns the one that reads further ahead would gain."""
    with Arena() as arena:
        seat = contestants.open_job(arena, "elf", workers)
        arguments = (entrant, paths, seat, loaders, steps)
        team = [arena.spawn(f"{entrant} {rank}", _work, rank, *arguments) for rank in range(workers)]
        for process in team:
            process.receive()
        samples, seconds = zip(*ask(team), strict=True)
        return sum(samples) / max(seconds)


def _work(pipe: Connection, rank: int, entrant: str, paths: list[str], seat: Seat, loaders: int, steps: int) -> None:
    """One epoch, from the first read on."""
    tokenizer, workers, (model, optimizer) = load_tokenizer(), seat.terms.workers, small_model()
    data: Any = datasets.load_dataset("json", data_files=paths, split="train", streaming=True)
    data = data.map(lambda batch: {"row": pack(tokenizer, batch["text"])}, batched=True, remove_columns="text")
    loading = {"num_workers": loaders, "multiprocessing_context": "fork" if loaders else None}
    if entrant == "elf.Stream":
        data = elf.Stream(paths, read, transform=partial(_pack_records, tokenizer))
    if entrant == _DDP:
        dist.init_process_group("gloo", f"file://{seat.terms.folder}/store", rank=rank, world_size=workers)
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    pipe.send("ready")
    pipe.recv()
    samples = 0
    if entrant in (_DDP, _BARE):
        loader = DataLoader(split_dataset_by_node(data, rank, workers), _ROWS_EACH, **loading)
        batches, began = itertools.islice(loader, steps), time.monotonic()
        for batch in batches:
            samples += len(batch["row"])
            optimizer.zero_grad()
            model(batch["row"].float()).mean().backward()
            optimizer.step()
        return pipe.send((samples, time.monotonic() - began))
    with elf.Trainer(model, optimizer, controller=seat.address, initial_workers=workers) as trainer:
        epoch, began = trainer.steps(data, batch_size=_ROWS_EACH * workers, epochs=1, **loading), time.monotonic()
        for step in epoch:
            for batch in step:
                samples += len(batch["row"])
                step.backward(model(batch["row"].float()).mean())
            optimizer.step()
        return pipe.send((samples, time.monotonic() - began))


def _pack_records(tokenizer: Tokenizer, records: list[dict[str, str]], _: torch.Generator) -> list[Any]:
    return [{"row": row} for row in pack(tokenizer, [each["text"] for each in records])]


def _show(name: str, rates: dict[str, list[float]], report: Report) -> None:
    for entrant in _ENTRANTS:
        ratios, ratio, target = np.divide(rates[entrant], rates[_DDP]), "", ""
        if entrant != _DDP:
            ratio = "{:.2f} ({:.2f} to {:.2f}) of DDP".format(np.median(ratios), *median_interval(ratios))
        if entrant.startswith("elf"):
            target = judged("≥ 0.95", np.median(ratios) >= 0.95)
        report.row(f"Samples/s: {name}", entrant, rates[entrant], "", ratio=ratio, target=target, more_is_better=True)
