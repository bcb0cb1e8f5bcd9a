"""What a verdict will say: from the members' reports, who goes on, who leads, and why."""

from dataclasses import dataclass, field

from elf_controller._core.failures import FailureTracker, stalled
from elf_controller._core.leases import Leases
from elf_controller._core.outbox import clip
from elf_controller._core.record import JobRecord
from elf_proto import elf_pb2 as pb


@dataclass(frozen=True)
class RecoveryPlan:
    holders: list[str]  # who goes on, oldest first
    reason: str
    leader: str = ""  # set if the job is finished
    culprits: dict[str, tuple[str, str]] = field(default_factory=dict)  # each with an event's cause and reason


def holds(report: pb.Status, ballots: int) -> bool:
    """Whether the reporter has the state after `ballots`, or will once the verdict commits its vote."""
    return (report.holder and report.ballots == ballots) or (report.voted and report.ballots == ballots - 1)


class Recovery:
    def __init__(self, record: JobRecord, leases: Leases) -> None:
        self.reports: dict[str, pb.Status] = {}  # of members that commit nothing until the next verdict
        self._record = record
        self._leases = leases
        self._failures = FailureTracker()
        self._no_holder_at: int | None = None  # a count of ballots that these reports were searched for in vain

    def add_report(self, worker: str, status: pb.Status) -> None:
        self.reports[worker] = status
        if holds(status, self._record.ballots):
            self._no_holder_at = None

    def forget(self, worker: str) -> None:
        self.reports.pop(worker, None)

    def reset(self) -> None:
        """The verdict is given."""
        self.reports, self._no_holder_at = {}, None

    def is_due(self) -> bool:
        """Whether there is a fence, and every member has reported or is silent."""
        accounted_for = len(self.reports) + len(self._leases.silent)
        return bool(self._record.fence) and accounted_for >= len(self._record.members)

    def plan(self) -> RecoveryPlan | None:
        """None if no holder has reported."""
        record, reports = self._record, self.reports
        if self._no_holder_at == record.ballots:
            return None
        holders = [w for w in record.members if w in reports and holds(reports[w], record.ballots)]
        if not holders:
            self._no_holder_at = record.ballots
            return None
        for worker in holders:
            if reports[worker].phase == pb.Status.ENDED:
                return RecoveryPlan(holders, self._how_it_ended(worker), leader=worker)
        reason = clip(self._root_cause())
        culprits = self._culprits(holders, reason)
        return RecoveryPlan([worker for worker in holders if worker not in culprits], reason, culprits=culprits)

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

    def _culprits(self, holders: list[str], reason: str) -> dict[str, tuple[str, str]]:
        record = self._record
        if 0 < len(late := stalled(self.reports, holders)) < len(holders):
            self._failures = FailureTracker()
            why, stacks = "it kept the others waiting past their step timeout", {w: self.reports[w].stuck for w in late}
            return {worker: ("stalled", f"{why}, at {stack}" if stack else why) for worker, stack in stacks.items()}
        if record.ballots > record.verdict_ballots or len(holders) < len(record.verdict.members):
            self._failures = FailureTracker()
        # The others are left out in any case, so what they say is held against no one.
        self._failures.add({worker: self.reports[worker] for worker in holders}, record)
        if culprit := self._failures.culprit(holders):
            self._failures = FailureTracker()
            return {culprit: ("breaks_group", f"its group kept failing, last with {reason}")}
        return {}
