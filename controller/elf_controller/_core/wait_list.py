"""Workers that are not members yet: who is let in, who bootstraps the job, and who joins next."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from elf_controller._core.failures import suspects
from elf_controller._core.outbox import UNKNOWN
from elf_controller._core.record import Generation, JobRecord, Stage
from elf_controller._core.replicas import identity, in_whole_replicas, replica_size, size_difference
from elf_controller._core.traits import standard, typical
from elf_proto import elf_pb2 as pb
from elf_proto._description import difference, trait_difference
from elf_proto._limits import MAX_WORKERS_PER_JOB

# A failed build gives a joiner one strike, or two if the failure points at it.
_STRIKES_TO_GO_ALONE = 2
_STRIKES_TO_BE_REFUSED = 4


@dataclass
class _Entry:
    hello: pb.Hello
    strikes: int = 0
    root_cause: str = ""  # from a member that saw more of it, which says more than the symptoms that follow


class WaitList:
    """Iterates over identities, in order of arrival."""

    def __init__(self, record: JobRecord) -> None:
        self._record = record
        self.phase = 0  # the job's. Those who are in another are passed over
        self._waiting: dict[str, _Entry] = {}
        self._ready: dict[str, _Entry] = {}  # those of them that are asking for a batch

    def __contains__(self, worker: str) -> bool:
        return worker in self._waiting

    def __iter__(self) -> Iterator[str]:
        return iter(self._waiting)

    def __len__(self) -> int:
        return len(self._waiting)

    def rejection(self, hello: pb.Hello, status: pb.Status) -> tuple[pb.Dismissal.Kind.ValueType, str] | None:
        """Why a new worker may not be added."""
        record = self._record
        # If the state file was lost, its generations' numbers would be taken for ours.
        if status.generation or status.built:
            return pb.Dismissal.EVICTED, UNKNOWN
        if status.leaving or status.phase == pb.Status.GONE:
            return pb.Dismissal.RELEASED, "it left before it had joined"
        if not self.job_is_blank() and (mismatch := difference(hello.description, record.description, "the job")):
            return pb.Dismissal.REFUSED, mismatch
        goes_further = hello.goes_further or (record.total_steps and not 0 < hello.total_steps <= record.total_steps)
        if record.stage is Stage.FINISHED and not (hello.can_resume and goes_further):
            return pb.Dismissal.FINISHED, f"the job finished at step {record.step}"
        if record.stage is Stage.FAILED and (record.crash_loop or not hello.can_resume):
            return pb.Dismissal.FAILED, record.reason
        if record.stage is not Stage.FINISHED and len(record.members) + len(self) >= MAX_WORKERS_PER_JOB:
            return pb.Dismissal.REFUSED, f"a job has {MAX_WORKERS_PER_JOB} workers at most"
        return None

    def job_is_blank(self) -> bool:
        """Whether the job has nothing to lose, so that the next worker may describe it anew."""
        return not (self._record.trained or self._record.members or self._waiting)

    def add(self, hello: pb.Hello) -> None:
        self._waiting[hello.worker] = _Entry(hello)

    def mark_ready(self, worker: str) -> None:
        self._ready[worker] = self._waiting[worker]

    def mark_busy(self, worker: str) -> None:
        self._ready.pop(worker, None)

    def remove(self, worker: str) -> None:
        self._waiting.pop(worker, None)
        self._ready.pop(worker, None)

    def ready(self) -> list[str]:
        """This and the next have whole replicas only."""
        return in_whole_replicas(entry.hello for entry in self._ready.values() if self._is_in_phase(entry.hello))

    def in_phase(self) -> list[str]:
        return in_whole_replicas(entry.hello for entry in self._waiting.values() if self._is_in_phase(entry.hello))

    def _is_in_phase(self, hello: pb.Hello) -> bool:
        return hello.phase == self.phase and not hello.between_phases

    def has_state(self) -> bool:
        return any(entry.hello.held_step for entry in self._waiting.values())

    def candidates(self) -> list[pb.Hello]:
        """The whole replicas that could set the state up for a job with no members, unless it must wait for more."""
        if not self._waiting:
            return []
        entries = self._waiting.values()
        # One that brings state is not kept waiting: its job began long ago, and may have shrunk since.
        starting = self._record.stage is Stage.WAITING and not next(reversed(entries)).hello.held_step
        awaited = next(iter(entries)).hello.initial_workers if starting else 0
        if len(entries) < awaited or len(in_whole_replicas(entry.hello for entry in entries)) < awaited:
            return []
        present = in_whole_replicas(entry.hello for entry in entries if not entry.hello.between_phases)
        return [self._waiting[worker].hello for worker in present]

    def misfits(self, workers: Iterable[str], members: Iterable[pb.Hello]) -> dict[str, str]:
        """Those of `workers` that cannot train beside the live `members`, each with why.

        This is not asked on arrival: the job's members may be dead, and a resume may change what is compared here.
        """
        hellos = {worker: self._waiting[worker].hello for worker in workers}
        members = list(members) if hellos else []
        traits = standard(members, hellos.values())
        return {w: reason for w, hello in hellos.items() if (reason := self._misfit(hello, traits, members))}

    def _misfit(self, hello: pb.Hello, traits: Sequence[pb.Trait], members: Sequence[pb.Hello]) -> str | None:
        if members and (found := size_difference(hello, members[0])):
            return found
        return _difference(hello, traits, self._record.total_steps, "the job")

    def doubts(self, workers: Iterable[str], members: Iterable[pb.Hello]) -> dict[str, str]:
        """The same for differences that may be harmless."""
        hellos = {worker: self._waiting[worker].hello for worker in workers}
        traits = standard(members, hellos.values())
        reasons = {w: trait_difference(hello.traits, traits, "the job", advisory=True) for w, hello in hellos.items()}
        return {worker: reason for worker, reason in reasons.items() if reason}

    def next_joiners(self) -> list[str]:
        """Those whose builds keep failing go last and alone, so that none is refused for another's fault."""
        entries = [self._ready[worker] for worker in self.ready()]
        first = entries[: replica_size(entries[0].hello)] if entries else []
        trusted = in_whole_replicas(entry.hello for entry in entries if entry.strikes < _STRIKES_TO_GO_ALONE)
        return trusted or [entry.hello.worker for entry in first]

    def pardon(self) -> None:
        """The failed builds so far were a member's fault."""
        for entry in self._waiting.values():
            entry.strikes, entry.root_cause = 0, ""

    def count_failed_build(self, reporter: str, failure: pb.Failure, proposal: Generation) -> dict[str, str]:
        """Counts it against the proposal's joiners. Returns those that have had their chances, each with why."""
        at_fault = [worker for worker in suspects(reporter, failure, proposal) if worker in self._waiting][:1]
        if at_fault and at_fault != [reporter]:
            self._waiting[at_fault[0]].root_cause = failure.reason
        for joiner in at_fault or proposal.joiners:
            if failure.cause == pb.Failure.OWN and not at_fault:
                self._waiting[joiner].root_cause = f"{self._record.members[reporter]}: {failure.reason}"
            self._waiting[joiner].strikes += 2 if at_fault else 1
        return {
            joiner: entry.root_cause or failure.reason
            for joiner in proposal.joiners
            if (entry := self._waiting[joiner]).strikes >= _STRIKES_TO_BE_REFUSED
        }


