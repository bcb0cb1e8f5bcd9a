"""A worker's part in a job, through evictions and returns: batches, ballots, leaving and finishing."""

import math
import socket
import struct
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from elf._base.gpu import GpuMonitor
from elf._base.settings import Settings
from elf._client.membership import Membership
from elf._client.telemetry import Meter
from elf._comm.group import BUILD_SECONDS, Group
from elf._protocol.member import Member, Position
from elf.testing import FaultPlan
from elf_controller import create_controller
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import CollectiveError, ElfError, Evicted, JobFailed, Refused
from elf_proto._limits import MAX_REASON_CHARS
from elf_proto._log import get_logger

_WATCH_SECONDS = 0.1
_GPU_SECONDS = 2.0
_FREE_SECONDS = 5.0
_MAX_FRUITLESS_JOINS = 10  # each can cost the job a recovery
_OPENING = struct.Struct("<3Q")


class Round(NamedTuple):
    """An open batch of any kind: training, evaluation, transfer or save."""

    group: Group
    position: Position
    ballots: int
    has_joiners: bool


class Terms(NamedTuple):
    """What a worker tells the controller about its job."""

    description: dict[str, str]
    total_steps: int = 0
    has_checkpoints: bool = False
    # For a founder. Takes the position of the state in memory, if any, and returns that of the state it has set up.
    restore: Callable[[Position | None], Position | None] = lambda held: held


