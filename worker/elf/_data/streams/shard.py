"""One pass through one shard. This is where the user's `read` and `transform` run.

Reading is done by generators that yield None now and then, so that whoever drives them can see to other things.
"""

import base64
import functools
import itertools
import random
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableSequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from elf._base import codec
from elf._base.seeding import derive_seed, seed_generators
from elf._data.shuffle import Shuffle
from elf._data.streams import hugging_face
from elf._data.streams.stream import StreamSpec
from elf._data.streams.windows import WindowId, WindowInfo
from elf_proto._errors import DataError, ElfError, UsageError

_T = TypeVar("_T")
Work = Generator[None, None, _T]

_SLICE_SECONDS = 0.01
_PAUSES = (0.1, 0.5, 2.0)  # before each further try after an OSError. Other errors get the first

_shard_order = functools.lru_cache(maxsize=4)(Shuffle)


class Reading(NamedTuple):
    """What decides a stream's samples."""

    spec: StreamSpec
    seed: int
    shuffle: bool
    check: bool  # whether a window that differs when it is read again is an error

    def shard_of(self, window: WindowId) -> int:
        place = window.place
        return _shard_order(self.spec.shards, self.seed, window.epoch)[place : place + 1][0] if self.shuffle else place

    def describe(self, window: WindowInfo) -> str:
        start, name = window.id.number * self.spec.window, self.spec.name(self.shard_of(window.id), None)
        return f"records {start} to {start + window.records - 1} of {name}"


class Pulse:
    """Where the user's code is, for whoever keeps its deadline. `cells` may be memory that two processes share."""

    SHARD, RECORD, BEATS, CELLS = range(4)

    def __init__(self, cells: MutableSequence[int]) -> None:
        self.cells = cells

    def place(self, spec: StreamSpec) -> str:
        return f"record {self.cells[self.RECORD]} of {spec.name(self.cells[self.SHARD], None)}"


class ReadError(DataError):
    """The user's code has raised, and may not the next time."""

    record = 0


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def patiently(attempt: Callable[[], Work[_T]], pulse: Pulse) -> Work[_T]:
    """Tries again after a `ReadError`. One that comes further into the shard starts the count anew."""
    furthest, failures = -1, 0
    while True:
        try:
            return (yield from attempt())
        except ReadError as error:
            failures, furthest = 1 if error.record > furthest else failures + 1, max(furthest, error.record)
            if failures > (len(_PAUSES) if isinstance(error.__cause__, OSError) else 1):
                raise DataError(str(error)) from error.__cause__
        until = time.monotonic() + _PAUSES[failures - 1]
        while time.monotonic() < until:
            time.sleep(_SLICE_SECONDS)
            pulse.cells[Pulse.BEATS] += 1
            yield


