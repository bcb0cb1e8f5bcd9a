"""Workers that are not members yet: who is let in, who founds the job, and who joins next."""

from dataclasses import dataclass, field

from elf_controller._core.blame import involved
from elf_controller._core.bounds import bounded
from elf_controller._core.outbox import UNKNOWN
from elf_controller._core.record import Generation, Record, Stage
from elf_proto import elf_pb2 as pb
from elf_proto._description import difference
from elf_proto._limits import MAX_WORKERS_PER_JOB

# A failed build gives a joiner one strike, or two if the failure points at it.
_STRIKES_TO_GO_ALONE = 2
_STRIKES_TO_BE_REFUSED = 4


@dataclass
class Peer:
    """A worker that has said hello since the controller started."""

    hello: pb.Hello
    status: pb.Status = field(default_factory=pb.Status)
    strikes: int = 0
    complaint: str = ""  # of a member that could not reach it, which says more than the symptoms that follow

    def __post_init__(self) -> None:
        self.hello = bounded(self.hello)  # without the description, which can be large; the job keeps its own


class Lobby:
    def __init__(self, record: Record) -> None:
        self.waiting: dict[str, Peer] = {}  # by arrival
        self.ready: dict[str, Peer] = {}  # those of them that are asking for a batch
        self._record = record

    def objection(self, hello: pb.Hello, status: pb.Status) -> tuple[pb.Dismissal.Kind.ValueType, str] | None:
        """Why a stranger may not come in."""
        record = self._record
        # If the state file was lost, its generations' numbers would be taken for ours.
        if status.generation or status.built:
            return pb.Dismissal.EVICTED, UNKNOWN
        if status.leaving or status.phase == pb.Status.GONE:
            return pb.Dismissal.RELEASED, "it left before it had joined"
        if not self._is_blank() and (found := difference(hello.description, record.description, "the job")):
            return pb.Dismissal.REFUSED, found
        goes_further = record.total_steps and not 0 < hello.total_steps <= record.total_steps
        if record.stage is Stage.FINISHED and not (hello.can_resume and goes_further):
            return pb.Dismissal.FINISHED, f"the job finished at step {record.step}"
        if record.stage is Stage.FAILED and (record.crash_loop or not hello.can_resume):
            return pb.Dismissal.FAILED, record.reason
        if record.stage is not Stage.FINISHED and len(record.members) + len(self.waiting) >= MAX_WORKERS_PER_JOB:
            return pb.Dismissal.REFUSED, f"a job has {MAX_WORKERS_PER_JOB} workers at most"
        return None

    def admit(self, hello: pb.Hello) -> Peer:
        if self._is_blank() and (description := dict(hello.description)) != self._record.description:
            self._record.description, self._record.crashes = description, 0
        self.waiting[hello.worker] = Peer(hello)
        return self.waiting[hello.worker]

    def remove(self, worker: str) -> None:
        self.waiting.pop(worker, None)
        self.ready.pop(worker, None)

    def has_state(self) -> bool:
        return any(peer.hello.held_step for peer in self.waiting.values())

    def founder(self) -> pb.Hello | None:
        """Who should set the state up for a job that has no members, unless it must wait for more workers."""
        if not self.waiting:
            return None
        # One that brings state is not kept waiting: its job began long ago, and may have shrunk since.
        newest = next(reversed(self.waiting.values())).hello
        starting = self._record.stage is Stage.WAITING and not newest.held_step
        if starting and len(self.waiting) < next(iter(self.waiting.values())).hello.initial_workers:
            return None
        return max((peer.hello for peer in self.waiting.values()), key=lambda h: (h.held_step, h.can_resume))

    def next_joiners(self) -> list[str]:
        """Those whose builds keep failing go last and alone, so that none is refused for another's fault."""
        trusted = [worker for worker, peer in self.ready.items() if peer.strikes < _STRIKES_TO_GO_ALONE]
        return trusted or list(self.ready)[:1]

    def strike(self, reporter: str, failure: pb.Failure, proposal: Generation) -> list[str]:
        """Counts a failed build against its joiners, and returns those that have had their chances."""
        suspects = [worker for worker in involved(reporter, failure, proposal) if worker in self.waiting][:1]
        if suspects and suspects != [reporter]:
            self.waiting[suspects[0]].complaint = failure.reason
        for joiner in suspects or proposal.joiners:
            self.waiting[joiner].strikes += 2 if suspects else 1
        return [joiner for joiner in proposal.joiners if self.waiting[joiner].strikes >= _STRIKES_TO_BE_REFUSED]

    def _is_blank(self) -> bool:
        """Whether the job has nothing to lose, so that the next worker may describe it anew."""
        return not (self._record.trained or self._record.members or self.waiting)
