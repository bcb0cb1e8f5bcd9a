"""What a job's workers have reported over time, in bounded memory. It is for people: no decision depends on it."""

import bisect
import math
from collections import Counter, deque
from collections.abc import Iterable
from typing import NamedTuple

from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_COUNT

MAX_POINTS = 600
MAX_EVENTS = 200
PAUSE_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, math.inf)


class Point(NamedTuple):
    time: float
    samples_per_second: float
    loss: float | None


class Totals(NamedTuple):
    """Since the controller started."""

    events: dict[tuple[str, str], int]  # by kind and cause
    pauses: tuple[int, ...]  # in each of `PAUSE_BUCKETS`
    paused_seconds: float


class History:
    """Times are seconds since 1970. The `earlier` events, from before a restart, are listed but not counted."""

    def __init__(self, earlier: Iterable[pb.Event] = ()) -> None:
        self.samples_per_second = 0.0
        self.loss: float | None = None
        self.checkpoint_time: float | None = None
        self.phase_end = 0
        self.points: list[Point] = []
        self.events: deque[pb.Event] = deque(earlier, maxlen=MAX_EVENTS)
        self.longest_pause = 0.0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._pauses = [0] * len(PAUSE_BUCKETS)
        self._paused_seconds = 0.0
        self._paused_generation = self._samples = 0
        self._advanced = math.inf  # when the count of samples last grew
        self._interval = 0.5

    def add_telemetry(self, telemetry: pb.Telemetry, now: float) -> None:
        """Takes a report from a worker that has the job's state."""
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

    def add_event(self, event: pb.Event) -> None:
        self.events.append(event)
        self._counts[event.kind, event.cause] += 1
        if event.kind == "resume":
            self._samples = 0  # it may go back to a checkpoint

    def totals(self) -> Totals:
        """A copy, for another thread to read."""
        return Totals(dict(self._counts), tuple(self._pauses), self._paused_seconds)

    def sample(self, now: float, training: bool) -> None:
        """Call often. The points span the whole job: when they are too many, every other one goes."""
        if self.points and 0 <= now - self.points[-1].time < self._interval:
            return
        if len(self.points) >= MAX_POINTS:
            self.points, self._interval = self.points[::2], self._interval * 2
        loss = self.loss if self.loss is not None and math.isfinite(self.loss) else None
        self.points.append(Point(now, self.samples_per_second if training else 0.0, loss))
