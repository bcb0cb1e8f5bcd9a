"""One job's state machine. Messages and the time go in; what to store and what to send come out of `drain`.

The rules (docs/design.md gives the reasons):

- Store before sending. A generation's number is never used twice.
- Join and leave: propose, let all build, say go. A go is outstanding until a member reports a ballot committed
  in the new generation. Until then nothing else is proposed and no leaver is released.
- Any failure fences every generation since the last verdict. Once each member has reported or is silent, the
  verdict keeps those who have the state at the highest count of ballots heard of, or a vote just below it.
- Nothing counts that comes from before the last verdict, or from a worker that was evicted.
- A silent member is evicted only in favour of a live holder, or after a long time.
- The job finishes when a member's loop has ended at that highest count. The oldest such member leads.

A message costs the same however many workers there are. Only a decision looks at them all.
"""

from collections.abc import Iterable

from elf_controller._core.leases import Leases
from elf_controller._core.lobby import Lobby, Peer
from elf_controller._core.outbox import UNKNOWN, Effects, Outbox, clip
from elf_controller._core.record import CRASH_LIMIT, Generation, Record, Stage
from elf_controller._core.recovery import Recovery
from elf_proto import elf_pb2 as pb

_RETRY_LEASES = 0.1  # the wait after a failed build that no joiner can be refused for
_REMOVED = "removed by an operator"
_REPORTING = (pb.Status.HELD, pb.Status.ENDED, pb.Status.RETIRED)
_FAREWELLS = {pb.Failure.EXCEPTION: "exception", pb.Failure.NO_STATE: "no_state", pb.Failure.HARDWARE: "gpu"}


