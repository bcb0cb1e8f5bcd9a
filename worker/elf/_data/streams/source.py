"""Batches from a stream."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from elf._base.seeding import derive_seed
from elf._base.warnings import Warnings
from elf._data.plan import Cursor, StepPlan
from elf._data.shares import LoadBalancer
from elf._data.source import GlobalBatch, Upcoming
from elf._data.streams.hand_out import hand_out
from elf._data.streams.loader import StreamLoader
from elf._data.streams.rotation import Piece, Position
from elf._data.streams.supply import Peers
from elf_proto import elf_pb2 as pb
from elf_proto._description import trait_difference
from elf_proto._errors import UsageError

_WINDOWS_SHOWN = 8


class _Prepared(NamedTuple):
    """With no `batch`, it has turned out that all steps up to the phase's end are skipped."""

    after: Cursor
    position: Position
    batch: GlobalBatch | None = None
    samples: list[Any] = []  # noqa: RUF012
    offset: int = 0  # of those in the batch


class StreamSource:
    """A `BatchSource`. Its supply runs ahead of the committed position, and goes back to it in each new group."""

    def __init__(self, loader: StreamLoader, plan: StepPlan) -> None:
        self.limits = [plan.epochs or math.inf, plan.max_steps or math.inf]
        self._loader, self._supply, self._spec, self._plan = loader, loader.supply, loader.reading.spec, plan
        self._traits: list[pb.Trait] = []
        self._cursor, self._position = Cursor(), Position.at_start(0, self._spec.shards, self._spec.lanes)
        self._peers: Peers | None = None
        self._prepared: _Prepared | None = None

    @property
    def step(self) -> int:
        return self._cursor.step

    @property
    def samples(self) -> int:
        return self._cursor.samples

    @property
    def exhausted(self) -> bool:
        """Without reading, it cannot tell whether the last epoch ends within the next skipped steps."""
        cursor = self._cursor
        return self._plan.is_over(cursor) or (not self._plan.epochs and self._plan.is_over(self._next_kept(cursor)))

    @property
    def total_steps(self) -> int:
        return self._plan.total_steps and self._cursor.first_step + self._plan.total_steps

    def describe(self) -> dict[str, str]:
        return self._plan.describe() | self._spec.describe() | {"shuffle": str(self._loader.reading.shuffle)}

    def describe_live(self) -> dict[str, str]:
        return {}

    def describe_plan(self, *, is_first: bool, is_only: bool) -> dict[str, str]:
        return self._plan.describe_plan(is_first=is_first, is_only=is_only)

    def fingerprint(self, warnings: Warnings) -> list[pb.Trait]:
        self._traits = self._loader.fingerprint()
        return self._traits

    def load_for_trial(self, micro_batch_size: int | None, world_size: Callable[[], int]) -> Any:
        size = 2 * (members := world_size())
        with suppress(UsageError, LookupError):  # a joiner may have guessed its phase's first step
            size = self._plan.wanted_size(self._cursor.first_step)
        if not (samples := self._loader.first_samples(min(size, micro_batch_size or -(-size // members)))):
            raise UsageError("the stream has no samples")
        return self._loader.collate(samples, derive_seed(self._plan.seed, "trial"))

    def upcoming(self) -> Upcoming:
        step = self._next_kept(self._cursor).step
        size = 1 if self._plan.is_over(self._cursor._replace(step=step)) else self._plan.wanted_size(step)
        return Upcoming(step, size, {f"the batch of step {step}": f"{size} samples"} if self._plan.has_ramp else {})

    def prepare(self, peers: Peers, balancer: LoadBalancer) -> bool:
        if peers is not self._peers:
            self._peers, self._prepared = peers, None
            self._supply.begin(peers, self._position)
            self._ahead = self._wrap(self._cursor) if self._cursor.offset else self._cursor  # a ramp may have changed
        self._prepared = self._prepared or self._cut_batch(balancer)
        return self._prepared.batch is not None

    def batch(self) -> GlobalBatch:
        assert self._prepared and self._prepared.batch
        return self._prepared.batch

    def load(self, balancer: LoadBalancer, number: int, part: range) -> Any:
        assert self._prepared
        _, _, _, samples, offset = self._prepared
        seed = derive_seed(self._plan.seed, "load", self.batch().step, part.start)
        return self._loader.collate(samples[part.start - offset : part.stop - offset], seed)

    def prefetch(self, balancer: LoadBalancer) -> None:
        """The next batch is cut by all members together."""

    def position_after(self) -> tuple[int, int]:
        assert self._prepared
        return self._prepared.after.step, self._prepared.after.samples

    def advance(self) -> None:
        assert self._prepared
        self._cursor, self._position, self._prepared = self._prepared.after, self._prepared.position, None
        self._supply.release(self._position)

    def end(self) -> tuple[int, int]:
        last_step = self._plan.last_step(self._cursor)
        is_skipped = self.exhausted and not self._plan.is_over(self._cursor)
        return int(last_step) if is_skipped else self.step, self.samples

    def begin_at(self, step: int, samples: int) -> None:
        self._cursor = Cursor(step, samples=samples, first_step=step)

    @property
    def start(self) -> int:
        return self._plan.skips.start

    def start_at(self, step: int) -> None:
        self._plan.skips.start = step

    def state_dict(self) -> dict[str, Any]:
        stream = {"position": self._position.plain(), "lengths": self._supply.lengths.copy()}
        return self._cursor._asdict() | {"stream": stream}

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        """A member whose weights are repaired gets its own position again, and must stay in step with the others."""
        cursor = Cursor(**{key: values[key] for key in Cursor._fields})
        if cursor != self._cursor:
            self._peers = self._prepared = None
        self._cursor, self._position = cursor, Position.of(values["stream"]["position"])
        self._supply.lengths[:] = values["stream"]["lengths"]

    def note_resume(self, saved: Sequence[pb.Trait]) -> None:
        """Data that is mended differs here and there. A stream that is not repeatable differs all over."""
        starts = [trait for trait in self._traits[:2] if trait_difference([trait], saved, "")]
        if len(starts) < 2:
            lanes = [
                lane._replace(info=lane.info and lane.info._replace(may_differ=True)) for lane in self._position.lanes
            ]
            self._position = self._position._replace(lanes=tuple(lanes))

    def close(self) -> None:
        self._loader.close()

    def _next_kept(self, cursor: Cursor) -> Cursor:
        return cursor._replace(step=self._plan.skips.next_kept(cursor.step))

    def _cut_batch(self, balancer: LoadBalancer) -> _Prepared:
        plan, supply = self._plan, self._supply
        if plan.is_over(cursor := self._pass_skipped(self._ahead)):
            return _Prepared(cursor, supply.position)
        pieces, size = self._cut(cursor)
        spans = balancer.spans(size)
        samples = hand_out(supply, pieces, spans)
        after = self._wrap(cursor._replace(step=cursor.step + 1, offset=cursor.offset + size))
        position = supply.position
        self._ahead = following = self._pass_skipped(after := after._replace(samples=cursor.samples + size))
        is_last, describe = plan.is_over(following), partial(self._describe_pieces, pieces)
        batch = GlobalBatch(cursor.step, cursor.epoch, size, following.epoch > cursor.epoch, is_last, None, describe)
        if is_last:  # otherwise it stays in front of skipped steps, so that a resume may take them after all
            after, position = following, supply.position
        return _Prepared(after, position, batch, samples, spans.get(supply.peers.rank, range(0)).start)

    def _cut(self, cursor: Cursor) -> tuple[list[Piece], int]:
        wanted = self._plan.wanted_size(cursor.step)
        pieces = self._supply.cut(wanted)
        size = sum([piece.stop - piece.start for piece in pieces])
        if size < (wanted if self._plan.drop_last else 1):
            why = f"has {size} samples, fewer than batch_size, and drop_last is set" if size else "has no samples"
            advice = ". A stream must start over each time that it is iterated over" if cursor.epoch else ""
            raise UsageError(f"epoch {cursor.epoch} {why}{advice}")
        return pieces, size

    def _wrap(self, cursor: Cursor) -> Cursor:
        """Moves on to the next epoch if this one has no batch left."""
        plan = self._plan
        if self._supply.has(plan.wanted_size(cursor.step) if plan.drop_last and not plan.is_over(cursor) else 1):
            return cursor
        self._supply.begin_next_epoch()
        return cursor._replace(epoch=cursor.epoch + 1, offset=0)

    def _pass_skipped(self, cursor: Cursor) -> Cursor:
        stop = self._plan.skips.next_kept(cursor.step)
        while cursor.step < stop and not self._plan.is_over(cursor):
            _, size = self._cut(cursor)
            cursor = self._wrap(cursor._replace(step=cursor.step + 1, offset=cursor.offset + size))
            self._supply.release(self._supply.position)
        return cursor

    def _describe_pieces(self, pieces: Sequence[Piece]) -> str:
        more = f", and {len(pieces) - _WINDOWS_SHOWN} more windows" if len(pieces) > _WINDOWS_SHOWN else ""
        return f"samples from {', '.join(self._loader.reading.describe(p.info) for p in pieces[:_WINDOWS_SHOWN])}{more}"
