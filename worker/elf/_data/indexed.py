"""Batches from a map-style dataset."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elf._base.seeding import derive_seed
from elf._base.warnings import Warnings
from elf._data.fingerprints import SAMPLES, fingerprint_samples
from elf._data.generators import generators_kept
from elf._data.loader import Loader, Request
from elf._data.schedule import BatchSchedule, Cursor, describe_split
from elf._data.shares import LoadBalancer
from elf._data.source import GlobalBatch
from elf_proto import elf_pb2 as pb


class IndexedSource:
    """A `BatchSource`. It tells the loader which parts will follow, so that the loader can work ahead."""

    def __init__(
        self, dataset: Any, schedule: BatchSchedule, device: torch.device, loader_options: Mapping[str, Any]
    ) -> None:
        self.total_steps, self.batch_size = schedule.total_steps, schedule.batch_size
        self._dataset, self._schedule = dataset, schedule
        self._loader = Loader(dataset, device, loader_options)
        self._cursor = Cursor()

    @property
    def step(self) -> int:
        return self._cursor.step

    @property
    def samples(self) -> int:
        return self._cursor.samples

    @property
    def exhausted(self) -> bool:
        return self._schedule.is_over(self._cursor)

    def describe(self) -> dict[str, str]:
        return self._schedule.describe() | describe_split(self._dataset)

    def describe_live(self) -> dict[str, str]:
        return self._schedule.describe_order()

    def fingerprint(self, warnings: Warnings) -> list[pb.Trait]:
        def warn(path: str) -> None:
            advice = "its samples will depend on who loads them: use the global generators, which elf seeds"
            warnings.once("the dataset draws from a random generator of its own", advice, generator=path)

        seed, indices = self._schedule.seed, self._schedule.spot_checks(SAMPLES)
        with generators_kept(self._dataset, warn):
            return fingerprint_samples(self._loader, [Request(derive_seed(seed, "check", i), [i]) for i in indices])

    def load_for_trial(self, size: int) -> Any:
        part = range(min(size, self._schedule.size(Cursor())))
        with generators_kept(self._dataset, lambda _: None):
            return self._loader.load(self._request(Cursor(), part), iter(()))

    def batch(self) -> GlobalBatch:
        schedule, cursor = self._schedule, self._cursor
        after = schedule.after(cursor)
        size = after.samples - cursor.samples
        return GlobalBatch(
            step=cursor.step,
            epoch=cursor.epoch,
            size=size,
            ends_epoch=after.epoch > cursor.epoch,
            is_last=schedule.is_over(after),
            indices=lambda: schedule.indices(cursor, range(size)),
        )

    def load(self, balancer: LoadBalancer, number: int, part: range) -> Any:
        return self._loader.load(self._request(self._cursor, part), self._requests(self._cursor, balancer, number + 1))

    def prefetch(self, balancer: LoadBalancer) -> None:
        after = self._schedule.after(self._cursor)
        if after.epoch == self._cursor.epoch and (request := next(self._requests(after, balancer, 0), None)):
            self._loader.preload(request)

    def advance(self) -> None:
        self._cursor = self._schedule.after(self._cursor)

    def state_dict(self) -> dict[str, Any]:
        return self._cursor._asdict()

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        self._cursor = Cursor(*(values[field] for field in Cursor._fields))

    def close(self) -> None:
        self._loader.close()

    def _request(self, cursor: Cursor, part: range) -> Request:
        seed = derive_seed(self._schedule.seed, "load", cursor.step, part.start)
        return Request(seed, self._schedule.indices(cursor, part))

    def _requests(self, cursor: Cursor, balancer: LoadBalancer, skip: int) -> Iterator[Request]:
        """This member's parts from there to the job's end, if its share stays as it is."""
        schedule = self._schedule
        while not schedule.is_over(cursor) and balancer.share(schedule.batch_size).parts:
            parts = balancer.share(schedule.size(cursor)).parts
            yield from (self._request(cursor, part) for part in parts[skip:])
            if not parts and cursor.offset == 0:
                return  # a whole epoch is too small to give it any
            cursor, skip = schedule.after(cursor), 0
