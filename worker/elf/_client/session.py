"""One process's part in a job: a series of memberships, from its first join through evictions and returns."""

import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import grpc

from elf._base import forks
from elf._base.settings import Settings
from elf._client.description import within_limit
from elf._client.hangs import DebuggerDetector, HangDetector
from elf._client.membership import Membership, OtherPhase
from elf._client.participant import JobSpec, PhaseIsOver, Round
from elf._client.telemetry import Telemetry
from elf._client.watchdog import GpuHealth, LeaveRequest, Watchdog
from elf._comm.backends import library_versions
from elf._comm.faults import FaultPlan
from elf._comm.group import Group
from elf._protocol.member import Member, Outcome, Position
from elf_controller import create_controller
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import CollectiveError, ElfError, Evicted, JobFailed, Refused, UsageError
from elf_proto._limits import MAX_LIST_ENTRIES, MAX_REASON_CHARS
from elf_proto._log import get_logger

_FREE_SECONDS = 5.0
_MAX_FRUITLESS_JOINS = 10  # each can cost the job a recovery
_ABORT_HANGS = "NCCL's abort has not returned, so this process's GPU cannot be trusted: start the worker again"


class _HeldState(NamedTuple):
    """What an earlier membership has left in memory."""

    position: Position
    incarnation: str