class OpenShard:
    """`read` has the global generators to itself: what it draws depends on nothing that happens between two calls."""

    def __init__(self, reading: Reading, epoch: int, shard: int, pulse: Pulse) -> None:
        self.record = 0  # the next
        self._spec, self._shard, self._cells = reading.spec, shard, pulse.cells
        self._seed = derive_seed(reading.seed, "shard", epoch, shard)
        self.has_drawn = False  # from the global generators, in this shard
        self.window_has_drawn = False
        self._opened: Any = None
        self._iterator: Iterator[Any] | None = None
        self._enter(0)
        seed_generators(self._seed)
        self._generators = _get_generators()
        try:
            self._opened = self._spec.open(shard, epoch)
            if hugging_face.is_iterable_dataset(self._opened):
                self._opened = hugging_face.for_one_pass(self._opened)
            if not has_state(self._opened):
                self._iterator = iter(self._opened)
        except Exception as error:
            raise self._failure(error, 0) from error
        self._holder = next(filter(has_state, [self._opened, self._iterator]), None)
        self._keep_generators()

    @property
    def name(self) -> str:
        return self._spec.name(self._shard, self._opened)

    @property
    def can_seek(self) -> bool:
        return self._holder is not None

    @property
    def seeks_by_reading(self) -> bool:
        """In one call, which may be long."""
        return hugging_face.is_iterable_dataset(self._opened)

    @property
    def can_seek_here(self) -> bool:
        """What is mapped again after a seek would draw other numbers."""
        is_redrawn = self.has_drawn and self.seeks_by_reading and hugging_face.maps_in_batches(self._opened)
        return self.can_seek and not is_redrawn

    @property
    def needs_full_check(self) -> bool:
        """Whether a seek to this window might go wrong in only a few of its records."""
        return self.can_seek and (self.window_has_drawn or not self.seeks_by_reading)

    @property
    def draws_on_threads(self) -> bool:
        return self.has_drawn and self.seeks_by_reading and hugging_face.maps_on_threads(self._opened)

    def seek(self, state: str, record: int) -> None:
        assert self._holder is not None
        self._enter(record)
        try:
            self._holder.load_state_dict(codec.loads(base64.b64decode(state), torch.device("cpu")))
        except Exception as error:
            raise self._failure(error, record) from error
        self.record = record

    def begin_window(self, *, with_state: bool) -> str | None:
        """Returns the state with which to come back here. A shard's start needs none."""
        self.window_has_drawn = False
        if self._holder is None:
            return None
        seed_generators(derive_seed(self._seed, "read", self.record))  # a seek would not bring them back
        self._generators = _get_generators()
        if not (with_state and self.record):
            return ""
        try:
            return base64.b64encode(codec.dumps(self._holder.state_dict(), "the reader's state_dict()")).decode()
        except Exception as error:
            raise self._failure(error, self.record) from error

    def read(self, count: int) -> Work[list[Any]]:
        """Fewer at the shard's end."""
        records: list[Any] = []
        while (yield from self._read_slice(records, count)):
            pass
        return records

    def _read_slice(self, records: list[Any], count: int) -> Work[bool]:
        """Says whether there is more to do."""
        cells, clock, record, stop = self._cells, time.monotonic, self.record, self.record + count - len(records)
        self._enter(record)
        _set_generators(self._generators)
        until, has_more = clock() + _SLICE_SECONDS, False
        try:
            self._iterator = iter(self._opened) if self._iterator is None else self._iterator
            # Not through `__iter__`, in which a dataset that is its own iterator would start over.
            for each in map(next, itertools.repeat(self._iterator)):
                records.append(each)
                cells[Pulse.RECORD] = record = record + 1
                if record == stop or (has_more := clock() > until):
                    break
        except Exception as error:
            raise self._failure(error, record) from error
        self.record = record
        self._keep_generators()
        yield
        return has_more

    def _keep_generators(self) -> None:
        before, self._generators = self._generators, _get_generators()
        if not _are_equal(before, self._generators):
            self.has_drawn = self.window_has_drawn = True

    def transform(self, records: list[Any]) -> list[Any]:
        """`records` are those that were read last."""
        if not (records and self._spec.transform):
            return records
        first = self.record - len(records)
        self._enter(first)
        seed_generators(derive_seed(self._seed, "transform", first))
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "generator", first))
        try:
            samples = self._spec.transform(records, generator)
            if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
                raise UsageError(f"transform must return or yield samples, and has returned a {type(samples).__name__}")
            return list(samples)
        except ElfError:
            raise
        except Exception as error:
            message = f"transform has failed on records {first} to {self.record - 1} of {self.name}: {error!r}"
            raise (ReadError if isinstance(error, OSError) else DataError)(message) from error

    def _enter(self, record: int) -> None:
        self._cells[Pulse.SHARD], self._cells[Pulse.RECORD] = self._shard, record
        self._cells[Pulse.BEATS] += 1

    def _failure(self, error: Exception, record: int) -> ElfError:
        if isinstance(error, ElfError):
            raise error
        message = f"cannot read record {record} of {self.name}: {type(error).__name__}: {error}"
        if isinstance(error, AttributeError) and error.obj is None and error.name in ("id", "num_workers", "seed"):
            message += ". get_worker_info() is None under elf: yield all records, and leave the dividing to elf"
        failure = ReadError(message)
        failure.record = record
        return failure


def _get_generators() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _are_equal(ours: tuple[Any, ...], theirs: tuple[Any, ...]) -> bool:
    return (
        torch.equal(ours[0], theirs[0])
        and all(map(np.array_equal, ours[1][1:3], theirs[1][1:3]))
        and ours[2] == theirs[2]
    )


def _set_generators(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
