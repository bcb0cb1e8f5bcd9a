"""What a job's workers have reported over time, in bounded memory. It is for people: no decision depends on it."""

import bisect
import json
import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from elf_controller._server.charges import Charges
from elf_controller._server.ledger import Ledger
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_COUNT

MAX_POINTS = 600
MAX_EVENTS = 200
PAUSE_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, math.inf)

# JSON keys in the state file, and the attributes that they stand for.
_FIGURES = {
    "loss": "loss",
    "checkpoint_time": "checkpoint_time",
    "phase_end": "phase_end",
    "longest_pause": "longest_pause",
    "pauses": "_pauses",
    "paused_seconds": "_paused_seconds",
    "paused_generation": "_paused_generation",
    "interval": "_interval",
}


class Point(NamedTuple):
    """One with no rate begins a gap, in which the job had no workers or no controller."""

    time: float
    samples_per_second: float | None = None
    loss: float | None = None


class Totals(NamedTuple):
    events: dict[tuple[str, str], int]  # by kind and cause
    pauses: tuple[int, ...]  # in each of `PAUSE_BUCKETS`
    paused_seconds: float
    lost_seconds: dict[str, float]  # by kind of event


class History:
    """Times are seconds since 1970. After a restart it takes the `earlier` events, and the parts that were `stored`."""

    def __init__(self, earlier: Iterable[pb.Event] = (), stored: Mapping[str, str] = {}) -> None:
        self.samples_per_second = 0.0
        self.loss: float | None = None
        self.checkpoint_time: float | None = None
        self.phase_end = 0
        self.points = [Point(*each) for each in json.loads(stored.get("points", "[]"))]
        self.longest_pause = 0.0
        self.moved_at = 0.0  # the time of its newest step, start or resume
        self._step, self._step_seconds = 0, 0.0
        self.ledger, self._charges = Ledger(), Charges()
        # A leave becomes an event only when the leaver is done, which may be long after its pause.
        self.lingering: dict[str, tuple[int, int]] = {}  # by name: the generation without it, and that one's step
        self._counts: Counter[tuple[str, str]] = Counter()
        self._pauses = [0] * len(PAUSE_BUCKETS)
        self._paused_seconds = 0.0
        self._paused_generation = self._samples = 0
        self._advanced = math.inf  # when the count of samples last grew
        self._interval = 0.5
        by_id = {event.id: event for event in earlier}
        self.events: deque[pb.Event] = deque(by_id.values(), maxlen=MAX_EVENTS)
        if "figures" in stored:
            self._restore(json.loads(stored["figures"]), by_id)
        self._end_curves()

    @property
    def step_seconds(self) -> float:
        """The ledger has none from workers of an earlier release."""
        return self.ledger.step_seconds or self._step_seconds

    def add_telemetry(self, telemetry: pb.Telemetry, step: int, now: float) -> None:
        """Takes a report from a worker that has the job's state."""
        if step > self._step:
            self._step, self._step_seconds = step, telemetry.step_seconds
            self.moved_at = now - telemetry.step_age_seconds
        if telemetry.samples > self._samples:
            self._samples, self._advanced = telemetry.samples, now
        if telemetry.samples == self._samples:  # not from one that is still in the phase before
            self.phase_end = min(telemetry.phase_end, MAX_COUNT)
        if 0 < telemetry.samples_per_second < math.inf:
            # Workers measure steps that have ended. One that drags on must bring the rate down too.
            usual, waited = max(1.0, 2 * telemetry.step_seconds), now - self._advanced
            self.samples_per_second = telemetry.samples_per_second * usual / max(usual, waited)
        if telemetry.HasField("loss"):
            self.loss = telemetry.loss
        if telemetry.HasField("checkpoint_age_seconds") and 0 <= telemetry.checkpoint_age_seconds < math.inf:
            self.checkpoint_time = max(self.checkpoint_time or 0, now - telemetry.checkpoint_age_seconds)
        # All members wait out the same pause, so the first to report it speaks for the rest.
        if telemetry.pause_generation > self._paused_generation and 0 < telemetry.pause_seconds < math.inf:
            self._paused_generation = telemetry.pause_generation
            self._pauses[bisect.bisect_left(PAUSE_BUCKETS, telemetry.pause_seconds)] += 1
            self._paused_seconds += telemetry.pause_seconds
            self.longest_pause = max(self.longest_pause, telemetry.pause_seconds)
        for pause in telemetry.pauses:
            self.ledger.hear_pause(pause, now)
        if telemetry.HasField("step_age_seconds"):
            self.ledger.hear_step(step, now - telemetry.step_age_seconds, telemetry.after_step_seconds)

    def add_event(self, event: pb.Event, generation: int) -> None:
        """`generation` is the one that the event leads to."""
        self.events.append(event)
        self._charges.add(event, generation)
        self._counts[event.kind, event.cause] += 1
        if event.kind in ("start", "resume"):
            self._step, self.moved_at = 0, event.time
        if event.kind == "resume":
            self._samples, self.samples_per_second, self.loss = 0, 0.0, None  # it may go back to a checkpoint
            self._end_curves()
        self.ledger.is_finished |= event.kind == "finish"

    def settle(self, now: float) -> list[pb.Event]:
        """Call often. Returns the events that have just got their cost."""
        return [event for cost in self.ledger.settle(now) for event in self._charges.charge(cost)]

    def totals(self) -> Totals:
        """A copy, for another thread to read."""
        return Totals(dict(self._counts), tuple(self._pauses), self._paused_seconds, dict(self._charges.seconds))

    def sample(self, now: float, training: bool) -> None:
        """Call often. The points span the whole job: when they are too many, every other one goes."""
        if not (self.points and 0 <= now - self.points[-1].time < self._interval):
            loss = self.loss if self.loss is not None and math.isfinite(self.loss) else None
            self._add_point(Point(now, self.samples_per_second if training else 0.0, loss))

    def begin_gap(self, now: float) -> None:
        if self.points and self.points[-1].samples_per_second is not None:
            self._add_point(Point(now))

    def to_json(self, *, with_points: bool) -> dict[str, str]:
        """The parts to store."""
        figures = {key: getattr(self, name) for key, name in _FIGURES.items()} | {
            "events": [[*key, count] for key, count in self._counts.items()],
            "ledger": vars(self.ledger),
            "lingering": self.lingering,
            "lost_seconds": self._charges.seconds,
            "uncharged": [(generation, event.id) for generation, event in self._charges.waiting],
        }
        return {"figures": json.dumps(figures)} | ({"points": json.dumps(self.points)} if with_points else {})

    def _restore(self, figures: dict[str, Any], events: Mapping[int, pb.Event]) -> None:
        for key, name in _FIGURES.items():
            setattr(self, name, figures[key])
        self._counts.update({(kind, cause): count for kind, cause, count in figures["events"]})
        self.lingering = figures.get("lingering", {})  # the first files of format 2 lack it
        waiting = [(generation, events[number]) for generation, number in figures["uncharged"] if number in events]
        self.ledger, self._charges = Ledger(**figures["ledger"]), Charges(waiting, figures["lost_seconds"])

    def _end_curves(self) -> None:
        if self.points:
            self.begin_gap(self.points[-1].time)

    def _add_point(self, point: Point) -> None:
        if len(self.points) >= MAX_POINTS:
            pairs = zip(self.points[::2], self.points[1::2], strict=True)
            self.points = [second if second.samples_per_second is None else first for first, second in pairs]
            self._interval *= 2
        self.points.append(point)