class Session:
    """A `Participant`, whose docstrings say what the methods do. The `on_` functions are called from another thread.

    `on_hang` gets the error that is to end the training thread's hang. Without it, the user's code has no deadline.
    """

    must_finish = False

    def __init__(
        self,
        settings: Settings,
        faults: FaultPlan | None,
        telemetry: Telemetry,
        leave_timeout: float,
        on_leave_timeout: Callable[[], None] = lambda: None,
        on_hang: Callable[[ElfError], None] | None = None,
    ) -> None:
        self._settings, self._faults, self._telemetry = settings, faults, telemetry
        self._log = get_logger(worker=settings.name)
        self._leave_request = LeaveRequest(leave_timeout)
        self._on_leave_timeout, self._on_hang = on_leave_timeout, on_hang
        self._hang = HangDetector(settings.step_timeout, self._log)
        self._debugger = DebuggerDetector()
        self._resources = ExitStack()
        self._newest: Membership | None = None
        self._held: _HeldState | None = None
        self._fruitless_joins = 0
        self._in_child = self._abort_hangs = False

    @property
    def joined(self) -> bool:
        return self._newest is not None

    @property
    def outcome(self) -> Outcome | None:
        return Outcome.FINISHED if self._in_child else self._member.outcome  # a child has nothing left to end

    @property
    def is_holder(self) -> bool:
        return self._member.holder

    @property
    def is_leader(self) -> bool:
        return self._member.is_leader

    @property
    def leaving(self) -> bool:
        return bool(self._leave_request.reason or self._member.leaving)

    @property
    def _membership(self) -> Membership:
        if self._in_child:
            raise UsageError("this process was forked from a worker, and cannot take part in the job in its place")
        assert self._newest
        return self._newest

    @property
    def _member(self) -> Member:
        assert self._newest
        return self._newest.member

    # Joining

    def expected_world_size(self) -> int:
        settings, members = self._settings, 0
        if settings.controller:
            with closing(Client(settings.controller)) as client, suppress(grpc.RpcError):  # `join` will say why
                request = pb.ListJobsRequest(job=settings.job)
                jobs = client.stub.ListJobs(request, timeout=settings.connect_timeout, metadata=client.metadata).jobs
                members = jobs[0].members
        return members + settings.replica_size if members else settings.initial_workers

    def join(self, spec: JobSpec) -> None:
        self._spec, settings, resources = spec, self._settings, self._resources
        if self._newest:
            self._membership.enter_phase(self._hello(settings.initial_workers))
            return
        self._connect()
        forks.in_child(self._disown)
        resources.callback(lambda: self._newest.close(_FREE_SECONDS) if self._newest else None)
        self._gpu = resources.enter_context(closing(GpuHealth(settings.device, self._telemetry)))
        resources.enter_context(closing(Watchdog(self._watch)))
        self._register(settings.initial_workers, settings.connect_timeout)
        if self._is_too_late() and spec.goes_further():
            self._membership.close(patience=0)
            self._register(settings.initial_workers, settings.connect_timeout, goes_further=True)

    def _connect(self) -> None:
        self._client = self._resources.enter_context(closing(Client(self._find_controller())))

    def _find_controller(self) -> str:
        return self._settings.controller or self._resources.enter_context(create_controller()).address

    def _is_too_late(self) -> bool:
        return self.outcome is Outcome.TOO_LATE

    def is_behind(self, phase: int) -> bool:
        return self._newest is not None and self._member.is_behind(phase)

    def pass_phase(self) -> None:
        self._held = None
        self._hang.disarm()
        if self._newest:
            self._spec = self._spec._replace(phase=(self._spec.phase or 0) + 1, traits=())
            hello = self._hello(self._settings.initial_workers)
            hello.between_phases = True
            self._membership.enter_phase(hello)

    def _hello(self, initial_workers: int) -> pb.Hello:
        held = self._held
        return pb.Hello(
            job=self._settings.job,
            name=self._settings.name,
            host=socket.gethostname(),
            description=within_limit(self._spec.description),
            initial_workers=initial_workers,
            total_steps=self._spec.total_steps,
            can_resume=self._spec.has_checkpoints or held is not None,
            held_step=held.position.step if held else 0,
            incarnation=held.incarnation if held else "",
            traits=[*library_versions(self._settings.device), *self._spec.traits][:MAX_LIST_ENTRIES],
            phase=self._spec.phase,
        )

    def _register(self, initial_workers: int, timeout: float, *, goes_further: bool = False) -> None:
        hello = self._hello(initial_workers)
        hello.worker, hello.goes_further = uuid.uuid4().hex, goes_further
        self._telemetry.record_join()
        self._newest = Membership(self._client, hello, self._settings, self._telemetry, self._faults)
        if reason := self._leave_request.reason:
            self._membership.leave(reason)
        self._membership.connect(timeout)
        self._raise_if_stopped()

    def _rejoin(self) -> None:
        member = self._member
        assert member.dismissal
        reason = member.dismissal.reason
        self._count_join(reason)
        self._log.warning("evicted, and joining again", reason=reason)
        if member.holder and not member.bootstrap:
            self._held = _HeldState(member.position, member.incarnation)
        self._join_again()

    def _count_join(self, reason: str) -> None:
        self._fruitless_joins = 0 if self._member.holder else self._fruitless_joins + 1
        if self._fruitless_joins >= _MAX_FRUITLESS_JOINS:
            raise Refused(f"this worker was evicted {_MAX_FRUITLESS_JOINS} times before it had the state: {reason}")

    def _queue_again(self, jobs_phase: int) -> None:
        """The new membership comes first, so that a last holder who is leaving still sees someone to hand over to."""
        old, reason = self._membership, f"the job is in phase {jobs_phase}, and this worker in {self._spec.phase or 0}"
        self._count_join(reason)
        self._log.info("joining again", reason=reason)
        old.leave(reason)
        try:
            self._register(1, self._settings.controller_timeout)
        finally:
            old.close(patience=0)
        if jobs_phase > (self._spec.phase or 0):
            raise PhaseIsOver

    def start_over(self, reason: str) -> None:
        self._log.warning("joining again", reason=reason)
        self._membership.leave(reason)
        self._held = None
        self._join_again()

    def _join_again(self) -> None:
        initial_workers = 1 if self._member.assignment.generation else self._settings.initial_workers
        self._membership.close(patience=0)
        self._register(initial_workers, self._settings.controller_timeout)

    def _raise_if_stopped(self) -> None:
        if self._gpu.fault:
            raise ElfError(self._gpu.fault)
        if dismissal := self._member.dismissal:
            if dismissal.kind == pb.Dismissal.REFUSED:
                raise Refused(f"the job {self._settings.job!r} refused this worker: {dismissal.reason}")
            if dismissal.kind == pb.Dismissal.FAILED:
                raise JobFailed(f"the job {self._settings.job!r} has stopped: {dismissal.reason}")

    # Rounds

    def begin(self, *, training: bool) -> Round | None:
        asked = time.monotonic()
        if training:
            self._telemetry.record_next_step(asked)
        self._hang.disarm()
        if training and self._abort_hangs:  # here, where the state is whole and can be saved
            raise ElfError(_ABORT_HANGS)
        while True:
            group, verdict = self._await_group(training=training)
            if group is None:
                self._raise_if_stopped()
                if not (training and self.outcome is Outcome.EVICTED and not self.leaving):
                    return None
                self._rejoin()
                continue
            try:
                if verdict:
                    self._bootstrap(resume=verdict == pb.Verdict.RESUME)
                if self._membership.open_generation(group):
                    self._held = None  # what is in memory is about to be overwritten
                if round_ := self._membership.begin(group, asked):
                    self._hang.restart()
                    return round_
            except CollectiveError:
                pass
            except OtherPhase as other:
                self._queue_again(other.phase)

    def _await_group(self, *, training: bool) -> tuple[Group | None, int]:
        """Also `_bootstrap_kind`."""
        return self._membership.await_group(training=training), self._bootstrap_kind

    @property
    def _bootstrap_kind(self) -> int:
        """START or RESUME if this member has yet to set the job's state up, and otherwise 0."""
        verdict = self._member.bootstrap
        return verdict.kind if verdict else 0

    def meet_siblings(self, group: Group, place: str) -> None:
        """It has none."""

    def any_sibling(self, flag: bool) -> bool:
        return flag

    def await_siblings_shards(self, group: Group, seconds: float) -> None:
        pass

    def _bootstrap(self, *, resume: bool) -> None:
        position = self._spec.bootstrap(self._held.position if self._held else None)
        if position is None and (resume or self._spec.phase):
            reason = "no worker that has the job's state is left, and there is no checkpoint"
            self._membership.quit(pb.Failure(cause=pb.Failure.NO_STATE, reason=reason))
            raise JobFailed(f"the job {self._settings.job!r} has stopped: {reason}")
        self._membership.bootstrapped(position or Position())

    def commit(self, round_: Round, position: Position | None = None, timeout: float | None = None) -> bool:
        committed = self._membership.commit(round_, position, timeout)
        self._hang.restart()
        if not committed:
            self._raise_if_stopped()
        if committed is None:
            raise Evicted(f"the job went on without this worker: {round_.group.error}")
        return committed

    def explain(self, group: Group, timeout: float) -> str:
        """Why `group` failed."""
        return self._membership.explain(group, timeout)

    def note_progress(self) -> None:
        self._hang.note_progress()

    def end_deadline(self) -> None:
        self._hang.disarm()

    def alert(self, cause: str, reason: str) -> None:
        if self._newest and not self._in_child:
            self._newest.alert(cause, _sendable(reason))

    # Endings

    def leave(self, reason: str, timeout: float | None = None) -> None:
        self._leave_request.make(reason, timeout)
        if self._newest:
            self._newest.leave(reason)

    def finish(self) -> None:
        if not self._in_child:
            self._membership.finish()
            self._raise_if_stopped()

    def quit(self, exception: str | None = None) -> None:
        if self._newest and not self._in_child:
            self._newest.quit(
                pb.Failure(cause=pb.Failure.EXCEPTION, reason=_sendable(exception)) if exception else None
            )

    def check_gpu(self) -> bool:
        if self._in_child:
            return False  # so it saves nothing
        if fault := self._gpu.check():
            self._membership.quit(pb.Failure(cause=pb.Failure.HARDWARE, reason=fault))
        return not fault

    def close(self) -> None:
        if not self._in_child:
            self._resources.close()

    def _disown(self) -> None:
        """In a forked child. The control channels close their own sockets, and no wait depends on the back end's."""
        self._in_child = True
        forks.never_destroy(self)
        forks.drop_grpc_connections(self._client.address.port)

    def _watch(self) -> None:
        """On the watchdog's thread."""
        if (membership := self._newest) is None:
            return
        membership.expire_builds()
        if self.leaving and self._leave_request.is_overdue():
            if not membership.member.outcome:
                self._log.warning("leaving without a hand-over", reason="leave_timeout has passed")
                membership.quit()
            self._on_leave_timeout()  # also if it was evicted, and until the training thread can be interrupted
        if stuck := membership.group_with_hanging_abort():
            self._abort_hangs = True
            if stuck.waiting and self._on_hang:
                self._on_hang(ElfError(_ABORT_HANGS))
        membership.report_debugger(self._debugger.check(self._hang.moves))
        if self._on_hang and (error := self._check_for_hang(membership)):
            self._on_hang(error)
        if self._gpu.is_due():
            self.check_gpu()

    def _check_for_hang(self, membership: Membership) -> ElfError | None:
        """Tells the controller, which evicts this member if others wait for it, and stops the job if none does."""
        member = membership.member
        stack, dismissal = self._hang.check(waiting=membership.is_waiting() or member.in_debugger), member.dismissal
        membership.report_stuck(_sendable(stack))
        if stack and dismissal and dismissal.kind == pb.Dismissal.FAILED:
            return JobFailed(f"the job {self._settings.job!r} has stopped: {dismissal.reason}")
        if self._hang.is_hopeless:
            return ElfError(f"this worker hangs in its own code, far beyond step_timeout, at {stack}")
        return None


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()[:MAX_REASON_CHARS]