def _difference(hello: pb.Hello, traits: Sequence[pb.Trait], total_steps: int, whose: str) -> str | None:
    ours, found = hello.total_steps, trait_difference(hello.traits, traits, whose)
    if ours != total_steps and ((ours and total_steps) or not found):  # a script with phases gives no total
        return f"epochs and max_steps come to {ours or 'no end'} here, but {total_steps or 'no end'} in {whose}"
    return found


def unlike_their_siblings(hellos: Sequence[pb.Hello]) -> dict[str, str]:
    """Each with why. Founders have no member to be compared with."""
    firsts = {identity(hello): hello for hello in hellos if not hello.replica.rank}
    pairs = ((hello, firsts[identity(hello)]) for hello in hellos if hello.replica.rank)
    reasons = {hello.worker: _difference(hello, first.traits, first.total_steps, first.name) for hello, first in pairs}
    return {worker: reason for worker, reason in reasons.items() if reason}


def best_founder(hellos: Sequence[pb.Hello]) -> pb.Hello:
    """Of those that bring the most, one that the majority can train beside."""
    most = max(map(brings, hellos))
    return typical([hello for hello in hellos if brings(hello) == most], hellos)


def brings(hello: pb.Hello) -> tuple[int, bool]:
    """Orders workers by how much of a job's state they could set up."""
    return hello.held_step, hello.can_resume
