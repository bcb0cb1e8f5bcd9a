"""What a verdict will say: from the members' reports, who goes on, who leads, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from elf_controller._core.failures import STRIKE_LIMIT, FailureTracker, broke_a_build, stalled
from elf_controller._core.leases import Leases
from elf_controller._core.outbox import clip, listed
from elf_controller._core.record import JobRecord
from elf_controller._core.replicas import identity, in_whole_replicas, replica_size
from elf_controller._core.splits import cut_off
from elf_controller._core.wait_list import brings
from elf_controller._core.workers import WorkerState
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_LIST_ENTRIES

_ORPHANED = "its replica has lost another process"


@dataclass(frozen=True)
class RecoveryPlan:
    members: list[str]  # who goes on, oldest first
    reason: str
    leader: str = ""  # set if the job is finished
    culprits: dict[str, tuple[str, str]] = field(default_factory=dict)  # each with an event's cause and reason
    starts_again: bool = False  # the job's first group was never built, so its members need not be holders


def holds(report: pb.Status, ballots: int) -> bool:
    """Whether the reporter has the state after `ballots`, or will once the verdict commits its vote."""
    return (report.holder and report.ballots == ballots) or (report.voted and report.ballots == ballots - 1)


class Recovery:
    def __init__(self, record: JobRecord, leases: Leases) -> None:
        self.reports: dict[str, pb.Status] = {}  # of members that commit nothing until the next verdict
        self.survey = False  # whether the last verdict's members are to try every link between them
        self.in_debugger: dict[str, None] = {}  # the members that are stopped in one
        self._record = record
        self._leases = leases
        self._failures = FailureTracker()
        self._convicted: dict[str, str] = {}
        self._no_holder_at: int | None = None  # a count of ballots that these reports were searched for in vain

    def add_report(self, worker: str, status: pb.Status) -> None:
        self.reports[worker] = status
        if holds(status, self._record.ballots):
            self._no_holder_at = None

    def convict(self, worker: str, reason: str) -> None:
        """The next verdict leaves this member out, if it has another holder."""
        self._convicted[worker] = reason

    def note_debugger(self, worker: str, is_stopped: bool) -> None:
        """The others' timeouts meanwhile are nobody's fault."""
        if is_stopped:
            self.in_debugger[worker], self._failures = None, FailureTracker()
        else:
            self.in_debugger.pop(worker, None)

    def forget(self, worker: str) -> None:
        self.reports.pop(worker, None)
        self.in_debugger.pop(worker, None)

    def reset(self) -> None:
        """The verdict is given."""
        self.reports, self._convicted, self._no_holder_at = {}, {}, None
        # A report could not list a larger group's ranks.
        self.survey = self._failures.strikes > 1 and len(self._record.members) <= MAX_LIST_ENTRIES

    def is_due(self) -> bool:
        """Whether there is a fence, and every member has reported or is silent, and none is in a debugger."""
        accounted_for = len(self.reports) + len(self._leases.silent)
        return bool(self._record.fence) and accounted_for >= len(self._record.members) and not self.in_debugger

    def plan(self, workers: Mapping[str, WorkerState]) -> RecoveryPlan | None:
        """None if no holder has reported."""
        record, reports = self._record, self.reports
        if self._no_holder_at == record.ballots:
            return None
        heard = {worker: workers[worker].hello for worker in record.members if worker in reports}
        with_shard = [worker for worker in heard if holds(reports[worker], record.ballots)]
        if not (holders := in_whole_replicas(map(heard.__getitem__, with_shard))):
            self._no_holder_at = record.ballots
            return None
        reason, size = clip(self._root_cause()), replica_size(heard[holders[0]])
        orphans = dict.fromkeys(set(with_shard).difference(holders), ("replica", f"{_ORPHANED}: {reason}"))
        for place, worker in enumerate(holders):
            if reports[worker].phase == pb.Status.ENDED:
                leader = holders[place - place % size]
                return RecoveryPlan(holders, self._how_it_ended(leader), leader, orphans)
        starts_again = self._never_began()
        members = in_whole_replicas(heard.values()) if starts_again else holders
        culprits = self._culprits({worker: heard[worker] for worker in members}, reason)
        kept = [worker for worker in members if worker not in culprits]
        if starts_again and not (kept and brings(heard[kept[0]]) >= brings(heard[holders[0]])):
            return RecoveryPlan(holders, reason)  # at fault or not, only rank 0 can set the state up
        return RecoveryPlan(kept, reason, culprits=orphans | culprits, starts_again=starts_again)

    def _never_began(self) -> bool:
        """Whether the job's first group failed in its build, so that no member's memory has been written to."""
        record = self._record
        is_first = record.verdict_kind != "RECOVER" and record.current == record.verdict and not record.go
        return is_first and any(broke_a_build(report.failure) for report in self.reports.values())

    def _how_it_ended(self, leader: str) -> str:
        name, step, total = self._record.members[leader], self._record.step, self._record.total_steps
        if step < total:
            return f"{name} ended the job early, at step {step} of {total}, and leads"
        return f"{name} reached the end, and leads"

    def _root_cause(self) -> str:
        """The first report to arrive is often a symptom, so look for better."""
        names = self._record.members
        for worker in self._leases.silent:
            return f"{names[worker]}: {self._leases.why_silent(worker)[1]}"
        for worker, report in self.reports.items():
            if report.failure.cause != pb.Failure.PEER:
                return f"{names[worker]}: {report.failure.reason}"
        return self._record.fence

    def _culprits(self, hellos: Mapping[str, pb.Hello], reason: str) -> dict[str, tuple[str, str]]:
        record, members, why = self._record, list(hellos), "it kept the others waiting past their step timeout"
        stacks = {worker: self.reports[worker].stuck for worker in stalled(self.reports, members)}
        late = {worker: ("stalled", f"{why}, at {stack}" if stack else why) for worker, stack in stacks.items()}
        if 0 < len(late := _with_siblings(late, hellos)) < len(members):
            self._failures = FailureTracker()
            return late
        if record.ballots > record.verdict_ballots or len(members) < len(record.verdict.members):
            self._failures = FailureTracker()
        # The others are left out in any case, so what they say is held against no one.
        reports = {worker: report for worker, report in self.reports.items() if worker in hellos}
        if not self._leases.silent:  # or else any failure may be a symptom of that loss
            self._failures.add(reports, record)
        size = replica_size(hellos[members[0]])
        if breakers := self._breakers(members, size, reason):
            self._failures = FailureTracker()
        culprits = _with_siblings({worker: ("breaks_group", why) for worker, why in breakers.items()}, hellos)
        if 1 < size < len(culprits) == len(members):  # a split runs through every replica, so one gets to try alone
            return {worker: culprits[worker] for worker in members[size:]}
        return culprits

    def _breakers(self, members: list[str], size: int, reason: str) -> dict[str, str]:
        names = self._record.members
        if len(members) > size and (convicted := {w: why for w, why in self._convicted.items() if w in members}):
            return convicted
        if self._failures.strikes >= STRIKE_LIMIT and (cuts := cut_off(self.reports, members, self._record.verdict)):
            why = "the network is split: it cannot reach, or cannot be reached by,"
            return {worker: f"{why} {listed([names[peer] for peer in peers])}" for worker, peers in cuts.items()}
        if culprit := self._failures.culprit(members, size):
            failure = self.reports[culprit].failure
            reason = f"{names[culprit]}: {failure.reason}" if failure.cause == pb.Failure.OWN else reason
            return {culprit: f"its group kept failing, last with {reason}"}
        return {}


def _with_siblings(culprits: dict[str, tuple[str, str]], hellos: Mapping[str, pb.Hello]) -> dict[str, tuple[str, str]]:
    blamed = {identity(hellos[worker]): f"{hellos[worker].name}: {why}" for worker, (_, why) in culprits.items()}
    siblings = {worker: blamed[identity(hello)] for worker, hello in hellos.items() if identity(hello) in blamed}
    return {worker: ("replica", f"{_ORPHANED}: {why}") for worker, why in siblings.items()} | culprits
