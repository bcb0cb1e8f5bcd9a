"""One membership in a job, as the worker sees it. Orders and outcomes go in; a status comes out.

The rules (docs/design.md gives the reasons):

- Vote only while running. A ballot that succeeds commits, unless a fence came first.
- After a fence or a failure commit nothing, keep the vote, and wait for the verdict.
- A verdict commits a vote that is one short of its count, drops any other, and voids every earlier go.
- Switch only when a ballot has shown that all saw the same go, and only at the start of a training batch.
- Pass over a phase only while waiting, when the controller says that the members are in a later one.
- A leaver that is switched out keeps its state until it is released.
"""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from elf_proto import elf_pb2 as pb

RankAssignment: TypeAlias = pb.Seat

_ALERTS_KEPT = 8


class Position(NamedTuple):
    """How many training batches, and how many shards, are committed."""

    step: int = 0
    shard: int = 0


class Outcome(Enum):
    """How a membership has ended."""

    FINISHED = auto()  # with the job
    TOO_LATE = auto()  # the job had finished without it
    RELEASED = auto()  # it left, and the job has gone on
    QUIT = auto()  # it went without waiting for that
    EVICTED = auto()
    REFUSED = auto()
    FAILED = auto()  # the job has stopped


_DISMISSALS = {
    pb.Dismissal.EVICTED: Outcome.EVICTED,
    pb.Dismissal.RELEASED: Outcome.RELEASED,
    pb.Dismissal.REFUSED: Outcome.REFUSED,
    pb.Dismissal.FINISHED: Outcome.TOO_LATE,
    pb.Dismissal.FAILED: Outcome.FAILED,
}


