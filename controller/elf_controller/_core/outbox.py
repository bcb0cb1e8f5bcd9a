"""What a job has decided and not yet stored or sent."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from elf_controller._core.record import JobRecord
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_REASON_CHARS, MAX_WORKERS_PER_JOB

UNKNOWN = "the controller does not know it as a member"
_NAMES_SHOWN = 4


def clip(reason: str, room_for: str = "") -> str:
    return reason[: MAX_REASON_CHARS - len(room_for)]


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


@dataclass(frozen=True)
class Effects:
    """If `store` is set, store the job's record and the events. Only then send the orders."""

    store: bool
    events: list[pb.Event]
    orders: dict[str, pb.Orders]


class Outbox:
    def __init__(self, record: JobRecord) -> None:
        self._record = record
        self._dirty = False
        self._events: list[pb.Event] = []
        self._recipients: dict[str, None] = {}  # a set with an order, so that a run can be replayed
        # Kept only to give the reason to a worker that was not listening; forgetting one is safe.
        self._dismissals: OrderedDict[str, pb.Dismissal] = OrderedDict()

    def mark_dirty(self) -> None:
        """The record must be stored before anything more is sent."""
        self._dirty = True

    def notify(self, workers: Iterable[str]) -> None:
        """They get their orders as they stand at the next `drain`."""
        self._recipients |= dict.fromkeys(workers)

    def broadcast(self) -> None:
        """Stores the record, and notifies every member."""
        self.mark_dirty()
        self.notify(self._record.members)

    def dismiss(self, worker: str, kind: pb.Dismissal.Kind.ValueType, reason: str) -> None:
        self.notify([worker])
        self._dismissals[worker] = pb.Dismissal(kind=kind, reason=clip(reason))
        if len(self._dismissals) > MAX_WORKERS_PER_JOB:
            self._dismissals.popitem(last=False)

    def dismissal(self, worker: str) -> pb.Dismissal | None:
        return self._dismissals.get(worker)

    def event(self, kind: str, cause: str, reason: str, worker: pb.Hello | None = None) -> None:
        event = pb.Event(job=self._record.name, kind=kind, cause=cause, reason=clip(reason))
        if worker:
            event.worker, event.replica = worker.name, worker.replica.name
        event.generation, event.step = self._record.current.number, self._record.step
        self._events.append(event)
        self.mark_dirty()

    def drain(self, orders: Callable[[str], pb.Orders]) -> Effects:
        effects = Effects(self._dirty, self._events, {worker: orders(worker) for worker in self._recipients})
        self._dirty, self._events, self._recipients = False, [], {}
        return effects
