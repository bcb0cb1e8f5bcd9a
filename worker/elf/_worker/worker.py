"""`Worker`: batches and collectives on a membership that changes."""

from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

import torch

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.keywords import refuse_unknown
from elf._base.settings import checked_name, resolve, whole_number
from elf._client.participant import JobSpec, Round
from elf._client.session import Session
from elf._client.telemetry import Telemetry
from elf._comm import collectives, reductions
from elf._comm.arrays import Array
from elf._comm.faults import FaultPlan
from elf._comm.group import Group
from elf._comm.transfer import send_value
from elf._data.shares import even_share
from elf._protocol.member import Position
from elf._worker.calls import CallQueue
from elf._worker.variable import Variable
from elf_controller import Controller
from elf_proto._errors import CollectiveError, ElfError, Evicted, UsageError

_ArrayT = TypeVar("_ArrayT", bound=Array)

_CLOSING_SECONDS = 5.0
_MAX_SHARDS_PER_BATCH = 2**31


class Batch(NamedTuple):
    """What `begin_batch` returns. `needs_broadcast` is true on all members while some member lacks the state."""

    should_continue: bool
    needs_broadcast: bool
    shard_number: int


class Worker:
    """A member of a job. docs/reference.md lists the options."""

    def __init__(
        self,
        controller: Controller | str | None = None,
        *,
        job: str | None = None,
        name: str | None = None,
        device: torch.device | str = "cpu",
        initial_workers: int | None = None,
        shards_per_batch: int | None = None,
        faults: FaultPlan | None = None,
        **options: Any,
    ) -> None:
        refuse_unknown(options, Worker, resolve)
        settings = resolve(controller, job=job, name=name, device=device, initial_workers=initial_workers, **options)
        if shards_per_batch is not None:
            shards_per_batch = whole_number("shards_per_batch", shards_per_batch)
            if shards_per_batch > _MAX_SHARDS_PER_BATCH:
                raise UsageError(f"shards_per_batch is {shards_per_batch}; the limit is {_MAX_SHARDS_PER_BATCH}")
        if not isinstance(faults, FaultPlan | None):
            raise UsageError(f"faults must be an elf.testing.FaultPlan, not {faults!r}")
        self._device = settings.device
        self._telemetry = Telemetry()
        self._session = Session(settings, faults, self._telemetry, leave_timeout=settings.controller_timeout)
        self._calls = CallQueue(self._session, settings.name, lambda call: self._batch(call).group)
        self._shards_per_batch = shards_per_batch
        self._variables: list[Variable] = []
        self._open: Round | None = None
        self._last: Round | None = None
        self._version = 0
        self._saved = codec.encode(None)
        self._to_save: tuple[int, Encoded] | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            self._open = None
            self._session.quit(repr(error) if isinstance(error, Exception) else None)
        self.close()

    # Joining

    def add_variable(self, name: str, kind: str) -> Variable:
        """`kind` is "global" or "weight". Each kind has its own names."""
        if self._session.joined:
            raise UsageError(f"the variable {name!r} comes too late: add variables before commit_and_join()")
        if kind not in ("global", "weight"):
            raise UsageError(f"a variable's kind is 'global' or 'weight', not {kind!r}")
        checked_name("variable's name", name)
        if any((variable.name, variable.kind) == (name, kind) for variable in self._variables):
            raise UsageError(f"the {kind} variable {name!r} was added twice")
        self._variables.append(Variable(name, kind, self._calls, self._device))
        return self._variables[-1]

    def add_global_variable(self, name: str) -> Variable:
        """A broadcast from rank 0 to every member."""
        return self.add_variable(name, "global")

    def add_weight_variable(self, name: str) -> Variable:
        """A sum over all members."""
        return self.add_variable(name, "weight")

    def commit_and_join(self) -> None:
        """Freezes the variables, and asks to join the job."""
        if self._session.joined or self._closed:
            raise UsageError("commit_and_join() can be called once, and not after close()")
        description = {f"the {variable.kind} variable {variable.name!r}": "present" for variable in self._variables}
        description["the kind of device"] = self._device.type
        description["shards_per_batch"] = str(self._shards_per_batch or "one a member")
        try:
            self._session.join(JobSpec(description))
        except BaseException:
            self.close()
            raise

    # Batches

    def begin_batch(self) -> Batch:
        """Ends a batch that is still open, and waits for the next."""
        self._require_member("begin_batch")
        self._end_open_batch()
        while round_ := self._session.begin(training=True):
            fresh = round_.position.step == 0
            with suppress(CollectiveError, Evicted):
                if round_.has_joiners:
                    self._share_checkpoint(round_.group)
                if round_.has_joiners and fresh:
                    # Recovery keeps only those who have committed something. Before the first batch any member's
                    # state will do, so an empty ballot lets them all stay if that batch is lost.
                    self._session.commit(round_)
                    continue
                self._open = self._last = round_
                needs_broadcast = round_.has_joiners or (fresh and round_.group.size > 1)
                return Batch(True, needs_broadcast, self.shards[0] if self.shards else -1)
        self._session.quit()
        return Batch(False, False, -1)

    def end_batch(self) -> bool:
        """Whether the batch is committed. Raises `Evicted` if the job went on without this worker."""
        return self._commit(self._batch("end_batch"))

    def _commit(self, round_: Round, timeout: float | None = None) -> bool:
        self._calls.drain()
        self._open, to_save, self._to_save = None, self._to_save, None
        step, shard = round_.position
        committed = self._session.commit(round_, Position(step + 1, shard + self._shard_count(round_)), timeout)
        if not committed:
            self._telemetry.pauses.on_dropped_step()
        elif to_save:
            self._version, self._saved = to_save
        return committed

    def _end_open_batch(self, timeout: float | None = None) -> None:
        if self._open:
            with suppress(Evicted):
                self._commit(self._open, timeout)

    def _shard_count(self, round_: Round) -> int:
        return self._shards_per_batch or round_.group.size

    @property
    def shards(self) -> range:
        """This member's shard numbers in this batch."""
        round_ = self._latest("shards")
        share = even_share(self._shard_count(round_), round_.group.rank, round_.group.size)
        return range(round_.position.shard + share.start, round_.position.shard + share.stop)

    @property
    def rank(self) -> int:
        return self._latest("rank").group.rank

    @property
    def world_size(self) -> int:
        return self._latest("world_size").group.size

    @property
    def step(self) -> int:
        """How many batches the job had committed before this one."""
        return self._latest("step").position.step

    @property
    def generation(self) -> int:
        """A number that rises whenever the members change, or recover from a lost batch."""
        return self._latest("generation").group.generation

    # Collectives

    def allreduce(self, x: _ArrayT, op: str | reductions.ReduceFunction = "sum") -> _ArrayT:
        """In place. `op` is sum, prod, min, max, band, bor, bxor, or a function `(a, b) -> c` folded in rank order."""
        self._calls.run("allreduce", lambda group: reductions.allreduce(group, x, op))
        return x

    def broadcast(self, x: Any, root: int = 0) -> Any:
        """The root's `x`. An array is filled in place; for any other value the other members pass None."""
        return self._calls.run("broadcast", lambda group: collectives.broadcast(group, x, root))

    def allgather(self, x: Array, out: Array | None = None) -> Array:
        """Every member's `x`, all of one shape, joined along the first dimension."""
        return self._calls.run("allgather", lambda group: collectives.allgather(group, x, out))

    def allgather_v(self, x: Array, out: Array | None = None, algorithm: str = "ring") -> tuple[Array, list[int]]:
        """The same for any numbers of rows. Rank r's rows are `data[offsets[r] : offsets[r + 1]]`."""
        return self._calls.run("allgather_v", lambda group: collectives.allgather_v(group, x, out, algorithm))

    def barrier(self) -> None:
        """Returns once every member has called it."""
        self._calls.run("barrier", lambda group: group.exchange("barrier()"))

    def checkpoint(self, value: Any) -> None:
        """Keeps a copy of `value` in memory as the next version, if this batch is committed. All members call it."""

        def keep(group: Group) -> None:
            snapshot = codec.encode(value).copy()
            group.exchange("checkpoint()")  # or the members' versions could drift apart
            self._to_save = (self._version + 1, snapshot)

        self._calls.run("checkpoint", keep)

    def load_checkpoint(self) -> tuple[int, Any]:
        """The newest committed version and a copy of its value, or `(0, None)`."""
        return self._calls.run("load_checkpoint", lambda group: (self._version, codec.fill(self._saved, group.device)))

    def _share_checkpoint(self, group: Group) -> None:
        version = int(group.exchange("the checkpoint's version", b"%d" % self._version)[0])
        received = send_value(group, group.state_senders, lambda: self._saved) if version else None
        if group.rank in group.state_senders:
            self._version, self._saved = version, received.copy() if received else codec.encode(None)

    # Endings

    def leave(self) -> None:
        """Asks to leave, and returns at once. A later `begin_batch()` says not to continue."""
        self._session.leave("it called leave()")

    def finish(self) -> bool:
        """Ends the job for all, and says whether this worker is its leader."""
        self._require_member("finish")
        self._end_open_batch()
        self._session.finish()
        return self._session.is_leader

    def close(self) -> None:
        """Leaves without waiting to be replaced, and frees everything."""
        idle = self._calls.drain(_CLOSING_SECONDS if self._open else 0)
        self._closed = True
        try:
            if self._open and idle:
                # The others may need nothing more than this vote to keep their batch.
                self._session.leave("it closed", timeout=2 * _CLOSING_SECONDS)
                with suppress(ElfError):
                    self._end_open_batch(_CLOSING_SECONDS)
        finally:
            self._open = None
            self._session.close()
            self._calls.close()

    def _require_member(self, call: str) -> None:
        if self._closed:
            raise UsageError(f"{call}() was called on a worker that is closed")
        if not self._session.joined:
            raise UsageError(f"call commit_and_join() before {call}()")

    def _batch(self, call: str) -> Round:
        self._require_member(call)
        if self._open is None:
            raise UsageError(f"{call}() needs an open batch: call begin_batch() first")
        return self._open

    def _latest(self, attribute: str) -> Round:
        if self._last is None:
            raise UsageError(f"{attribute} is not known before the first begin_batch()")
        return self._last