class Session:
    """`leave` is safe from anywhere. All else belongs to the training thread."""

    def __init__(self, settings: Settings, faults: FaultPlan | None) -> None:
        self.settings = settings
        self.log = get_logger(worker=settings.name)
        self.meter = Meter()
        self.member = Member()
        self.hardware_fault: str | None = None
        self.leave_timeout = settings.controller_timeout
        self.on_leave_timeout: Callable[[], None] = lambda: None
        self._faults = faults
        self._resources = ExitStack()
        self._membership: Membership | None = None
        self._held: Position | None = None  # of the state that an earlier membership left in memory
        self._held_from = ""
        self._leaving = ""
        self._announced = 0
        self._fruitless_joins = 0
        self._gpu_lock = threading.Lock()

    @property
    def joined(self) -> bool:
        return self._membership is not None

    @property
    def leaving(self) -> bool:
        return bool(self._leaving or self.member.leaving)

    @property
    def evicted(self) -> bool:
        return self._dismissed(pb.Dismissal.EVICTED)

    @property
    def released(self) -> bool:
        """Whether the job has let this worker go, after going on without it."""
        return self._dismissed(pb.Dismissal.RELEASED) and not self._current.has_quit

    @property
    def came_too_late(self) -> bool:
        return self._dismissed(pb.Dismissal.FINISHED)

    @property
    def is_leader(self) -> bool:
        """Of a finished job."""
        return self.member.finished and self.member.verdict is not None and self.member.verdict.leader

    def _dismissed(self, kind: pb.Dismissal.Kind.ValueType) -> bool:
        return self.member.dismissal is not None and self.member.dismissal.kind == kind

    @property
    def _current(self) -> Membership:
        assert self._membership
        return self._membership

    # Joining

    def join(self, terms: Terms) -> None:
        """Returns once the controller has taken this worker's name down, or raises why it has not."""
        self._terms = terms
        address = self.settings.controller or self._resources.enter_context(create_controller()).address
        self._client = Client(address)
        self._resources.callback(self._client.close)
        self._resources.callback(lambda: self._current.close(_FREE_SECONDS) if self.joined else None)
        self._gpu = self._resources.enter_context(closing(GpuMonitor(self.settings.device)))
        closed = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(closed,), name="elf-watch", daemon=True)
        watcher.start()
        self._resources.callback(watcher.join, _FREE_SECONDS)
        self._resources.callback(closed.set)
        self._say_hello(self.settings.initial_workers, self.settings.connect_timeout)

    def _say_hello(self, initial_workers: int, timeout: float) -> None:
        hello = pb.Hello(
            job=self.settings.job,
            worker=uuid.uuid4().hex,
            name=self.settings.name,
            host=socket.gethostname(),
            description=self._terms.description,
            initial_workers=initial_workers,
            total_steps=self._terms.total_steps,
            can_resume=self._terms.has_checkpoints or self._held is not None,
            held_step=self._held.step if self._held else 0,
            incarnation=self._held_from,
        )
        self._membership = Membership(self._client, hello, self.settings, self.meter, self._faults)
        self.member = self._membership.member
        self._membership.connect(timeout, give_up=lambda: self.leaving)
        if self._leaving:
            self.leave(self._leaving)
        self._raise_if_stopped()

    def _join_again(self) -> None:
        assert self.member.dismissal
        self._fruitless_joins = 0 if self.member.holder else self._fruitless_joins + 1
        if self._fruitless_joins >= _MAX_FRUITLESS_JOINS:
            reason = self.member.dismissal.reason
            raise Refused(f"this worker was evicted {_MAX_FRUITLESS_JOINS} times before it had the state: {reason}")
        self.log.warning("evicted, and joining again", reason=self.member.dismissal.reason)
        if self.member.holder and not self.member.founding:
            self._held, self._held_from = self.member.position, self._current.incarnation
        initial_workers = 1 if self.member.seat.generation else self.settings.initial_workers
        self._current.close(patience=0)
        self.meter.rejoined()
        self._announced = 0
        self._say_hello(initial_workers, self.settings.controller_timeout)

    def _raise_if_stopped(self) -> None:
        if self.hardware_fault:
            raise ElfError(self.hardware_fault)
        if dismissal := self.member.dismissal:
            if dismissal.kind == pb.Dismissal.REFUSED:
                raise Refused(f"the job {self.settings.job!r} refused this worker: {dismissal.reason}")
            if dismissal.kind == pb.Dismissal.FAILED:
                raise JobFailed(f"the job {self.settings.job!r} has stopped: {dismissal.reason}")

    # Batches

    def begin(self, *, training: bool) -> Round | None:
        """Waits for a group to work in. None if there is no further batch for this worker.

        Only a training batch can begin with a change of members, or with this worker's return from an eviction.
        """
        while True:
            group = self._await_group(training)
            if group is None:
                self._raise_if_stopped()
                if not (training and self.evicted and not self.leaving):
                    return None
                self._join_again()
                continue
            member = self.member
            with suppress(CollectiveError):
                if group.generation != self._announced:
                    self._open(group)
                with self._current.lock:
                    if member.runs(group.generation):
                        return Round(group, member.position, member.ballots, member.has_joiners)

    def _await_group(self, training: bool) -> Group | None:
        membership, member = self._current, self.member

        def group() -> Group | None:
            found = membership.groups.get(member.seat.generation)
            return found if found and found.ready and member.phase == pb.Status.RUNNING else None

        def gone() -> bool:
            if member.phase == pb.Status.RETIRED:
                return False
            return member.over or (training and self.leaving and (member.disband or not member.seat.generation))

        with membership.lock:
            if member.phase == pb.Status.ARRIVED or (training and member.switch()):
                member.ask_for_seat()
                membership.sync()
            membership.wait(lambda: gone() or group() is not None)
            return None if gone() else group()

    def _open(self, group: Group) -> None:
        """The first use of a generation. Joiners learn from rank 0 where it begins."""
        member, lock = self.member, self._current.lock
        if member.founding:
            self._found(resume=member.founding.kind == pb.Verdict.RESUME)
        if group.holders < group.size:
            # A joiner is here before the others have finished their step, and a founder may have been loading.
            timeout = None if member.holder else self.settings.join_timeout
            opening = group.exchange("a new generation", _OPENING.pack(member.ballots, *member.position), timeout)
            ballots, step, shard = _OPENING.unpack(opening[0])
            self._held = None  # what is in memory is about to be overwritten
            with lock:
                member.adopt(ballots, Position(step, shard))
        self._announced = group.generation
        recovered = member.verdict and member.verdict.seat.generation == group.generation
        reason = member.verdict.reason if member.verdict and recovered else self._why_switched(group)
        where = {"rank": group.rank, "workers": group.size, "step": member.position.step}
        self.log.info("new generation", reason=reason, generation=group.generation, **where)

    @staticmethod
    def _why_switched(group: Group) -> str:
        return f"{group.size - group.holders} joined" if group.holders < group.size else "a member left"

    def _found(self, *, resume: bool) -> None:
        position = self._terms.restore(self._held)
        if position is None and resume:
            reason = "no worker that has the job's state is left, and there is no checkpoint"
            self._current.quit(pb.Failure(cause=pb.Failure.NO_STATE, reason=reason))
            raise JobFailed(f"the job {self.settings.job!r} has stopped: {reason}")
        with self._current.lock:
            self.member.found(position or Position())

    def commit(self, round_: Round, position: Position | None = None, timeout: float | None = None) -> bool:
        """Holds the ballot, and says whether the batch is committed. A training batch gives the next `position`."""
        membership, member, group = self._current, self.member, round_.group
        with membership.lock:
            go = member.vote(position or round_.position) if member.runs(group.generation) else None
        votes = None
        if go is not None:
            with suppress(CollectiveError):
                votes = group.exchange("the end of the batch", b"%d" % go, timeout)
        with membership.lock:
            if votes:
                settled = member.settled
                member.count(group.generation, [int(vote) for vote in votes])
                if not settled or not round_.position.step:  # after a first step, fresh weights will no longer do
                    membership.link.nudge()
            if member.ballots == round_.ballots:
                membership.wait(lambda: member.phase != pb.Status.HELD)
            if member.ballots > round_.ballots:
                if position:
                    self.meter.committed(group.generation)
                return True
            self._raise_if_stopped()
            if member.phase == pb.Status.GONE and (member.holder or member.undecided):
                raise Evicted(f"the job went on without this worker: {group.error}")
            return False

    def explain(self, group: Group, timeout: float) -> str:
        """Why `group` failed. What a worker sees is often only a symptom, so this waits a little for the verdict."""
        member = self.member
        with self._current.lock:
            if member.failure is None or member.failure.cause == pb.Failure.PEER:
                self._current.lock.wait_for(lambda: member.phase != pb.Status.HELD, timeout)
                if member.verdict and member.verdict.seat.generation > group.generation:
                    return member.verdict.reason
        return group.error or ""

    # Endings

    def leave(self, reason: str) -> None:
        """Asks to be replaced. After `leave_timeout` seconds it goes anyway."""
        self._leaving = self._leaving or reason
        self.member.leaving = self.member.leaving or reason
        if self._membership:
            self._membership.link.nudge()

    def finish(self) -> None:
        """Ends the job for all, unless it has gone on without this worker."""
        membership, member = self._current, self.member
        with membership.lock:
            if not member.seat.generation:
                member.quit()
            member.end()
            membership.sync()
            membership.wait(lambda: member.over)
        self._raise_if_stopped()

    def quit(self, exception: str | None = None) -> None:
        """Goes now. If that is because of an exception, the controller is told."""
        if self._membership:
            reason = (exception or "").encode(errors="replace").decode()[:MAX_REASON_CHARS]
            self._membership.quit(pb.Failure(cause=pb.Failure.EXCEPTION, reason=reason) if exception else None)

    def close(self) -> None:
        self._resources.close()

    def _watch(self, closed: threading.Event) -> None:
        """Keeps the deadlines that the training thread may be too busy to keep, and watches the GPU."""
        gpu_due, leaving_since = 0.0, math.inf
        stuck = pb.Failure(cause=pb.Failure.TIMEOUT, reason=f"no group was built in {BUILD_SECONDS:g} s")
        while not closed.wait(_WATCH_SECONDS):
            membership, now = self._membership, time.monotonic()
            if membership is None:
                continue
            membership.fail_builds(stuck, older_than=BUILD_SECONDS)
            if self.leaving:
                leaving_since = min(leaving_since, now)
            if now + 2 * _WATCH_SECONDS > leaving_since + self.leave_timeout:
                self._leave_now(membership)
            if now >= gpu_due:
                gpu_due = now + _GPU_SECONDS
                self.check_gpu()

    def check_gpu(self) -> bool:
        """Whether the GPU can be trusted. If not, this worker has now gone, and its state with it."""
        if self._gpu_lock.acquire(timeout=_GPU_SECONDS):  # a driver call can hang
            try:
                self.meter.gpu, self.hardware_fault = self._gpu.read(), self.hardware_fault or self._gpu.fault()
            finally:
                self._gpu_lock.release()
        if self.hardware_fault:
            self._current.quit(pb.Failure(cause=pb.Failure.HARDWARE, reason=self.hardware_fault))
        return not self.hardware_fault

    def _leave_now(self, membership: Membership) -> None:
        if not membership.member.over:
            self.log.warning("leaving without a hand-over", reason="leave_timeout has passed")
            membership.quit()
        self.on_leave_timeout()  # also if it was evicted, and until the training thread can be interrupted
