"""One job's state machine. Messages and the time go in; what to store and what to send come out of `drain`.

The rules (docs/design.md gives the reasons):

- Store before sending. A generation's number is never used twice.
- Join and leave: propose, let all build, issue a go. A go is outstanding until a member reports a ballot committed
  in the new generation. Until then nothing else is proposed and no leaver is released.
- Any failure fences every generation since the last verdict. Once each member has reported or is silent, the
  verdict keeps those who have the state at the highest count of ballots heard of, or a vote just below it.
- Nothing counts that comes from before the last verdict, or from a worker that was evicted.
- A silent member is evicted only in favour of a live holder, or after a long time.
- The workers of a replica are proposed, kept, refused and asked to leave all together, or not at all.
- A worker joins only in the phase that the members are in. One that is behind is told so, and keeps its place.
- The job finishes when a member's loop has ended at that highest count. The oldest such member leads.

A message costs the same however many workers there are. Only a decision looks at them all.
"""

from collections.abc import Iterable, Iterator, Sequence

from elf_controller._core.crashes import Crashes
from elf_controller._core.hangs import Hangs
from elf_controller._core.leases import Leases
from elf_controller._core.outbox import UNKNOWN, Effects, Outbox, clip
from elf_controller._core.proposals import Proposals
from elf_controller._core.record import CRASH_LIMIT, Generation, JobRecord, Stage
from elf_controller._core.recovery import Recovery
from elf_controller._core.replicas import Replicas, identity, replica_size
from elf_controller._core.wait_list import WaitList, best_founder, unlike_their_siblings
from elf_controller._core.workers import WorkerState
from elf_proto import elf_pb2 as pb

_RETRY_LEASES = 0.1  # the wait after a failed build that no joiner can be refused for
_REMOVED = "removed by an operator"
_REPORTING = (pb.Status.HELD, pb.Status.ENDED, pb.Status.RETIRED)
_NEVER_JOINED = "it left before it had joined"
_WITH_REPLICA = "its replica is leaving"
_EXIT_CAUSES = {
    pb.Failure.EXCEPTION: "exception",
    pb.Failure.NO_STATE: "no_state",
    pb.Failure.HARDWARE: "gpu",
    pb.Failure.REPLICA: "replica",
}


