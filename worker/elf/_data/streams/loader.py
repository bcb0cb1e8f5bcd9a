"""A stream as one call of `steps` or `evaluate` has it open, with DataLoader's options."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from structlog.typing import FilteringBoundLogger
from torch.utils.data import default_collate

from elf._base.seeding import seed_generators
from elf._base.settings import seconds, whole_number
from elf._data.loader import given_options, to_device
from elf._data.streams import wire
from elf._data.streams.datasets import as_stream
from elf._data.streams.probe import first_samples, probe
from elf._data.streams.reader_processes import ReaderProcesses, run_worker_init
from elf._data.streams.readers import LocalReaders, Readers
from elf._data.streams.shard import Pulse, Reading
from elf._data.streams.supply import Supply
from elf_proto import elf_pb2 as pb

_OF_STEP_TIMEOUT = 0.9  # so that the error names the shard before the others have given this worker up


class Surroundings(NamedTuple):
    """What reading needs of the worker that it is done in."""

    device: torch.device
    check_data: bool
    is_portable: bool  # whether another process may ever read the same
    step_timeout: float
    progress: Callable[[], None]
    throw: Callable[[BaseException], None]  # into the training thread, from another
    log: FilteringBoundLogger


class StreamLoader:
    def __init__(
        self, dataset: Any, options: Mapping[str, Any], surroundings: Surroundings, *, seed: int, shuffle: bool
    ) -> None:
        options = given_options(options)
        self.needs_fingerprint = surroundings.check_data and surroundings.is_portable
        self._collate, self._device = options.get("collate_fn", default_collate), surroundings.device
        count = whole_number("num_workers", options.get("num_workers", 0), least=0)
        prefetch = whole_number("prefetch_factor", options.get("prefetch_factor", 2))
        timeout = seconds("timeout", options.get("timeout") or surroundings.step_timeout * _OF_STEP_TIMEOUT)
        with ExitStack() as resources:
            spec = resources.enter_context(as_stream(dataset, shuffle=shuffle))
            self.reading = Reading(spec, seed, shuffle, surroundings.check_data)
            self._readers: Readers
            if count:
                prepare = partial(run_worker_init, dataset, seed, options.get("worker_init_fn"))
                context = options.get("multiprocessing_context")
                self._readers = ReaderProcesses(self.reading, min(count, spec.lanes), context, prepare, timeout)
            else:
                self._readers = LocalReaders(self.reading, Pulse([0] * Pulse.CELLS))
                self._readers.watch(timeout, surroundings.throw)
            resources.callback(self._readers.close)
            self.close = resources.pop_all().close
        self.supply = Supply(self.reading, self._readers, prefetch, surroundings.progress, surroundings.log)

    def fingerprint(self) -> list[pb.Trait]:
        """Raises if the stream is not repeatable. This and the next come before any other reading."""
        found = self._readers.call(probe)
        self.supply.classes.learn(found.samples)
        return found.traits()

    def first_samples(self, count: int) -> list[Any]:
        return self._readers.call(partial(first_samples, count))

    def collate(self, samples: list[Any], seed: int) -> Any:
        """On the device. A retry needs the samples as they were, and a `collate_fn` may change them."""
        seed_generators(seed)
        part = self._collate(samples if self._collate is default_collate else wire.copied(samples))
        return to_device(part, self._device)
