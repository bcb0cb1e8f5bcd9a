"""One join, from hello to dismissal: the shell that gives a `Member` its lock, its stream, its groups and its waits."""

import math
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from elf._base.settings import Settings
from elf._client.groups import GroupPool
from elf._client.participant import PhaseIsOver, Round
from elf._client.rendezvous import own_address
from elf._client.stacks import report_stacks
from elf._client.stream import ControllerStream, StreamCallbacks
from elf._client.telemetry import Telemetry
from elf._comm.backends.nccl import BUILD_SECONDS
from elf._comm.faults import FaultPlan
from elf._comm.group import Group, GroupCallbacks
from elf._protocol.member import Member, Position
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import CollectiveError, ControllerError, ElfError
from elf_proto._log import get_logger

_WAKE_SECONDS = 0.1
_FAREWELL_SECONDS = 2.0
_FIRST_HEARTBEAT_SECONDS = 0.1
_OPENING = struct.Struct("<3Q")  # the count of ballots, and the position, at which a generation begins; then any phase


class OtherPhase(Exception):
    """The generation that this worker was to join is in another phase. The job moved on as it was being built."""

    def __init__(self, phase: int) -> None:
        self.phase = phase


class Membership:
    """Others may read `member`. Only this class changes it: under `_lock`, and then it calls `_sync`."""

    def __init__(
        self, client: Client, hello: pb.Hello, settings: Settings, telemetry: Telemetry, faults: FaultPlan | None
    ) -> None:
        self.member = Member()
        self._hello = hello
        self._client, self._settings, self._telemetry = client, settings, telemetry
        self._log = get_logger(worker=settings.name)
        self._lock = threading.Condition()
        self._groups = GroupPool(
            client, settings, faults, GroupCallbacks(self._on_built, self._on_failure, self._on_survey)
        )
        self._opened = 0  # the newest generation that the training thread has used
        self._waiting = self._stacks_are_wanted = False
        self._training_thread = threading.get_ident()
        self._leaving_since = math.inf
        callbacks = StreamCallbacks(self._report, self._heartbeat_seconds, self._on_orders, self._on_disconnect)
        with self._lock:
            self._stream = ControllerStream(client, callbacks)

    def connect(self, timeout: float) -> None:
        """Waits for the controller's first answer."""
        deadline = time.monotonic() + timeout
        with self._lock:
            while not (self.member.lease or self._has_given_up()):
                if self._stream.rejected or time.monotonic() > deadline:
                    raise self._stream.error
                self._lock.wait(_WAKE_SECONDS)
        if self.member.lease:
            host = own_address(self._client, self._settings.host)
            with self._lock:
                self._groups.listen_on(host)
                self._sync()

    def enter_phase(self, hello: pb.Hello) -> None:
        hello.worker = self._hello.worker
        with self._lock:
            self._hello = hello
            self.member.pass_phase()
            self._sync()
        self._stream.report_now()

    # Rounds, on the training thread

    def await_group(self, *, training: bool, began: float | None = None, until: float = math.inf) -> Group | None:
        """The group of the generation to work in, once it is built. None if there will be none.

        At `until` it raises `TimeoutError`. To wait on, call it again with the time when the wait first `began`.
        """
        member = self.member

        def group() -> Group | None:
            found = self._groups.get(member.assignment.generation)
            return found if found and found.ready and member.phase == pb.Status.RUNNING else None

        def gone() -> bool:
            if member.phase == pb.Status.RETIRED:
                return False
            return bool(member.outcome or (training and member.leaving and (member.disband or self._has_given_up())))

        with self._lock:
            if member.phase == pb.Status.ARRIVED or (training and member.switch()):
                member.request_rank()
                self._sync()
            if not (ready := group()):
                self._wait(lambda: gone() or group() is not None or member.is_behind(self._hello.phase), began, until)
            if member.is_behind(self._hello.phase) and not gone():
                member.pass_phase()
                raise PhaseIsOver
            return None if gone() else ready or group()

    def bootstrapped(self, position: Position) -> None:
        with self._lock:
            self.member.on_bootstrapped(position)

    def open_generation(self, group: Group) -> bool:
        """At a generation's first use, joiners learn from rank 0 where it begins. True if that has just happened."""
        if group.generation == self._opened:
            return False
        member, joiners = self.member, group.size - group.holders
        if joiners:
            # A joiner is here before the others have finished their step, and rank 0 may have been loading.
            timeout = None if member.holder else self._settings.join_timeout
            own = _OPENING.pack(member.ballots, *member.position) + (
                b"%d" % phase if (phase := self._hello.phase) else b""
            )
            opening = group.exchange("a new generation", own, timeout)[0]
            if (jobs_phase := int(opening[_OPENING.size :] or 0)) != phase:
                raise OtherPhase(jobs_phase)
            ballots, step, shard = _OPENING.unpack_from(opening)
            with self._lock:
                member.catch_up(ballots, Position(step, shard))
        self._opened, verdict = group.generation, member.verdict
        if verdict and verdict.seat.generation == group.generation:
            reason = verdict.reason
        else:
            reason = f"{joiners} joined" if joiners else "a member left"
        where = {"rank": group.rank, "workers": group.size, "step": member.position.step}
        self._log.info("new generation", reason=reason, generation=group.generation, **where)
        return bool(joiners)

    def begin(self, group: Group, asked: float) -> Round | None:
        """None if that group's generation is over already. `asked` is when the wait for this round began."""
        member = self.member
        with self._lock:
            if member.runs(group.generation):
                member.begin_round()
                self._training_thread, step = threading.get_ident(), member.position.step
                self._telemetry.pauses.on_begin(group.generation, group.size, step, asked, time.monotonic())
                return Round(group, group.rank, group.size, member.position, member.ballots, member.has_joiners)
        return None

    def commit(self, round_: Round, position: Position | None, timeout: float | None) -> bool | None:
        """Holds the ballot, and says whether the round is committed. None if this member will never learn that.

        Only a step has a `position`.
        """
        member, group = self.member, round_.group
        with self._lock:
            go = member.vote(position or round_.position) if member.runs(group.generation) else None
        votes = None
        if go is not None:
            with suppress(CollectiveError):
                votes = group.exchange("the end of the batch", b"%d" % go, timeout)
        with self._lock:
            if votes:
                settled = member.settled
                member.on_ballot(group.generation, [int(vote) for vote in votes])
                if not settled or not round_.position.step:  # after a first step, fresh weights will no longer do
                    self._stream.report_now()
            if member.ballots == round_.ballots:
                self._wait(lambda: member.phase != pb.Status.HELD)
            if member.ballots > round_.ballots:
                self._record_commit(round_, is_step=position is not None)
                return True
            return None if member.phase == pb.Status.GONE and (member.holder or member.undecided) else False

    def explain(self, group: Group, timeout: float) -> str:
        """Why `group` failed. What a worker sees is often only a symptom, so this waits a little for the verdict."""
        member = self.member
        with self._lock:
            if member.failure is None or member.failure.cause == pb.Failure.PEER:
                self._lock.wait_for(lambda: member.phase != pb.Status.HELD, timeout)
                if member.verdict and member.verdict.seat.generation > group.generation:
                    return member.verdict.reason
        return group.error or ""

    def alert(self, cause: str, reason: str) -> None:
        with self._lock:
            self.member.alert(cause, reason)
        self._stream.report_now()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for other processes that is neither in a group nor for the controller."""
        self._waiting = True
        try:
            yield
        finally:
            self._waiting = False

    # Endings

    def leave(self, reason: str) -> None:
        """Takes no lock, so that it is safe in a signal handler."""
        self._leaving_since = min(self._leaving_since, time.monotonic())
        self.member.leave(reason)
        self._stream.report_now()

    def finish(self) -> None:
        member = self.member
        with self._lock:
            if not member.assignment.generation:
                member.quit()
            member.end()
            self._sync()
            self._wait(lambda: member.outcome is not None)

    def quit(self, failure: pb.Failure | None = None) -> None:
        with self._lock:
            self.member.quit(failure)
            self._sync()

    def close(self, patience: float) -> None:
        """Says farewell, and gives the groups `patience` seconds to be freed."""
        self.quit()
        member, stream = self.member, self._stream
        with self._lock:
            self._lock.wait_for(lambda: member.finished or member.dismissal or stream.down_since, _FAREWELL_SECONDS)
        stream.close()
        self._groups.wait_until_freed(patience)

    # With the lock held

    def _wait(self, done: Callable[[], bool], began: float | None = None, until: float = math.inf) -> None:
        """Waits for something that takes the controller."""
        began, settings = began or time.monotonic(), self._settings
        self._waiting = True
        try:
            while not done():
                now, down_since = time.monotonic(), self._stream.down_since
                if down_since and now - max(began, down_since) > settings.controller_timeout:
                    raise ControllerError(f"gave up after {settings.controller_timeout:g} s: {self._stream.error}")
                if now - began > settings.join_timeout:
                    raise ElfError(f"the job had no place for this worker after {settings.join_timeout:g} s")
                if now > until:
                    raise TimeoutError
                self._lock.wait(_WAKE_SECONDS)
        finally:
            self._waiting = False

    def _record_commit(self, round_: Round, *, is_step: bool) -> None:
        """Under the same lock as the commit, so that no report has the step without its time."""
        if is_step:
            self._telemetry.record_commit(round_.group.generation)
        if is_step or not round_.has_joiners:
            self._telemetry.pauses.on_work(time.monotonic(), is_step=is_step)
        else:
            self._telemetry.pauses.on_transfer()

    def _has_given_up(self) -> bool:
        """A leaver with no rank waits a little to be released: one may be on its way, and the others count on that."""
        patience = 0 if self._stream.never_got_through else _FAREWELL_SECONDS
        return not self.member.assignment.generation and time.monotonic() > self._leaving_since + patience

    def _sync(self) -> None:
        """Makes the groups match the member, and tells the training thread and the controller."""
        if self.member.phase != pb.Status.RUNNING:  # that it runs can wait for the next heartbeat
            self._stream.report_now()
        self._groups.match(self.member, self._stream.relay)
        self._lock.notify_all()

    def _fail_builds(self, failure: pb.Failure, older_than: float = 0) -> None:
        for group in self._groups.under_construction(older_than):
            self._on_built(group, failure)

    # From the stream's, the groups' and the watchdog's threads

    def expire_builds(self) -> None:
        with self._lock:
            stuck = pb.Failure(cause=pb.Failure.TIMEOUT, reason=f"no group was built in {BUILD_SECONDS:g} s")
            self._fail_builds(stuck, older_than=BUILD_SECONDS)

    def is_waiting(self) -> bool:
        """Whether the training thread is waiting for its peers or the controller."""
        with self._lock:
            group = self._groups.get(self.member.assignment.generation)
            return self._waiting or (group is not None and group.waiting)

    def group_with_hanging_abort(self) -> Group | None:
        with self._lock:
            return self._groups.with_hanging_abort()

    def report_stuck(self, stack: str) -> None:
        with self._lock:
            if stack != self.member.stuck:
                self.member.on_stuck(stack)
                self._stream.report_now()

    def report_debugger(self, is_stopped: bool) -> None:
        with self._lock:
            if is_stopped != self.member.in_debugger:
                self.member.on_debugger(is_stopped)
                self._stream.report_now()

    def _report(self) -> tuple[pb.Hello, pb.Report]:
        with self._lock:
            report = pb.Report(status=self.member.status(), telemetry=self._telemetry.snapshot())
            if self._stacks_are_wanted:
                self._stacks_are_wanted = False
                report.stacks.extend(report_stacks(self._training_thread, waiting=self.is_waiting()))
            return self._hello, report

    def _heartbeat_seconds(self) -> float:
        # Large jobs beat more slowly, to spare the controller.
        return min(self.member.lease / 4, max(0.5, self.member.assignment.size / 400)) or _FIRST_HEARTBEAT_SECONDS

    def _on_orders(self, orders: pb.Orders) -> None:
        with self._lock:
            self.member.on_orders(orders, busy=not self.is_waiting())
            self._sync()
            if orders.wants_stacks:
                self._stacks_are_wanted = True
                self._stream.report_now()

    def _on_disconnect(self) -> None:
        with self._lock:
            # Keys that were on their way are lost, and after a restart of the controller all are.
            self._fail_builds(pb.Failure(reason="the controller was lost while a group was being built"))
            self._lock.notify_all()

    def _on_built(self, group: Group, failure: pb.Failure | None) -> None:
        with self._lock:
            if self._groups.get(group.generation) is group:
                self.member.on_built(group.generation, failure)
                if group.generation != self.member.assignment.generation:  # a proposal, whose go waits for this
                    self._stream.report_now()
                self._sync()

    def _on_survey(self, group: Group, unreachable: list[int]) -> None:
        with self._lock:
            self.member.on_survey(group.generation, unreachable)

    def _on_failure(self, group: Group, failure: pb.Failure) -> None:
        with self._lock:
            self.member.on_failure(group.generation, failure)
            self._sync()
