"""What a job has decided and not yet stored or sent."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from elf_controller._core.record import Record
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_REASON_CHARS, MAX_WORKERS_PER_JOB

UNKNOWN = "the controller does not know it as a member"


def clip(reason: str, room_for: str = "") -> str:
    return reason[: MAX_REASON_CHARS - len(room_for)]


@dataclass(frozen=True)
class Effects:
    """If `store` is set, store the job's record and the events. Only then send the orders."""

    store: bool
    events: list[pb.Event]
    orders: dict[str, pb.Orders]


class Outbox:
    def __init__(self, record: Record) -> None:
        self.store = False
        # Kept only to give the reason to a worker that was not listening; forgetting one is safe.
        self.dismissals: OrderedDict[str, pb.Dismissal] = OrderedDict()
        self._record = record
        self._events: list[pb.Event] = []
        self._to_tell: dict[str, None] = {}  # a set with an order, so that a run can be replayed

    def tell(self, workers: Iterable[str]) -> None:
        self._to_tell |= dict.fromkeys(workers)

    def announce(self) -> None:
        self.store = True
        self.tell(self._record.members)

    def dismiss(self, worker: str, kind: pb.Dismissal.Kind.ValueType, reason: str) -> None:
        self.tell([worker])
        self.dismissals[worker] = pb.Dismissal(kind=kind, reason=clip(reason))
        if len(self.dismissals) > MAX_WORKERS_PER_JOB:
            self.dismissals.popitem(last=False)

    def event(self, kind: str, cause: str, reason: str, worker: str = "") -> None:
        event = pb.Event(job=self._record.name, kind=kind, cause=cause, reason=clip(reason), worker=worker)
        event.generation, event.step = self._record.current.number, self._record.step
        self._events.append(event)
        self.store = True

    def drain(self, orders: Callable[[str], pb.Orders]) -> Effects:
        effects = Effects(self.store, self._events, {worker: orders(worker) for worker in self._to_tell})
        self.store, self._events, self._to_tell = False, [], {}
        return effects
