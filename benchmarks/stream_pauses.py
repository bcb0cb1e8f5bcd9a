"""The pause at a join and at a kill on a stream, early and late in a run."""

import json
import shutil
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import elf
from benchmarks import contestants, journal, streams
from benchmarks.arena import DEADLINE, Arena, TrialFailed
from benchmarks.contestants import Commit, Seat
from benchmarks.job import gaps
from benchmarks.report import Options, Report

_LANES, _RECORDS, _SHARDS = 16, 11_000, 176  # a step takes one record from each lane
# The first two are as far into their shards. The last is the worst case: near the end of all of them.
_STARTS = (1_100, 100_100, 109_100)
_STEP_SECONDS, _CALM_STEPS = 0.02, 40


class Seeking:
    def __init__(self, path: str) -> None:
        self._path, self._offset = path, 0

    def __iter__(self) -> Iterator[Any]:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                self._offset += len(line)
                yield json.loads(line)

    def state_dict(self) -> dict[str, int]:
        return {"offset": self._offset}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._offset = state["offset"]


_READERS = {"cannot seek": streams.read, "can seek": Seeking}


def run(options: Options, report: Report) -> None:
    starts = (110, 210) if options.tiny else _STARTS
    for kind in [each for each in _READERS if options.only in each]:
        with report.attempt(kind), Arena() as outer:
            (path,) = streams.write_shards(outer.folder, 1, _RECORDS)
            waits: dict[tuple[str, int], list[float]] = defaultdict(list)
            for start in starts:
                outer.spawn(f"steps up to {start}", _run_up, path, kind, outer.folder / "run", start).receive(600)
                for _ in range(options.trials or 5):
                    for event, wait in _trial(path, kind, elf.checkpoints(outer.folder / "run")[-1].path).items():
                        waits[event, start].append(wait)
            for (event, start), each in sorted(waits.items()):
                ratio = f"{statistics.median(each) / statistics.median(waits[event, starts[0]]):.2f} of the first"
                report.row(f"Extra wait, {event}, at step {start:,}", f"a reader that {kind}", each, "ms", ratio=ratio)


def _trial(path: str, kind: str, checkpoint: Path) -> dict[str, float]:
    """A member is joined by another, and is killed later. As the survivor it would still hold every window."""
    with Arena() as arena:
        (folder := arena.folder / "run").mkdir()
        shutil.copy(checkpoint, folder)
        seat, waits = contestants.open_job(arena, "elf", 1), {}
        log = journal.Journal(seat)
        first, second = (arena.spawn(f"w{n}", _work, path, kind, folder, replace(seat, number=n)) for n in (0, 1))

        def settle(watched: int, workers: int, steps: int) -> list[journal.Entry]:
            start, deadline = len(log.read()), time.monotonic() + DEADLINE
            while sum((each.worker, each.workers) == (watched, workers) for each in log.read()[start:]) < steps:
                if time.monotonic() > deadline:
                    raise TrialFailed(f"no steps were made by {workers} workers")
                time.sleep(0.05)
            return [each for each in log.read()[max(start - 2, 0) :] if each.worker == watched]

        first.send()
        settle(0, 1, 2)
        for event, watched, workers, steps, cause in (
            ("nothing", 0, 1, _CALM_STEPS, lambda: None),
            ("join", 0, 2, 5 * _CALM_STEPS, second.send),
            ("kill", 1, 1, _CALM_STEPS, lambda: first.signal(signal.SIGKILL)),
        ):
            cause()
            between = gaps(settle(watched, workers, steps))
            waits[event] = max(between) - statistics.median(between)
        return waits


def _run_up(pipe: Connection, path: str, kind: str, folder: Path, steps: int) -> None:
    for _ in _train(path, kind, folder, steps, 0):
        pass
    pipe.send("done")


def _work(pipe: Connection, path: str, kind: str, folder: Path, seat: Seat) -> None:
    pipe.recv()
    journal.record(_train(path, kind, folder, None, _STEP_SECONDS, controller=seat.address), seat)


def _train(path: str, kind: str, folder: Path, steps: int | None, seconds: float, **options: Any) -> Iterator[Commit]:
    """A resume makes the lone member read all lanes, so the joiner has the most to take over."""
    stream = elf.Stream([path] * _SHARDS, _READERS[kind], lanes=_LANES, transform=_as_bytes)
    model, optimizer = streams.small_model()
    with elf.Trainer(model, optimizer, checkpoint_dir=folder, **options) as trainer:
        for step in trainer.steps(stream, batch_size=_LANES, max_steps=steps):
            for rows in step:
                step.backward(model(rows.float()).mean())
                time.sleep(seconds)
            optimizer.step()
            yield Commit(step.index, trainer.world_size)


def _as_bytes(records: list[dict[str, str]], _: torch.Generator) -> list[torch.Tensor]:
    return [torch.frombuffer(bytearray(each["text"].encode()[:256]), dtype=torch.uint8) for each in records]