class Job:
    def __init__(self, record: Record, lease: float, now: float) -> None:
        self.record = record
        self.peers: dict[str, Peer] = {}
        self.leases = Leases(lease)
        self.proposal: Generation | None = None
        self._lobby = Lobby(record)
        self._recovery = Recovery(record, self.leases)
        self._out = Outbox(record)
        self._building: set[str] = set()
        self._retry_at = now
        self._leaving = set(record.removals)
        self._staying = self._who_stays()
        self._disband = False
        if record.stage is Stage.RUNNING:
            for worker in record.members:
                self.leases.renew(worker, now)

    # What goes in

    def greet(self, hello: pb.Hello, status: pb.Status, now: float) -> None:
        """A worker has opened a stream, for the first time or again."""
        worker = hello.worker
        self._out.tell([worker])
        if worker in self.record.members:
            self.peers.setdefault(worker, Peer(hello))
        elif worker not in self._out.dismissals and worker not in self.peers:
            self._receive(hello, status)
        self.hear(worker, status, now)

    def hear(self, worker: str, status: pb.Status, now: float) -> None:
        peer = self.peers.get(worker)
        if peer is None or self.record.stage is Stage.FINISHED:
            return
        peer.status = status
        if worker in self.leases.silent and len(self.leases.silent) == len(self.record.members):
            self.leases.renew_connected(now)  # the fault may have been ours, so the others get time to come back
        self.leases.renew(worker, now)
        if worker in self.record.members:
            self._hear_member(worker, status)
        else:
            self._hear_joiner(worker, status)
        if worker in self._building and self.proposal and status.built == self.proposal.number:
            self._hear_build(worker, status, self.proposal, now)
        self._decide(now)

    def disconnect(self, worker: str, now: float) -> None:
        if worker in self.peers and self.record.stage is not Stage.FINISHED:
            self._suspect(worker, now, disconnected=True)
            self._decide(now)

    def tick(self, now: float) -> None:
        for worker in self.leases.expired(now):
            # A member that has not been seen since a restart has no connection that could come back to life.
            self._suspect(worker, now, disconnected=worker not in self.peers)
        self._decide(now)
        if self._recovery.is_due() and self.leases.hopeless(now):
            self._give_up()
            self._decide(now)

    def remove(self, worker: str, now: float) -> None:
        """An operator asks `worker` to leave."""
        record = self.record
        if worker in self._lobby.waiting:
            self._dismiss(worker, pb.Dismissal.RELEASED, _REMOVED)
        elif record.stage is Stage.RUNNING and worker in record.members and worker not in record.removals:
            record.removals.append(worker)
            self._note_leaver(worker)
            self._out.store = True
            self._out.tell([worker])
        self._decide(now)

    # What comes out

    def drain(self) -> Effects:
        return self._out.drain(self.orders)

    def orders(self, worker: str) -> pb.Orders:
        record = self.record
        orders = pb.Orders(incarnation=record.incarnation, lease_seconds=self.leases.seconds)
        if self.proposal and worker in self.proposal:
            orders.proposal.CopyFrom(self.proposal.seat(worker))
        if worker in record.members:
            orders.fence, orders.disband = record.fence, self._disband
            if worker in record.removals:
                orders.leave = _REMOVED
            if worker in record.verdict:
                orders.verdict.CopyFrom(record.verdict_for(worker))
            if record.go and record.seats(worker):
                orders.go.CopyFrom(record.go.seat(worker))
        elif worker not in self._lobby.waiting:
            orders.dismissal.CopyFrom(self._out.dismissals.get(worker) or pb.Dismissal(reason=UNKNOWN))
        return orders

    def open_generations(self) -> set[int]:
        """Those whose groups may still be under construction."""
        if self.record.stage is not Stage.RUNNING or self.record.fence:
            return set()
        return {generation.number for generation in (self.record.current, self.proposal) if generation}

    def names(self) -> dict[str, str]:
        """Identity to name, for members and then for those who wait."""
        return self.record.members | {worker: peer.hello.name for worker, peer in self._lobby.waiting.items()}

    def is_leaving(self, worker: str) -> bool:
        return worker in self._leaving

    # Arrivals

    def _receive(self, hello: pb.Hello, status: pb.Status) -> None:
        record = self.record
        if objection := self._lobby.objection(hello, status):
            kind, reason = objection
            self._out.dismiss(hello.worker, kind, reason)
            if kind == pb.Dismissal.REFUSED:
                self._out.event("refusal", "mismatch", reason, hello.name)
            return
        self.peers[hello.worker] = self._lobby.admit(hello)
        if record.stage in (Stage.FINISHED, Stage.FAILED):
            self._stop(Stage.INTERRUPTED, "it is being resumed", pb.Dismissal.EVICTED)
        elif record.members and hello.incarnation != record.incarnation and hello.held_step > record.step:
            # The controller's file was lost, and others began anew before the job's own workers were back.
            self._interrupt(f"{hello.name} came back with the state of step {hello.held_step}")

    def _hear_joiner(self, worker: str, status: pb.Status) -> None:
        if status.generation:
            self._dismiss(worker, pb.Dismissal.EVICTED, UNKNOWN)
        elif status.leaving or status.phase == pb.Status.GONE:
            self._dismiss(worker, pb.Dismissal.RELEASED, "it left before it had joined")
        elif status.phase == pb.Status.WAITING:
            self._lobby.ready[worker] = self.peers[worker]

    def _found(self, founder: pb.Hello) -> None:
        """Starts or resumes a job that has no members."""
        record = self.record
        record.step, record.trained = max(record.step, founder.held_step), record.trained or founder.held_step > 0
        if record.trained and not founder.can_resume:
            self._fail("no_state", f"no worker has the state of step {record.step}, and none has a checkpoint")
            return
        record.stage, record.total_steps, record.ballots = Stage.RUNNING, founder.total_steps, 0
        self._refuse_other_totals(self._lobby.waiting)
        self._enrol([founder.worker, *self._lobby.waiting])
        self._recovery = Recovery(record, self.leases)
        kind = "resume" if record.trained else "start"
        self._conclude(kind.upper(), list(record.members), 1, f"{founder.name} {kind}s the job")
        self._out.event(kind, kind, record.reason)
        for name in record.members.values():
            self._out.event("join", kind, f"it was there at the {kind}", name)

    def _refuse_other_totals(self, workers: Iterable[str]) -> None:
        """Not on arrival: the job's members may be dead, and a resume may raise its totals."""
        for worker in list(workers):
            if (total := self.peers[worker].hello.total_steps) != self.record.total_steps:
                ours, theirs = total or "no end", self.record.total_steps or "no end"
                reason = f"epochs and max_steps come to {ours} here, but {theirs} in the job"
                self._refuse(worker, "mismatch", reason)

    def _enrol(self, workers: Iterable[str]) -> None:
        for worker in workers:
            self._lobby.remove(worker)
            self.record.members[worker] = self.peers[worker].hello.name

    # Members

    def _hear_member(self, worker: str, status: pb.Status) -> None:
        record = self.record
        if status.generation > record.last_number:
            reason = "it is in a generation that the controller's state file does not have"
            self._fence(f"{record.members[worker]}: {reason}")
            self._evict(worker, ("unknown_generation", reason))
            return
        if status.leaving:
            self._note_leaver(worker)
        if status.generation >= record.verdict.number:
            record.advance(status)
            if record.step and not record.trained:
                record.trained = self._out.store = True
            if record.go and status.generation == record.go.number and status.settled:
                self._complete_switch(record.go)
            if status.phase in _REPORTING and worker in record.members:
                self._hear_report(worker, status)
        if status.phase == pb.Status.GONE and worker in record.members:
            self._hear_farewell(worker, status)

    def _note_leaver(self, worker: str) -> None:
        self._leaving.add(worker)
        self._staying.pop(worker, None)

    def _hear_report(self, worker: str, status: pb.Status) -> None:
        name = self.record.members[worker]
        self._recovery.report(worker, status)
        if not self.record.seats(worker):
            self._release(worker)
        elif status.phase == pb.Status.HELD:
            self._fence(f"{name}: {status.failure.reason}")
        elif status.phase == pb.Status.ENDED:
            self._fence(f"{name} reached its end")

    def _hear_farewell(self, worker: str, status: pb.Status) -> None:
        record, failure = self.record, status.failure
        name, reason = record.members[worker], failure.reason or status.leaving or "it closed"
        cause = _FAREWELLS.get(failure.cause)
        self._out.event("failure" if cause else "leave", cause or "closed", reason, name)
        # A job fails for want of state only while no one has brought any.
        founder = record.current.ranks.get(worker) == 0 and not record.ballots
        if cause == "no_state" and founder and not self._lobby.has_state():
            self._fail(cause, reason)
        elif not (cause == "exception" and status.holder and self._crashed(status.step, reason)):
            if self._is_needed(worker):
                self._fence(f"{name} went: {reason}")
            self._dismiss(worker, pb.Dismissal.RELEASED, reason)

    def _is_needed(self, worker: str) -> bool:
        """Whether some group will wait for this member."""
        record = self.record
        retired = worker in self._recovery.reports and record.go is not None and worker not in record.go
        return record.seats(worker) and not retired

    def _suspect(self, worker: str, now: float, *, disconnected: bool) -> None:
        if worker in self._lobby.waiting:
            self._drop(worker)  # it has no part in the job yet, and may say hello again
            self._out.tell([worker])
            return
        self.leases.silence(worker, now, disconnected=disconnected)
        self._recovery.forget(worker)
        if self.record.seats(worker):
            self._fence(f"{self.record.members[worker]}: {self.leases.why_silent(worker)[1]}")
        else:
            self._evict(worker)

    # Decisions

    def _decide(self, now: float) -> None:
        record = self.record
        if self._recovery.is_due():
            self._judge()
        if record.stage in (Stage.WAITING, Stage.INTERRUPTED) and (founder := self._lobby.founder()):
            self._found(founder)
        if record.stage is not Stage.RUNNING:
            return
        if self.proposal and not self._building:
            self._say_go(self.proposal)
        elif not (record.fence or record.go or self.proposal) and now >= self._retry_at:
            self._propose()
        disband = not (self._staying or self._lobby.waiting or record.go)
        if disband != self._disband:
            self._disband = disband
            self._out.tell(record.members)
            if disband:
                self._withdraw()

    # Join and leave

    def _propose(self) -> None:
        current = self.record.current.members
        self._refuse_other_totals(self._lobby.ready)
        joiners = self._lobby.next_joiners()
        if joiners or 0 < len(self._staying) < len(current):
            stay = list(self._staying) or [current[0]]  # the last holder hands over first
            self.proposal = self._number(stay + joiners, len(stay))
            self._building = set(self.proposal.members)
            self._out.tell(self.proposal.members)

    def _hear_build(self, worker: str, status: pb.Status, proposal: Generation, now: float) -> None:
        self._building.remove(worker)
        if not status.HasField("build_failure"):
            return
        self._withdraw()
        for joiner in self._lobby.strike(worker, status.build_failure, proposal):
            reason = self.peers[joiner].complaint or status.build_failure.reason
            self._refuse(joiner, "unreachable", f"no group could be built with it: {reason}")
        if not proposal.joiners:
            self._retry_at = now + _RETRY_LEASES * self.leases.seconds

    def _withdraw(self) -> None:
        if self.proposal:
            self._out.tell(self.proposal.members)
            self.proposal, self._building = None, set()

    def _say_go(self, proposal: Generation) -> None:
        self.record.go, self.proposal = proposal, None
        self._enrol(proposal.joiners)
        self._out.announce()

    def _complete_switch(self, go: Generation) -> None:
        record = self.record
        record.current, record.go = go, None
        self._staying = self._who_stays()
        self._out.announce()
        for worker in go.joiners:
            if worker in record.members:
                self._out.event("join", "arrived", "it asked to join", record.members[worker])
        for worker in [worker for worker in self._recovery.reports if worker not in go]:
            self._release(worker)

    def _who_stays(self) -> dict[str, None]:
        """The current generation's members that have not asked to leave, oldest first."""
        present = (worker for worker in self.record.current.members if worker in self.record.members)
        return {worker: None for worker in present if worker not in self._leaving}

    def _release(self, worker: str) -> None:
        removed = worker in self.record.removals
        reason = self.peers[worker].status.leaving or (_REMOVED if removed else "it asked to leave")
        self._out.event("leave", "removed" if removed else "asked", reason, self.record.members[worker])
        self._dismiss(worker, pb.Dismissal.RELEASED, reason)

    # Recovery

    def _fence(self, reason: str) -> None:
        if not self.record.fence:
            self.record.fence = clip(reason)
            self._withdraw()
            self._out.announce()

    def _judge(self) -> None:
        judgement = self._recovery.judge()
        if judgement is None:
            if not self.leases.silent:
                self._give_up()
            return
        if not judgement.holders:
            self._fail("breaks_group", f"its only worker's group kept failing, last with {judgement.reason}")
            return
        kept = set(judgement.holders)
        for worker in [worker for worker in self.record.members if worker not in kept]:
            self._evict(worker, judgement.culprits.get(worker))
        if judgement.leader:
            self._finish(judgement.leader, judgement.reason)
        else:
            self._conclude("RECOVER", judgement.holders, len(kept), judgement.reason)
            self._out.event("recovery", "recovery", judgement.reason)

    def _evict(self, worker: str, why: tuple[str, str] | None = None) -> None:
        if worker in self.leases.silent:
            why = self.leases.why_silent(worker)
        if why:
            self._out.event("failure", *why, self.record.members[worker])
            self._dismiss(worker, pb.Dismissal.EVICTED, why[1])
        elif worker in self._leaving:
            self._release(worker)
        else:
            self._dismiss(worker, pb.Dismissal.EVICTED, "its group failed before it had the job's state")

    def _conclude(self, kind: str, members: list[str], holders: int, reason: str) -> None:
        record = self.record
        record.current = record.verdict = self._number(members, holders)
        record.verdict_kind, record.verdict_ballots, record.reason = kind, record.ballots, reason
        record.go, record.fence = None, ""
        self._staying = self._who_stays()
        self._recovery.close()
        self._out.announce()

    # Endings

    def _finish(self, leader: str, reason: str) -> None:
        record = self.record
        record.stage, record.leader, self._disband = Stage.FINISHED, leader, False
        self._conclude("FINISH", list(record.members), len(record.members), reason)
        self._out.event("finish", "finish", reason)
        for worker in record.members:
            self.leases.forget(worker)
        for worker in list(self._lobby.waiting):
            self._dismiss(worker, pb.Dismissal.FINISHED, f"the job finished at step {record.step}")

    def _give_up(self) -> None:
        dead = list(self.leases.silent)
        for worker in dead:
            self._evict(worker)
        if not (dead and self._crashed(self.record.step, "every worker died")):
            self._interrupt("no worker that has the job's state is left")

    def _crashed(self, step: int, reason: str) -> bool:
        """Counts a crash, and stops the job if there have been too many that got no further."""
        record = self.record
        record.count_crash(step)
        if record.crash_loop:
            reason = f"{CRASH_LIMIT} crashes without getting past step {record.crash_step}: {reason}"
            self._fail("crash_loop", reason)
        return record.crash_loop

    def _interrupt(self, reason: str) -> None:
        self._stop(Stage.INTERRUPTED, reason, pb.Dismissal.EVICTED)
        self._out.event("interruption", "no_holder", reason)

    def _fail(self, cause: str, reason: str) -> None:
        advice = ". `elf forget` frees the job's name"
        reason = clip(reason, room_for=advice) + advice
        for worker in list(self._lobby.waiting):
            self._dismiss(worker, pb.Dismissal.FAILED, reason)
        self._stop(Stage.FAILED, reason, pb.Dismissal.FAILED)
        self._out.event("stop", cause, reason)

    def _stop(self, stage: Stage, reason: str, dismissal: pb.Dismissal.Kind.ValueType) -> None:
        record = self.record
        self._withdraw()
        for worker in list(record.members):
            self._dismiss(worker, dismissal, reason)
        record.stage, record.reason, record.go, record.fence, record.leader = stage, reason, None, "", ""
        self._out.store = True

    # Bookkeeping

    def _number(self, members: list[str], holders: int) -> Generation:
        self.record.last_number += 1
        self._out.store = True
        return Generation(self.record.last_number, tuple(members), holders)

    def _refuse(self, worker: str, cause: str, reason: str) -> None:
        self._out.event("refusal", cause, reason, self.peers[worker].hello.name)
        self._dismiss(worker, pb.Dismissal.REFUSED, reason)

    def _dismiss(self, worker: str, kind: pb.Dismissal.Kind.ValueType, reason: str) -> None:
        self._drop(worker)
        self._out.dismiss(worker, kind, reason)

    def _drop(self, worker: str) -> None:
        if self.proposal and worker in self.proposal:
            self._withdraw()
        if self.record.members.pop(worker, None) is not None:
            self._out.store = True
        if worker in self.record.removals:
            self.record.removals.remove(worker)
        self.peers.pop(worker, None)
        self._staying.pop(worker, None)
        self._leaving.discard(worker)
        self._lobby.remove(worker)
        self._recovery.forget(worker)
        self.leases.forget(worker)
