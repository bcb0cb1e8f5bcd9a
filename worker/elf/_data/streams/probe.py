"""A look at a stream's first records, before they are trained on: is it the same each time, and on every worker?"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch.distributed as dist

from elf._data.streams import hugging_face
from elf._data.streams.lane_reader import REPEATABLE
from elf._data.streams.shard import OpenShard, Pulse, ReadError, Reading, Work, patiently
from elf._data.streams.windows import Mark, are_alike, as_trait, mark
from elf_proto import elf_pb2 as pb
from elf_proto._errors import DataError, UsageError

# Few, since every worker reads them twice. Primes, so that a transform that carries a remainder over has one.
_COUNTS = (7, 61, 509)
_START = _COUNTS[0]  # records that are compared, in two halves
_HALF = 4
_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_SIZES = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")


class Probe(NamedTuple):
    marks: list[Mark]  # of the first few records, of the next few, and of their samples
    samples: list[Any]

    def traits(self) -> list[pb.Trait]:
        advice = "which must not depend on the process or its rank, since elf shuffles and divides it"
        names = [f"the start of the stream ({advice})", "what follows that", "the result of transform"]
        return [as_trait(name, each) for name, each in zip(names, self.marks, strict=False)]


def probe(reading: Reading, pulse: Pulse) -> Work[Probe]:
    with hugging_face.closing_at_once():
        return (yield from _probe(reading, pulse))


def _probe(reading: Reading, pulse: Pulse) -> Work[Probe]:
    for shard in range(reading.spec.shards):
        for count in (min(each, reading.spec.window) for each in _COUNTS):
            look = partial(patiently, partial(_look, reading, shard, count, pulse), pulse)
            first, records = yield from look()
            if first.samples or records < count or count == reading.spec.window:
                break
        if not records:
            continue
        with _as_the_only_process():
            second, _ = yield from look()
        if not are_alike(first.marks, second.marks):
            what = "records" if not are_alike(first.marks[:2], second.marks[:2]) else "samples"
            raise UsageError(
                f"the stream's start, from {reading.spec.name(shard, None)} on, was read twice, and has given other "
                f"{what} the second time: the stream is not repeatable, or splits itself by rank. {REPEATABLE}"
            )
        return first
    return Probe([], [])


def first_samples(count: int, reading: Reading, pulse: Pulse) -> Work[list[Any]]:
    """That many, for a warm-up, unless the stream has fewer."""

    def of_shard(shard: int, wanted: int) -> Work[list[Any]]:
        opened, samples = OpenShard(reading, 0, shard, pulse), list[Any]()
        while len(samples) < wanted and (records := (yield from opened.read(reading.spec.window))):
            samples += opened.transform(records)
        return samples[:wanted]

    found: list[Any] = []
    for shard in range(reading.spec.shards):
        if len(found) < count:
            found += yield from patiently(partial(of_shard, shard, count - len(found)), pulse)
    return found


def _look(reading: Reading, shard: int, count: int, pulse: Pulse) -> Work[tuple[Probe, int]]:
    opened = OpenShard(reading, 0, shard, pulse)
    records = yield from opened.read(count)
    start = (yield from _start(reading, shard, pulse)) if 0 < len(records) < _START else records
    length, marks, samples = len(records), [mark(start[:_HALF]), mark(start[_HALF : 2 * _HALF])], []
    try:
        samples = opened.transform(records)
    except ReadError:
        raise
    except DataError:
        pass  # it may need more records, and a bad one is its window's to report
    return Probe([*marks, mark(samples, 2 * _HALF)], samples), length


def _start(reading: Reading, first_shard: int, pulse: Pulse) -> Work[list[Any]]:
    """A small window or a short shard has too few records to tell a mended one from another order."""
    records: list[Any] = []
    for shard in range(first_shard, reading.spec.shards):
        records += yield from OpenShard(reading, 0, shard, pulse).read(_START - len(records))
        if len(records) == _START:
            break
    return records


@contextmanager
def _as_the_only_process() -> Iterator[None]:
    """Or else rank 0 would go on with its own share of the data, once the other ranks had been refused."""
    values = dict.fromkeys(_RANKS, "0") | dict.fromkeys(_SIZES, "1")
    with ExitStack() as stack:
        if changed := {name: value for name, value in values.items() if os.environ.get(name, value) != value}:
            stack.enter_context(mock.patch.dict(os.environ, changed))
        if dist.is_initialized():
            stack.enter_context(mock.patch.multiple(dist, get_rank=lambda *_: 0, get_world_size=lambda *_: 1))
        yield
