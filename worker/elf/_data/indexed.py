"""Batches from a map-style dataset."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from elf._base.seeding import derive_seed
from elf._base.warnings import Warnings
from elf._data.fingerprints import SAMPLES, fingerprint_samples
from elf._data.generators import generators_kept
from elf._data.loader import Loader, Request
from elf._data.plan import Cursor
from elf._data.schedule import BatchSchedule, describe_split
from elf._data.shares import LoadBalancer
from elf._data.source import GlobalBatch, Upcoming
from elf_proto import elf_pb2 as pb
from elf_proto._errors import UsageError

_IDLE_STEPS = 64  # with no part for this member, after which it stops looking ahead
_INDICES_SHOWN = 512


class _Planned(NamedTuple):
    """Worked out once a step, so that a `batch_size` function cannot change a step that has begun."""

    cursor: Cursor
    batch: GlobalBatch
    after: Cursor
    upcoming: Upcoming


class IndexedSource:
    """A `BatchSource`. It tells the loader which parts will follow, so that the loader can work ahead."""

    def __init__(
        self, dataset: Any, schedule: BatchSchedule, device: torch.device, loader_options: Mapping[str, Any]
    ) -> None:
        self.limits = [schedule.epochs or math.inf, schedule.max_steps or math.inf]
        self._dataset, self._schedule = dataset, schedule
        self._loader = Loader(dataset, device, loader_options)
        self._cursor = Cursor()
        self._planned: _Planned | None = None

    @property
    def step(self) -> int:
        return self._cursor.step

    @property
    def samples(self) -> int:
        return self._cursor.samples

    @property
    def exhausted(self) -> bool:
        return self._planned is None and self._schedule.is_over(self._schedule.upcoming(self._cursor))

    @property
    def total_steps(self) -> int:
        return self._schedule.total_steps and self._cursor.first_step + self._schedule.total_steps

    def describe(self) -> dict[str, str]:
        return self._schedule.describe() | describe_split(self._dataset)

    def describe_live(self) -> dict[str, str]:
        return self._schedule.describe_order()

    def describe_plan(self, *, is_first: bool, is_only: bool) -> dict[str, str]:
        return self._schedule.describe_plan(is_first=is_first, is_only=is_only)

    def fingerprint(self, warnings: Warnings) -> list[pb.Trait]:
        def warn(path: str) -> None:
            advice = "its samples will depend on who loads them: use the global generators, which elf seeds"
            warnings.once("the dataset draws from a random generator of its own", advice, generator=path)

        seed, indices = self._schedule.seed, self._schedule.spot_checks(SAMPLES)
        with generators_kept(self._dataset, warn):
            return fingerprint_samples(self._loader, [Request(derive_seed(seed, "check", i), [i]) for i in indices])

    def load_for_trial(self, micro_batch_size: int | None, world_size: Callable[[], int]) -> Any:
        cursor = Cursor(step=self._cursor.first_step)
        try:
            size = self._schedule.size(cursor)
        except (UsageError, LookupError):  # a joiner may have guessed its phase's first step, where a ramp is undefined
            size = min(len(self._dataset), 2 * world_size())
        part = range(min(size, micro_batch_size or -(-size // world_size())))
        with generators_kept(self._dataset, lambda _: None):
            return self._loader.load(self._request(cursor, part), iter(()))

    def upcoming(self) -> Upcoming:
        return self._plan().upcoming

    def prepare(self, peers: object, balancer: LoadBalancer) -> bool:
        return True

    def batch(self) -> GlobalBatch:
        return self._plan().batch

    def _plan(self) -> _Planned:
        if self._planned is None:
            schedule = self._schedule
            cursor = schedule.upcoming(self._cursor)
            assert not schedule.is_over(cursor)
            size = schedule.size(cursor)
            following = schedule.upcoming(after := schedule.after(cursor, size))
            batch = GlobalBatch(
                step=cursor.step,
                epoch=cursor.epoch,
                size=size,
                ends_epoch=following.epoch > cursor.epoch,
                is_last=schedule.is_over(following),
                indices=lambda: schedule.indices(cursor, range(size)),
                describe=lambda: _describe_indices(schedule.indices(cursor, range(size))),
            )
            upcoming = Upcoming(cursor.step, size, schedule.describe_batch(cursor, size))
            # It stays in front of skipped steps, so that a resume may take them after all.
            self._planned = _Planned(cursor, batch, following if batch.is_last else after, upcoming)
        return self._planned

    def load(self, balancer: LoadBalancer, number: int, part: range) -> Any:
        cursor = self._plan().cursor
        return self._loader.load(self._request(cursor, part), self._requests(cursor, balancer, number + 1))

    def prefetch(self, balancer: LoadBalancer) -> None:
        _, batch, after, _ = self._plan()
        if not batch.ends_epoch and (request := next(self._requests(after, balancer, 0), None)):
            self._loader.preload(request)

    def position_after(self) -> tuple[int, int]:
        after = self._plan().after
        return after.step, after.samples

    def advance(self) -> None:
        self._cursor, self._planned = self._plan().after, None

    def end(self) -> tuple[int, int]:
        return (self._schedule.upcoming(self._cursor) if self.exhausted else self._cursor).step, self.samples

    def begin_at(self, step: int, samples: int) -> None:
        self._cursor, self._planned = Cursor(step, samples=samples, first_step=step), None

    @property
    def start(self) -> int:
        return self._schedule.skips.start

    def start_at(self, step: int) -> None:
        self._schedule.skips.start, self._planned = step, None

    def state_dict(self) -> dict[str, Any]:
        return self._cursor._asdict()

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        self._cursor, self._planned = Cursor(**{key: values[key] for key in Cursor._fields if key in values}), None

    def note_resume(self, saved: Sequence[pb.Trait]) -> None:
        """An index means the same whatever is there."""

    def close(self) -> None:
        self._loader.close()

    def _request(self, cursor: Cursor, part: range) -> Request:
        seed = derive_seed(self._schedule.seed, "load", cursor.step, part.start)
        return Request(seed, self._schedule.indices(cursor, part))

    def _requests(self, cursor: Cursor, balancer: LoadBalancer, skip: int) -> Iterator[Request]:
        """This member's parts from there to the phase's end, if its share stays as it is."""
        schedule, idle = self._schedule, 0
        while idle < _IDLE_STEPS and not schedule.is_over(cursor := schedule.upcoming(cursor)):
            share = balancer.share(size := schedule.size(cursor))
            parts = [*share.parts, *share.fillers]
            yield from (self._request(cursor, part) for part in parts[skip:])
            cursor, skip, idle = schedule.after(cursor, size), 0, 0 if parts else idle + 1


def _describe_indices(indices: list[int]) -> str:
    more = f" and {len(indices) - _INDICES_SHOWN} more" if len(indices) > _INDICES_SHOWN else ""
    return f"{indices[:_INDICES_SHOWN]}{more}"
