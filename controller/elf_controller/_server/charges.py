"""Puts the cost of each pause on the events that brought it about."""

from collections import defaultdict, deque
from collections.abc import Iterable

from elf_controller._server.ledger import Cost
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_WORKERS_PER_JOB

KINDS = ("join", "leave", "failure", "recovery", "resume")


class Charges:
    """`waiting` has the events that have no cost yet, each with the generation that it leads to."""

    def __init__(self, waiting: Iterable[tuple[int, pb.Event]] = (), seconds: dict[str, float] | None = None) -> None:
        self.waiting = deque(waiting, maxlen=MAX_WORKERS_PER_JOB)
        self.seconds: defaultdict[str, float] = defaultdict(float, seconds or {})  # by kind of event

    def add(self, event: pb.Event, generation: int) -> None:
        if event.kind in KINDS or event.kind == "start":
            self.waiting.append((generation, event))

    def charge(self, cost: Cost) -> list[pb.Event]:
        """Returns the events that it has changed."""
        events = [event for generation, event in self.waiting if cost.from_generation < generation <= cost.generation]
        self.waiting = deque((each for each in self.waiting if each[0] > cost.generation), maxlen=MAX_WORKERS_PER_JOB)
        # Which checkpoint a job goes on from is known only now.
        moved = [event for event in events if event.cause in ("start", "resume") and event.step != cost.step]
        for event in moved:
            event.step = cost.step
        if not cost.is_counted:
            return moved
        if payers := _payers(events):
            for event in payers:
                event.lost_seconds = cost.seconds / len(payers)
                event.steps_redone = 0
                self.seconds["resume" if event.kind == "start" else event.kind] += event.lost_seconds
            max(payers, key=lambda event: event.kind == "failure").steps_redone = cost.steps_redone
        else:
            self.seconds["recovery"] += cost.seconds
        return payers + [event for event in moved if not event.HasField("lost_seconds")]


def _payers(events: list[pb.Event]) -> list[pb.Event]:
    """An outage is its resume's. A recovery is only a symptom, unless nobody came or went."""
    resumes = [event for event in events if event.kind in ("start", "resume")]
    return resumes[-1:] or [event for event in events if event.kind != "recovery"] or events