class Job:
    """Others may read its public attributes, and change nothing but through its methods."""

    def __init__(self, record: JobRecord, lease: float, now: float) -> None:
        self.record = record
        self.workers: dict[str, WorkerState] = {}
        self._leases = Leases(lease)
        self._wait_list = WaitList(record)
        self._recovery = Recovery(record, self._leases)
        self._outbox = Outbox(record)
        self._hangs, self._replicas = Hangs(), Replicas()
        self._replica_size = 1  # like the phase, it comes from the members' hellos
        self._crashes = Crashes(record)
        self._proposals = Proposals(record, self._wait_list, self._outbox)
        self._unheard = set(record.members)  # since a restart. Joiners wait, to be compared with them
        self._retry_at = now
        self._leaving = set(record.removals)
        self._staying = self._staying_members()
        self._disband = False
        self._announced_phase = 0
        self.has_phases = False
        if record.stage is Stage.RUNNING:
            for worker in record.members:
                self._leases.renew(worker, now)

    @property
    def proposal(self) -> Generation | None:
        return self._proposals.open

    @property
    def phase(self) -> int:
        """It is not stored: after a restart the members' hellos have it."""
        return self._wait_list.phase

    @property
    def is_blank(self) -> bool:
        return self._wait_list.job_is_blank()

    # What goes in

    def on_hello(self, hello: pb.Hello, status: pb.Status, now: float) -> None:
        """A worker has opened a stream, for the first time or again, or has moved to its next phase."""
        worker = hello.worker
        self._outbox.notify([worker])
        if worker in self.workers and hello.phase >= max(self.workers[worker].hello.phase, 1):
            self._on_next_phase(hello)
        if worker in self.record.members:
            self.workers.setdefault(worker, WorkerState(hello))
            self._unheard.discard(worker)
            self._replicas.add(self.workers[worker].hello)
            self._replica_size = replica_size(hello)
            if not self._leaving.isdisjoint(self._replicas.of(worker)):
                self._mark_leaving(worker)
        elif worker not in self.workers and self._outbox.dismissal(worker) is None:
            self._admit(hello, status)
        self.on_status(worker, status, now)

    def on_status(self, worker: str, status: pb.Status, now: float) -> None:
        if worker in self.workers:
            self.workers[worker].hear_alerts(status.alerts, self._outbox)
        if worker not in self.workers or self.record.stage is Stage.FINISHED:
            return
        self.workers[worker].status = status
        if worker in self._leases.silent and len(self._leases.silent) == len(self.record.members):
            self._leases.renew_connected(now)  # the fault may have been ours, so the others get time to come back
        self._leases.renew(worker, now)
        if worker in self.record.members:
            self._on_member_status(worker, status)
        else:
            self._on_waiting_status(worker, status)
        if failed := self._proposals.hear(worker, status):
            self._on_failed_build(worker, status.build_failure, failed, now)
        self._decide(now)

    def on_disconnect(self, worker: str, now: float) -> None:
        if worker in self.workers and self.record.stage is not Stage.FINISHED:
            self._mark_silent(worker, now, disconnected=True)
            self._decide(now)

    def tick(self, now: float) -> None:
        for worker in self._leases.expired(now):
            # A member that has not been seen since a restart has no connection that could come back to life.
            self._mark_silent(worker, now, disconnected=worker not in self.workers)
        self._decide(now)
        if self._recovery.is_due() and self._leases.grace_is_over(now):
            self._give_up()
            self._decide(now)

    def renew_leases(self, now: float) -> None:
        """The controller itself stood still, so the time that has passed is held against no live worker."""
        self._leases.renew_live(now)

    def remove(self, worker: str, now: float) -> None:
        """An operator asks `worker` to leave."""
        record = self.record
        if worker in self._wait_list:
            self._turn_away(worker, pb.Dismissal.RELEASED, _REMOVED)
        elif record.stage is Stage.RUNNING and worker in record.members and worker not in record.removals:
            record.removals.append(worker)
            self._mark_leaving(worker)
            self._outbox.mark_dirty()
            self._outbox.notify([worker])
        self._decide(now)

    # What comes out

    def drain(self) -> Effects:
        return self._outbox.drain(self.orders)

    def orders(self, worker: str) -> pb.Orders:
        record = self.record
        orders = pb.Orders(incarnation=record.incarnation, lease_seconds=self._leases.seconds)
        if worker in self.workers:
            orders.alerts_heard = self.workers[worker].alerts_heard
            orders.knows_replica = self.workers[worker].hello.HasField("replica")
        if self.proposal and worker in self.proposal:
            orders.proposal.CopyFrom(self.proposal.assignment(worker))
        if worker in record.members:
            orders.fence, orders.disband = record.fence, self._disband
            if worker in record.removals:
                orders.leave = _REMOVED
            elif worker in self._leaving and orders.knows_replica:
                orders.leave = _WITH_REPLICA
            if worker in record.verdict:
                orders.verdict.CopyFrom(record.verdict_for(worker))
                orders.verdict.seat.survey = self._recovery.survey
            if record.go and record.has_rank(worker):
                orders.go.CopyFrom(record.go.assignment(worker))
        elif worker not in self._wait_list:
            orders.dismissal.CopyFrom(self._outbox.dismissal(worker) or pb.Dismissal(reason=UNKNOWN))
        else:
            orders.phase = self._announced_phase
        return orders

    def open_generations(self) -> set[int]:
        """Those whose groups may still be under construction."""
        if self.record.stage is not Stage.RUNNING or self.record.fence:
            return set()
        return {generation.number for generation in (self.record.current, self.proposal) if generation}

    def names(self) -> dict[str, str]:
        """Identity to name, for members and then for those who wait. Siblings are next to each other."""
        waiting = (each for worker in self._wait_list for each in self._replicas.of(worker))
        return self.record.members | {worker: self.workers[worker].hello.name for worker in waiting}

    def in_debugger(self) -> list[str]:
        """Members' names."""
        return [self.record.members[worker] for worker in self._recovery.in_debugger]

    def replica_of(self, worker: str) -> list[str]:
        return self._replicas.of(worker)

    def is_silent(self, worker: str) -> bool:
        return worker in self._leases.silent

    def is_leaving(self, worker: str) -> bool:
        return worker in self._leaving

    # Arrivals

    def _admit(self, hello: pb.Hello, status: pb.Status) -> None:
        record = self.record
        if rejection := self._wait_list.rejection(hello, status):
            kind, reason = rejection
            self._outbox.dismiss(hello.worker, kind, reason)
            if cause := {pb.Dismissal.REFUSED: "mismatch", pb.Dismissal.FAILED: "job_failed"}.get(kind):
                self._outbox.event("refusal", cause, reason, hello)
            return
        if self._wait_list.job_is_blank():
            record.set_description(dict(hello.description))
        state = self.workers[hello.worker] = WorkerState(hello)
        self._wait_list.add(state.hello)
        self._replicas.add(state.hello)
        if record.stage in (Stage.FINISHED, Stage.FAILED):
            self._stop(Stage.INTERRUPTED, "it is being resumed", pb.Dismissal.EVICTED)
        elif record.members and hello.incarnation != record.incarnation and hello.held_step > record.step:
            # The controller's file was lost, and others began anew before the job's own workers were back.
            self._interrupt(f"{hello.name} came back with the state of step {hello.held_step}")

    def _on_waiting_status(self, worker: str, status: pb.Status) -> None:
        if status.generation:
            self._dismiss(worker, pb.Dismissal.EVICTED, UNKNOWN)
        elif status.leaving:
            self._turn_away(worker, pb.Dismissal.RELEASED, _NEVER_JOINED)
        elif status.phase == pb.Status.GONE:
            self._dismiss(worker, pb.Dismissal.RELEASED, _NEVER_JOINED)
        elif status.phase == pb.Status.WAITING:
            self._wait_list.mark_ready(worker)

    def _choose_founders(self, candidates: Sequence[pb.Hello]) -> None:
        for worker, reason in unlike_their_siblings(candidates).items():
            self._refuse(worker, "mismatch", reason)
        if candidates := [hello for hello in candidates if hello.worker in self._wait_list]:
            chosen = identity(best_founder(candidates))
            self._bootstrap([hello for hello in candidates if identity(hello) == chosen])

    def _bootstrap(self, founders: Sequence[pb.Hello]) -> None:
        """Starts or resumes a job that has no members, with this replica as its holder."""
        record, hello, self._replica_size = self.record, founders[0], len(founders)
        record.step, record.trained = max(record.step, hello.held_step), record.trained or hello.held_step > 0
        if record.trained and not hello.can_resume:
            self._fail("no_state", f"no worker has the state of step {record.step}, and none has a checkpoint")
            return
        record.stage, record.total_steps, record.ballots = Stage.RUNNING, hello.total_steps, 0
        self._wait_list.phase, self.has_phases = hello.phase, hello.HasField("phase")
        self._add_members([each.worker for each in founders])
        self._refuse_misfits(self._wait_list.in_phase())
        self._add_members(self._wait_list.in_phase())
        self._recovery = Recovery(record, self._leases)
        kind = "resume" if record.trained else "start"
        self._issue_verdict(kind.upper(), list(record.members), len(founders), f"{hello.name} {kind}s the job")
        self._outbox.event(kind, kind, record.reason)
        for worker in record.members:
            self._event("join", kind, f"it was there at the {kind}", worker)

    def _refuse_misfits(self, workers: Iterable[str]) -> None:
        for worker, reason in self._wait_list.misfits(workers, self._member_hellos()).items():
            self._refuse(worker, "mismatch", reason)

    def _member_hellos(self) -> Iterator[pb.Hello]:
        return (self.workers[worker].hello for worker in self.record.members if worker in self.workers)

    def _add_members(self, workers: Sequence[str]) -> None:
        for worker, reason in self._wait_list.doubts(workers, self._member_hellos()).items():
            self._event("warning", "mismatch", reason, worker)
        for worker in workers:
            self._wait_list.remove(worker)
            self.record.members[worker] = self.workers[worker].hello.name

    # Phases

    def _on_next_phase(self, hello: pb.Hello) -> None:
        if hello.phase > self.workers[hello.worker].hello.phase and hello.worker in self._wait_list:
            self._wait_list.mark_busy(hello.worker)
            if self.proposal and hello.worker in self.proposal:
                self._proposals.withdraw()
        self.workers[hello.worker].enter_phase(hello)

    def _follow_phase(self, holder: pb.Hello) -> None:
        self.has_phases |= holder.HasField("phase")
        if holder.phase > self.phase:
            self._wait_list.phase = holder.phase
            if self.proposal and self.proposal.joiners:
                self._proposals.withdraw()

    def _announce_phase(self) -> None:
        """Only while the job is known to have its state, since no script can go back to a phase that it has passed."""
        record = self.record
        phase = self.phase if record.stage is Stage.RUNNING and record.ballots and not record.fence else 0
        if phase != self._announced_phase:
            self._announced_phase = phase
            self._outbox.notify(self._wait_list)

    # Members

    def _on_member_status(self, worker: str, status: pb.Status) -> None:
        record = self.record
        if status.generation > record.last_number:
            reason = "it is in a generation that the controller's state file does not have"
            self._fence(f"{record.members[worker]}: {reason}")
            self._evict(worker, ("unknown_generation", reason))
            return
        self._hangs.note(worker, status.stuck)
        self._recovery.note_debugger(worker, status.in_debugger and record.has_rank(worker))
        if status.leaving and worker not in self._leaving:
            self._mark_leaving(worker)
        if status.generation >= record.verdict.number:
            record.advance(status)
            if status.holder:
                self._follow_phase(self.workers[worker].hello)
            if record.step and not record.trained:
                record.trained = True
                self._outbox.mark_dirty()
            if record.go and status.generation == record.go.number and status.settled:
                self._complete_switch(record.go)
            if status.phase in _REPORTING and worker in record.members:
                self._on_report(worker, status)
        if status.phase == pb.Status.GONE and worker in record.members:
            self._on_exit(worker, status)

    def _mark_leaving(self, worker: str) -> None:
        for each in self._replicas.of(worker):
            self._leaving.add(each)
            self._staying.pop(each, None)
            if each != worker:
                self._outbox.notify([each])

    def _on_report(self, worker: str, status: pb.Status) -> None:
        name = self.record.members[worker]
        self._recovery.add_report(worker, status)
        if not self.record.has_rank(worker):
            self._release(worker)
        elif status.phase == pb.Status.HELD:
            self._fence(f"{name}: {status.failure.reason}")
        elif status.phase == pb.Status.ENDED:
            self._fence(f"{name} reached its end")

    def _on_exit(self, worker: str, status: pb.Status) -> None:
        record, failure = self.record, status.failure
        name, reason = record.members[worker], failure.reason or status.leaving or "it closed"
        cause, attempt = _EXIT_CAUSES.get(failure.cause), failure.attempt or status.generation
        self._event("failure" if cause else "leave", cause or "closed", reason, worker)
        # A job fails for want of state only while no one has brought any.
        bootstrapping = worker in record.current.members[: self._replica_size] and not record.ballots
        if cause == "no_state" and bootstrapping and not self._wait_list.has_state():
            self._fail(cause, reason)
        elif not (cause == "exception" and status.holder and self._count_crash(status.step, attempt, reason)):
            if self._is_needed(worker):
                self._fence(f"{name} went: {reason}")
            self._dismiss(worker, pb.Dismissal.RELEASED, reason)

    def _is_needed(self, worker: str) -> bool:
        """Whether some group will wait for this member."""
        record = self.record
        retired = worker in self._recovery.reports and record.go is not None and worker not in record.go
        return record.has_rank(worker) and not retired

    def _mark_silent(self, worker: str, now: float, *, disconnected: bool) -> None:
        if worker in self._wait_list:
            self._drop(worker)  # it has no part in the job yet, and may say hello again
            self._outbox.notify([worker])
            return
        self._leases.mark_silent(worker, now, disconnected=disconnected)
        self._recovery.forget(worker)
        if self.record.has_rank(worker):
            self._fence(f"{self.record.members[worker]}: {self._leases.why_silent(worker)[1]}")
        else:
            self._evict(worker)

    # Decisions

    def _decide(self, now: float) -> None:
        record = self.record
        if self._recovery.is_due():
            self._recover()
        if record.stage in (Stage.WAITING, Stage.INTERRUPTED) and (candidates := self._wait_list.candidates()):
            self._choose_founders(candidates)
        if record.stage is Stage.RUNNING and (reason := self._hangs.of_whole_job(record, self._recovery.reports)):
            self._fail("hang", reason)
        self._announce_phase()
        if record.stage is not Stage.RUNNING:
            return
        if built := self._proposals.take_built():
            self._issue_go(built)
        elif not (record.fence or record.go or self.proposal or self._unheard) and now >= self._retry_at:
            self._refuse_misfits(self._wait_list.ready())
            self._proposals.propose(self._staying, self._replica_size)
        disband = not (self._staying or self._wait_list or record.go)
        if disband != self._disband:
            self._disband = disband
            self._outbox.notify(record.members)
            if disband:
                self._proposals.withdraw()

    # Join and leave

    def _on_failed_build(self, worker: str, failure: pb.Failure, proposal: Generation, now: float) -> None:
        if self._proposals.convicts(worker, failure, proposal):
            self._recovery.convict(worker, f"it cannot build a group: {failure.reason}")
            self._fence(f"{self.record.members[worker]}: {failure.reason}")
            self._wait_list.pardon()
        for joiner, reason in self._wait_list.count_failed_build(worker, failure, proposal).items():
            self._refuse(joiner, "unreachable", f"no group could be built with it: {reason}")
        if not proposal.joiners:
            self._retry_at = now + _RETRY_LEASES * self._leases.seconds

    def _issue_go(self, proposal: Generation) -> None:
        self.record.go = proposal
        self._add_members(proposal.joiners)
        self._outbox.broadcast()

    def _complete_switch(self, go: Generation) -> None:
        record = self.record
        record.current, record.go = go, None
        self._staying = self._staying_members()
        self._outbox.broadcast()
        for worker in go.joiners:
            if worker in record.members:
                self._event("join", "arrived", "it asked to join", worker)
        for worker in [worker for worker in self._recovery.reports if worker not in go]:
            self._release(worker)

    def _staying_members(self) -> dict[str, None]:
        """The current generation's members that have not asked to leave, oldest first."""
        present = (worker for worker in self.record.current.members if worker in self.record.members)
        return {worker: None for worker in present if worker not in self._leaving}

    def _release(self, worker: str) -> None:
        removed = worker in self.record.removals
        reason = self.workers[worker].status.leaving or (_REMOVED if removed else "it asked to leave")
        self._event("leave", "removed" if removed else "asked", reason, worker)
        self._dismiss(worker, pb.Dismissal.RELEASED, reason)

    # Recovery

    def _fence(self, reason: str) -> None:
        if not self.record.fence:
            self.record.fence = clip(reason)
            self._proposals.withdraw()
            self._outbox.broadcast()

    def _recover(self) -> None:
        plan = self._recovery.plan(self.workers)
        if plan is None:
            if not self._leases.silent:
                self._give_up()
            return
        if not plan.members:
            self._fail("breaks_group", f"its only worker's group kept failing, last with {plan.reason}")
            return
        kept = set(plan.members)
        for worker in [worker for worker in self.record.members if worker not in kept]:
            self._evict(worker, plan.culprits.get(worker))
        if plan.leader:
            self._finish(plan.leader, plan.reason)
            return
        if plan.starts_again:
            self._issue_verdict(
                "RESUME" if self.record.trained else "START", plan.members, self._replica_size, plan.reason
            )
        else:
            self._issue_verdict("RECOVER", plan.members, len(kept), plan.reason)
        self._outbox.event("recovery", "recovery", plan.reason)

    def _evict(self, worker: str, why: tuple[str, str] | None = None) -> None:
        if worker in self._leases.silent:
            why = self._leases.why_silent(worker)
        if why:
            self._event("failure", *why, worker)
            self._dismiss(worker, pb.Dismissal.EVICTED, why[1])
        elif worker in self._leaving:
            self._release(worker)
        else:
            self._dismiss(worker, pb.Dismissal.EVICTED, "its group failed before it had the job's state")

    def _issue_verdict(self, kind: str, members: list[str], holders: int, reason: str) -> None:
        record = self.record
        record.current = record.verdict = record.new_generation(members, holders)
        record.verdict_kind, record.verdict_ballots, record.reason = kind, record.ballots, reason
        record.go, record.fence = None, ""
        self._staying = self._staying_members()
        self._recovery.reset()
        self._outbox.broadcast()

    # Endings

    def _finish(self, leader: str, reason: str) -> None:
        record = self.record
        record.stage, record.leader, self._disband = Stage.FINISHED, leader, False
        self._issue_verdict("FINISH", list(record.members), len(record.members), reason)
        self._outbox.event("finish", "finish", reason)
        for worker in record.members:
            self._leases.forget(worker)
        for worker in list(self._wait_list):
            self._dismiss(worker, pb.Dismissal.FINISHED, f"the job finished at step {record.step}")

    def _give_up(self) -> None:
        dead, attempt = list(self._leases.silent), self.record.current.number
        for worker in dead:
            self._evict(worker)
        if not (dead and self._count_crash(self.record.step, attempt, "every worker died")):
            self._interrupt("no worker that has the job's state is left")

    def _count_crash(self, step: int, attempt: int, reason: str) -> bool:
        """Counts a crash, and stops the job if there have been too many that got no further."""
        record = self.record
        self._crashes.count(step, attempt)
        if record.crash_loop:
            reason = f"{CRASH_LIMIT} crashes without getting past step {record.crash_step}: {reason}"
            self._fail("crash_loop", reason)
        return record.crash_loop

    def _interrupt(self, reason: str) -> None:
        self._stop(Stage.INTERRUPTED, reason, pb.Dismissal.EVICTED)
        self._outbox.event("interruption", "no_holder", reason)

    def _fail(self, cause: str, reason: str) -> None:
        advice = ". `elf forget` frees the job's name"
        reason = clip(reason, room_for=advice) + advice
        for worker in list(self._wait_list):
            self._dismiss(worker, pb.Dismissal.FAILED, reason)
        self._stop(Stage.FAILED, reason, pb.Dismissal.FAILED)
        self._outbox.event("stop", cause, reason)

    def _stop(self, stage: Stage, reason: str, dismissal: pb.Dismissal.Kind.ValueType) -> None:
        record = self.record
        self._proposals.withdraw()
        for worker in list(record.members):
            self._dismiss(worker, dismissal, reason)
        record.stage, record.reason, record.go, record.fence, record.leader = stage, reason, None, "", ""
        self._outbox.mark_dirty()

    # Bookkeeping

    def _refuse(self, worker: str, cause: str, reason: str) -> None:
        if worker in self._wait_list:  # or else it has gone with a sibling
            self._event("refusal", cause, reason, worker)
            self._turn_away(worker, pb.Dismissal.REFUSED, reason)

    def _turn_away(self, worker: str, kind: pb.Dismissal.Kind.ValueType, reason: str) -> None:
        """One that waits, with its siblings."""
        for each in self._replicas.of(worker):
            self._dismiss(each, kind, reason)

    def _event(self, kind: str, cause: str, reason: str, worker: str) -> None:
        known = self.workers.get(worker)
        self._outbox.event(kind, cause, reason, known.hello if known else pb.Hello(name=self.record.members[worker]))

    def _dismiss(self, worker: str, kind: pb.Dismissal.Kind.ValueType, reason: str) -> None:
        self._drop(worker)
        self._outbox.dismiss(worker, kind, reason)

    def _drop(self, worker: str) -> None:
        if self.proposal and worker in self.proposal:
            self._proposals.withdraw()
        if self.record.members.pop(worker, None) is not None:
            self._outbox.mark_dirty()
        if worker in self.record.removals:
            self.record.removals.remove(worker)
        self.workers.pop(worker, None)
        self._staying.pop(worker, None)
        self._leaving.discard(worker)
        self._unheard.discard(worker)
        self._wait_list.remove(worker)
        self._replicas.remove(worker)
        self._recovery.forget(worker)
        self._hangs.note(worker, "")
        self._leases.forget(worker)
