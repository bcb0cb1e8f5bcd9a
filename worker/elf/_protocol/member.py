"""One membership in a job, as the worker sees it. Orders and outcomes go in; a status comes out.

The rules (docs/design.md gives the reasons):

- Vote only while running. A ballot that succeeds commits, unless a fence came first.
- After a fence or a failure commit nothing, keep the vote, and wait for the verdict.
- A verdict commits a vote that is one short of its count, drops any other, and voids every earlier go.
- Switch only when a ballot has shown that all saw the same go, and only at the start of a training batch.
- A leaver that is switched out keeps its state until it is released.
"""

from typing import NamedTuple

from elf_proto import elf_pb2 as pb


class Position(NamedTuple):
    """How many training batches, and how many shards, are committed."""

    step: int = 0
    shard: int = 0


class Member:
    def __init__(self) -> None:
        self.phase = pb.Status.ARRIVED
        self.seat = pb.Seat()
        self.ballots = 0
        self.position = Position()
        self.holder = False
        self.settled = False
        self.leaving = ""
        self.disband = False
        self.verdict: pb.Verdict | None = None
        self.dismissal: pb.Dismissal | None = None
        # A START or RESUME that made this member rank 0, until it has set the job's state up.
        self.founding: pb.Verdict | None = None
        self.failure: pb.Failure | None = None
        self._first_shard = 0
        self._vote: Position | None = None  # where the job stands if the open ballot commits
        self._proposal: pb.Seat | None = None
        self._go: pb.Seat | None = None
        self._agreed: pb.Seat | None = None
        self._built = 0
        self._build_failure: pb.Failure | None = None
        self._busy = False
        self._ending = False

    @property
    def finished(self) -> bool:
        return self.verdict is not None and self.verdict.kind == pb.Verdict.FINISH

    @property
    def over(self) -> bool:
        """Whether this membership has no batch ahead of it."""
        return self.finished or self.phase == pb.Status.GONE

    @property
    def undecided(self) -> bool:
        """Whether it has voted and does not know the outcome."""
        return self._vote is not None

    @property
    def has_joiners(self) -> bool:
        """Whether some member of this generation still lacks the job's state."""
        return self.seat.holders < self.seat.size and not self.settled

    def runs(self, generation: int) -> bool:
        return self.phase == pb.Status.RUNNING and self.seat.generation == generation

    def seats(self) -> list[pb.Seat]:
        """The generations whose groups should exist now."""
        if self.phase not in (pb.Status.WAITING, pb.Status.RUNNING):
            return []
        failed = self._built if self._build_failure else 0
        seats = (self.seat, self._go, self._proposal)
        return [seat for seat in seats if seat and seat.rank >= 0 and seat.generation not in (0, failed)]

    def status(self) -> pb.Status:
        return pb.Status(
            phase=self.phase,
            generation=self.seat.generation,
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
        )

    # From the controller

    def obey(self, orders: pb.Orders, *, busy: bool = False) -> None:
        """`busy` says whether the training thread is in the user's code, as opposed to waiting for its peers."""
        if self.finished or self.dismissal:
            return
        if orders.HasField("dismissal"):
            self._go_away(orders.dismissal)
        if self.phase == pb.Status.GONE:
            return
        self.leaving = self.leaving or orders.leave
        self.disband = orders.disband
        self._proposal = orders.proposal if orders.HasField("proposal") else None
        if orders.verdict.seat.generation > self.seat.generation:
            self._accept(orders.verdict)
        if orders.go.generation > self.seat.generation:
            if self.phase == pb.Status.WAITING:
                self._enter(orders.go)
            elif self.phase == pb.Status.RUNNING:
                self._go = orders.go
        if orders.fence:
            self.fail(self.seat.generation, pb.Failure(reason=orders.fence), busy=busy)

    def _go_away(self, dismissal: pb.Dismissal) -> None:
        if dismissal.kind == pb.Dismissal.RELEASED and self.phase != pb.Status.GONE:
            self.leaving = self.leaving or dismissal.reason
            # A holder is released only once the others are past its last ballot, which needed its vote.
            if self.holder and self._vote is not None:
                self._commit(self._vote)
        self.dismissal, self.phase = dismissal, pb.Status.GONE

    def _accept(self, verdict: pb.Verdict) -> None:
        if self._vote is not None and self.ballots == verdict.ballots - 1:
            self._commit(self._vote)
        if verdict.kind in (pb.Verdict.START, pb.Verdict.RESUME) and verdict.seat.rank == 0:
            self.founding, self.holder = verdict, True
        self.verdict, self._vote = verdict, None
        self._enter(verdict.seat)

    def _enter(self, seat: pb.Seat) -> None:
        self.phase = pb.Status.ENDED if self._ending or self.finished else pb.Status.RUNNING
        self.seat, self.settled = seat, False
        self.failure, self._go, self._agreed, self._busy = None, None, None, False
        self._first_shard = self.position.shard

    # From the groups

    def built(self, generation: int, failure: pb.Failure | None = None) -> None:
        if self._proposal and generation == self._proposal.generation:
            self._built, self._build_failure = generation, failure
        elif failure:
            self.fail(generation, failure)

    def fail(self, generation: int, failure: pb.Failure, *, busy: bool = False) -> None:
        if self.runs(generation):
            self.phase, self.failure, self._busy = pb.Status.HELD, failure, busy

    # From the training thread

    def ask_for_seat(self) -> None:
        if self.phase == pb.Status.ARRIVED:
            self.phase = pb.Status.WAITING

    def found(self, position: Position) -> None:
        """The founder has set the job's state up, afresh or from what it had."""
        self.founding, self.position, self._first_shard = None, position, position.shard

    def switch(self) -> bool:
        """At the start of a training batch. True if there was a change to make."""
        if self.phase != pb.Status.RUNNING or self._agreed is None:
            return False
        if self._agreed.rank < 0:
            self.phase = pb.Status.RETIRED
        else:
            self._enter(self._agreed)
        return True

    def adopt(self, ballots: int, position: Position) -> None:
        """A joiner learns from rank 0 where its generation begins."""
        if not self.holder:
            self.ballots, self.position, self._first_shard = ballots, position, position.shard

    def vote(self, position: Position) -> int:
        """Votes to move the job to `position`. Returns what goes in the ballot: the newest go seen, or 0."""
        self._vote = position
        return self._go.generation if self._go else 0

    def count(self, generation: int, gos: list[int]) -> None:
        """The ballot in `generation` has succeeded, with these votes."""
        if self.runs(generation) and self._vote is not None:
            self._commit(self._vote)
            self.settled = True
            if self._go and set(gos) == {self._go.generation}:
                self._agreed = self._go

    def _commit(self, position: Position) -> None:
        self.ballots, self.position, self.holder, self._vote = self.ballots + 1, position, True, None

    def end(self) -> None:
        """The training loop is over."""
        self._ending = True
        if self.phase in (pb.Status.RUNNING, pb.Status.HELD):
            self.phase = pb.Status.ENDED

    def quit(self, failure: pb.Failure | None = None) -> None:
        """Goes without waiting to be replaced."""
        if not self.over:
            self.phase, self.failure = pb.Status.GONE, failure