class Member:
    """Its attributes are for reading. Only its methods change them."""

    def __init__(self) -> None:
        self.phase = pb.Status.ARRIVED
        self.assignment = RankAssignment()
        self.ballots = 0
        self.position = Position()
        self.holder = False
        self.settled = False  # whether it has committed a ballot in this generation
        self.leaving = ""
        self.failure: pb.Failure | None = None
        self.stuck = ""
        self.in_debugger = False
        # What the controller has said.
        self.incarnation = ""
        self.lease = 0.0
        self.disband = self.knows_replica = False
        self.jobs_phase = 0
        self.go: RankAssignment | None = None
        self.verdict: pb.Verdict | None = None
        self.dismissal: pb.Dismissal | None = None
        # A START or RESUME that made this member a holder, until it has set the job's state up.
        self.bootstrap: pb.Verdict | None = None
        self._first_shard = 0
        self._vote: Position | None = None  # where the job stands if the open ballot commits
        self._proposal: RankAssignment | None = None
        self._agreed_go: RankAssignment | None = None
        self._built = 0
        self._build_failure: pb.Failure | None = None
        self._busy = False
        self._was_in_debugger = False  # in this round, so the others' deadline has run meanwhile
        self._attempt = 0  # the generation in which it last began a round
        self._unreachable: list[int] = []  # by this generation's survey
        self._alerts: list[pb.Alert] = []  # not yet acknowledged
        self._alert_count = 0
        self._ending = self._has_quit = False

    @property
    def finished(self) -> bool:
        return self.verdict is not None and self.verdict.kind == pb.Verdict.FINISH

    @property
    def outcome(self) -> Outcome | None:
        """None while this membership may have a batch ahead of it."""
        if self.finished:
            return Outcome.FINISHED
        if self.dismissal and not (self._has_quit and self.dismissal.kind == pb.Dismissal.RELEASED):
            return _DISMISSALS[self.dismissal.kind]
        return Outcome.QUIT if self.phase == pb.Status.GONE else None

    @property
    def is_leader(self) -> bool:
        """Of a finished job."""
        return self.finished and self.verdict is not None and self.verdict.leader

    @property
    def undecided(self) -> bool:
        """Whether it has voted and does not know the result."""
        return self._vote is not None

    @property
    def has_joiners(self) -> bool:
        """Whether some member of this generation still lacks the job's state."""
        return self.assignment.holders < self.assignment.size and not self.settled

    def runs(self, generation: int) -> bool:
        return self.phase == pb.Status.RUNNING and self.assignment.generation == generation

    def is_behind(self, own_phase: int) -> bool:
        is_waiting = self.phase in (pb.Status.ARRIVED, pb.Status.WAITING) and not self.leaving
        return is_waiting and self.jobs_phase > own_phase

    def wanted_groups(self) -> list[RankAssignment]:
        """Its place in each generation whose group should exist now."""
        if self.phase not in (pb.Status.WAITING, pb.Status.RUNNING):
            return []
        failed = self._built if self._build_failure else 0
        assignments = (self.assignment, self.go, self._proposal)
        return [each for each in assignments if each and each.rank >= 0 and each.generation not in (0, failed)]

    def status(self) -> pb.Status:
        return pb.Status(
            phase=self.phase,
            generation=self.assignment.generation,
            ballots=self.ballots,
            voted=self.undecided,
            holder=self.holder,
            settled=self.settled,
            step=self.position.step,
            shard=self.position.shard,
            first_shard=self._first_shard,
            leaving=self.leaving,
            failure=self.failure,
            built=self._built,
            build_failure=self._build_failure,
            busy=self._busy,
            alerts=self._alerts,
            stuck=self.stuck,
            in_debugger=self.in_debugger,
        )

    # From the controller

    def on_orders(self, orders: pb.Orders, *, busy: bool = False) -> None:
        """`busy` says whether the training thread is in the user's code, as opposed to waiting for its peers."""
        self.lease, self.knows_replica = orders.lease_seconds, orders.knows_replica
        self._alerts = [alert for alert in self._alerts if alert.number > orders.alerts_heard]
        if not orders.HasField("dismissal"):  # which may come from a job that has taken this one's name
            self.incarnation = orders.incarnation
        if self.finished or self.dismissal:
            return
        if orders.HasField("dismissal"):
            self._on_dismissal(orders.dismissal)
        if self.phase == pb.Status.GONE:
            return
        self.leave(orders.leave)
        self.disband, self.jobs_phase = orders.disband, orders.phase
        self._proposal = orders.proposal if orders.HasField("proposal") else None
        if orders.verdict.seat.generation > self.assignment.generation:
            self._on_verdict(orders.verdict)
        if orders.go.generation > self.assignment.generation:
            if self.phase == pb.Status.WAITING:
                self._enter(orders.go)
            elif self.phase == pb.Status.RUNNING:
                self.go = orders.go
        if orders.fence:
            self.on_failure(self.assignment.generation, pb.Failure(reason=orders.fence), busy=busy)

    def _on_dismissal(self, dismissal: pb.Dismissal) -> None:
        if dismissal.kind == pb.Dismissal.RELEASED and self.phase != pb.Status.GONE:
            self.leave(dismissal.reason)
            # A holder is released only once the others are past its last ballot, which needed its vote.
            if self.holder and self._vote is not None:
                self._commit(self._vote)
        self.dismissal, self.phase = dismissal, pb.Status.GONE

    def _on_verdict(self, verdict: pb.Verdict) -> None:
        if self._vote is not None and self.ballots == verdict.ballots - 1:
            self._commit(self._vote)
        if verdict.kind in (pb.Verdict.START, pb.Verdict.RESUME) and verdict.seat.rank < verdict.seat.holders:
            self.bootstrap, self.holder = verdict, True
        self.verdict, self._vote = verdict, None
        self._enter(verdict.seat)

    def _enter(self, assignment: RankAssignment) -> None:
        self.phase = pb.Status.ENDED if self._ending or self.finished else pb.Status.RUNNING
        self.assignment, self.settled = assignment, False
        self.failure, self.go, self._agreed_go, self._busy = None, None, None, False
        self._first_shard, self._unreachable = self.position.shard, []
        self._was_in_debugger = self.in_debugger

    # From the groups

    def on_built(self, generation: int, failure: pb.Failure | None = None) -> None:
        if self._proposal and generation == self._proposal.generation:
            self._built, self._build_failure = generation, failure
        elif failure:
            self.on_failure(generation, _with(failure, pb.Failure(building=True)))

    def on_survey(self, generation: int, unreachable: list[int]) -> None:
        """The ranks not reached so far. They go into its report, even if another member's failure comes first."""
        if self.runs(generation):
            self._unreachable = unreachable

    def on_failure(self, generation: int, failure: pb.Failure, *, busy: bool = False) -> None:
        if self.runs(generation):
            self.phase, self._busy = pb.Status.HELD, busy and not self._was_in_debugger
            self.failure = _with(failure, pb.Failure(unreachable=self._unreachable))

    # From the training thread

    def request_rank(self) -> None:
        if self.phase == pb.Status.ARRIVED:
            self.phase = pb.Status.WAITING

    def pass_phase(self) -> None:
        """It will be in its own code for some time, and asks for no rank meanwhile."""
        if self.phase == pb.Status.WAITING:
            self.phase = pb.Status.ARRIVED

    def on_bootstrapped(self, position: Position) -> None:
        """It has set the job's state up, afresh or from what it had."""
        self.bootstrap, self.position, self._first_shard = None, position, position.shard

    def switch(self) -> bool:
        """At the start of a training batch. True if there was a change to make."""
        if self.phase != pb.Status.RUNNING or self._agreed_go is None:
            return False
        if self._agreed_go.rank < 0:
            self.phase = pb.Status.RETIRED
        else:
            self._enter(self._agreed_go)
        return True

    def begin_round(self) -> None:
        self._attempt, self._was_in_debugger = self.assignment.generation, self.in_debugger

    def catch_up(self, ballots: int, position: Position) -> None:
        """A joiner learns from rank 0 where its generation begins."""
        if not self.holder:
            self.ballots, self.position, self._first_shard = ballots, position, position.shard

    def vote(self, position: Position) -> int:
        """Votes to move the job to `position`. Returns what goes in the ballot: the newest go seen, or 0."""
        self._vote = position
        return self.go.generation if self.go else 0

    def on_ballot(self, generation: int, gos: list[int]) -> None:
        """The ballot in `generation` has succeeded, with these votes."""
        if self.runs(generation) and self._vote is not None:
            self._commit(self._vote)
            self.settled = True
            if self.go and set(gos) == {self.go.generation}:
                self._agreed_go = self.go

    def _commit(self, position: Position) -> None:
        self.ballots, self.position, self.holder, self._vote = self.ballots + 1, position, True, None

    def leave(self, reason: str) -> None:
        """Asks to be replaced, unless `reason` is empty. The first reason stays. Safe in a signal handler."""
        if reason and not self.leaving:
            self.leaving = reason

    def alert(self, cause: str, reason: str) -> None:
        """A controller of an earlier release acknowledges none, so only the newest are kept."""
        self._alert_count += 1
        self._alerts = [*self._alerts, pb.Alert(number=self._alert_count, cause=cause, reason=reason)][-_ALERTS_KEPT:]

    def on_stuck(self, stack: str) -> None:
        """`stack` is empty once the training thread has moved on."""
        self.stuck = stack

    def on_debugger(self, is_stopped: bool) -> None:
        """Time at a debugger's prompt is not held against it."""
        self.in_debugger = is_stopped
        if is_stopped:
            self._was_in_debugger, self._busy = True, False

    def end(self) -> None:
        """The training loop is over."""
        self._ending = True
        if self.phase in (pb.Status.RUNNING, pb.Status.HELD):
            self.phase = pb.Status.ENDED

    def quit(self, failure: pb.Failure | None = None) -> None:
        """Goes without waiting to be replaced."""
        if not self.outcome:
            self.phase, self._has_quit = pb.Status.GONE, True
            self.failure = failure and _with(failure, pb.Failure(attempt=self._attempt))


def _with(failure: pb.Failure, more: pb.Failure) -> pb.Failure:
    """Leaves `failure` as it is, since one can stand for several groups."""
    more.MergeFrom(failure)
    return more
