"""Where a job's time has gone: into steps that stand, or into pauses and outages. Times are seconds since 1970."""

import bisect
import itertools
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from elf_proto import elf_pb2 as pb

SETTLE_SECONDS = 1.0  # for the other members' reports of a pause
_MAX_MARKS = 256
_USUAL_OF = 5


class Mark(NamedTuple):
    """How much time had gone into the steps up to this one."""

    step: int
    useful_seconds: float
    after_seconds: float = 0.0  # of the user's code between that and the next step

    @property
    def until_next(self) -> float:
        return self.useful_seconds + self.after_seconds


class Cost(NamedTuple):
    """Of getting to work in `generation`, from `step` on."""

    generation: int
    step: int
    seconds: float
    steps_redone: int
    heard_at: float
    from_generation: int = 0  # 0 unless a member has measured it
    is_counted: bool = True  # not before the first step, nor after a finish


@dataclass
class Ledger:
    """The field names are JSON keys in the state file."""

    began: float | None = None  # the first step did
    lost_seconds: float = 0.0
    steps_redone: int = 0
    generation: int = 0  # of the newest pause
    is_finished: bool = False
    marks: list[Mark] = field(default_factory=list)  # all of the newest, and of the older ones the most telling
    unsettled: list[Cost] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.marks, self.unsettled = [Mark(*each) for each in self.marks], [Cost(*each) for each in self.unsettled]

    @property
    def committed_at(self) -> float | None:
        """When the newest step was."""
        return None if self.began is None else self._origin + self.marks[-1].useful_seconds

    @property
    def useful_seconds(self) -> float:
        return max(0.0, self.marks[-1].useful_seconds) if self.marks else 0.0

    @property
    def step_seconds(self) -> float:
        """A usual step of late, which is one with no evaluation in it."""
        pairs = itertools.pairwise(self.marks[-_USUAL_OF - 1 :])
        return statistics.median_low(
            [(b.useful_seconds - a.useful_seconds) / (b.step - a.step) for a, b in pairs] or [0]
        )

    @property
    def paused_seconds(self) -> float:
        """With the costs that may yet be revised."""
        return self.lost_seconds + sum(cost.seconds for cost in self.unsettled)

    def hear_pause(self, pause: pb.Pause, now: float) -> None:
        """Call it before `hear_step` for the same report."""
        if not all(0 <= each < math.inf for each in (pause.lost_seconds, pause.age_seconds, pause.round_seconds)):
            return
        if self.began is None:
            self.began, self.generation, self.marks = now - pause.age_seconds, pause.generation, [Mark(pause.step, 0.0)]
            self._add(Cost(pause.generation, pause.step, 0.0, 0, now, pause.from_generation, is_counted=False))
        elif pause.generation > self.generation:
            self.generation = pause.generation
            self._add(_measured(pause, now) if pause.from_generation else self._by_own_clock(pause, now))
        elif pause.from_generation and pause.generation == self.generation and self.unsettled:
            self._revise(_measured(pause, self.unsettled[-1].heard_at))

    def hear_step(self, step: int, committed_at: float, after_seconds: float) -> None:
        if self.began is None or step < self.marks[-1].step or not math.isfinite(committed_at + after_seconds):
            return
        if step > self.marks[-1].step:
            self.marks.append(Mark(step, committed_at - self._origin))
        if after_seconds > self.marks[-1].after_seconds:
            self.marks[-1] = self.marks[-1]._replace(after_seconds=after_seconds)
        if len(self.marks) > _MAX_MARKS:
            self._thin()

    def settle(self, now: float) -> list[Cost]:
        """The costs that are final by `now`. Each is returned once."""
        settled = [cost for cost in self.unsettled if not 0 <= now - cost.heard_at < SETTLE_SECONDS]
        self.unsettled = [cost for cost in self.unsettled if cost not in settled]
        self.lost_seconds += sum(cost.seconds for cost in settled)
        self.steps_redone += sum(cost.steps_redone for cost in settled)
        return settled

    @property
    def _origin(self) -> float:
        """When the job would have begun, had it lost no time since."""
        return (self.began or 0) + self.paused_seconds

    def _by_own_clock(self, pause: pb.Pause, now: float) -> Cost:
        """With no member from before, all is lost since the job was last at that step."""
        newest, useful = self.marks[-1], self._useful_at(pause.step)
        slow_start = max(0.0, pause.round_seconds - self.step_seconds) if self.step_seconds else 0.0
        seconds = max(0.0, now - pause.age_seconds + slow_start - self._origin - useful)
        self.marks = [*(mark for mark in self.marks if mark.step < pause.step), Mark(pause.step, useful)]
        if self.is_finished:  # it trains further, and nobody was waiting for it meanwhile
            self.began, self.is_finished = (self.began or 0) + seconds, False
            return Cost(pause.generation, pause.step, 0.0, 0, now, is_counted=False)
        return Cost(pause.generation, pause.step, seconds, max(0, newest.step - pause.step), now)

    def _useful_at(self, step: int) -> float:
        """As that step began."""
        place = bisect.bisect_right(self.marks, step, key=lambda mark: mark.step)
        if place == len(self.marks):
            return self.marks[-1].until_next + (step - self.marks[-1].step) * self.step_seconds
        return _between(self.marks[place - 1], self.marks[place], step) if place else self.marks[0].useful_seconds

    def _thin(self) -> None:
        """Drops the marks that would least change the cost of going back to them, as a share of that cost."""
        marks = self.marks

        def error(place: int) -> float:
            before, mark, after = marks[place - 1 : place + 2]
            missed = abs(_between(before, after, mark.step) - mark.until_next) + mark.after_seconds
            return missed / max(1.0, marks[-1].useful_seconds - mark.until_next)

        dropped: set[int] = set()
        for place in sorted(range(1, len(marks) - _USUAL_OF - 1), key=error)[: _MAX_MARKS // 4]:
            if dropped.isdisjoint((place - 1, place + 1)):
                dropped.add(place)
        self.marks = [mark for place, mark in enumerate(marks) if place not in dropped]

    def _add(self, cost: Cost) -> None:
        self.unsettled.append(cost)
        self._take_from_marks(cost.step, cost.seconds)

    def _revise(self, other: Cost) -> None:
        """The least counts: one member's longer wait was for another's own code, which would have run anyway."""
        if not self.unsettled[-1].is_counted:
            return
        cost = self.unsettled.pop()
        self._take_from_marks(cost.step, -cost.seconds)
        if cost.from_generation:
            redone = max(cost.steps_redone, other.steps_redone)
            other = min(cost, other, key=lambda each: each.seconds)._replace(steps_redone=redone)
        self._add(other)

    def _take_from_marks(self, after_step: int, seconds: float) -> None:
        self.marks = [Mark(step, useful - seconds * (step > after_step), after) for step, useful, after in self.marks]


def _between(before: Mark, after: Mark, step: int) -> float:
    share = (step - before.step) / (after.step - before.step)
    return before.until_next + share * (after.useful_seconds - before.until_next)


def _measured(pause: pb.Pause, heard_at: float) -> Cost:
    return Cost(pause.generation, pause.step, pause.lost_seconds, pause.steps_redone, heard_at, pause.from_generation)
