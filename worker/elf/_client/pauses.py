"""Measures what each change of members has cost this one.

The gap between two commits would not do: it may also hold an evaluation, or any other code of the user's.
"""

import statistics
from collections import deque
from typing import NamedTuple

from elf_proto import elf_pb2 as pb

_USUAL_OF = 5  # steps, of which one or two may have waited for a member's own code
_KEPT = 16
_KEPT_SECONDS = 10.0  # far longer than a heartbeat


class _Round(NamedTuple):
    generation: int
    size: int
    step: int
    asked: float  # when the training thread came for it
    began: float
    kept_seconds: float = 0.0  # of work that is not done again if the round is dropped


class Pauses:
    """For one membership. The training thread tells it of rounds, and any thread may take a `report`."""

    def __init__(self) -> None:
        self._open: _Round | None = None  # the newest, until its work is committed
        self._worked: _Round | None = None
        self._paused_since: float | None = None
        self._steps_redone = 0
        self._has_cold_joiners = False
        self._recent_steps: deque[tuple[float, int]] = deque(maxlen=_USUAL_OF)  # seconds, and how many shared it
        self._ended: list[tuple[float, pb.Pause]] = []

    def on_begin(self, generation: int, size: int, step: int, asked: float, now: float) -> None:
        if self._paused_since is None and self._worked and generation != self._worked.generation:
            self._paused_since = self._open.asked if self._open else asked
        if self._paused_since is not None and self._open:
            self._paused_since += self._open.kept_seconds
        self._open = _Round(generation, size, step, asked, now)

    def on_kept_work(self, seconds: float) -> None:
        if self._open:
            self._open = self._open._replace(kept_seconds=self._open.kept_seconds + seconds)

    def on_transfer(self) -> None:
        self._has_cold_joiners = True

    def on_dropped_step(self) -> None:
        self._steps_redone += 1

    def on_work(self, now: float, *, is_step: bool) -> None:
        """The open round is committed, and was more than a transfer."""
        round_, before = self._open, self._worked
        if round_ is None:
            return
        if self._has_cold_joiners and not is_step:  # the pause lasts through their first step
            return
        self._open, self._worked, self._has_cold_joiners = None, round_, False
        seconds = now - round_.began - round_.kept_seconds
        if before is None or before.generation != round_.generation:
            self._end_pause(before, round_, seconds, is_step=is_step)
        elif is_step:
            self._recent_steps.append((seconds, round_.size))

    def report(self, now: float) -> list[pb.Pause]:
        pauses = []
        for began, pause in self._ended:
            pauses.append(pb.Pause(age_seconds=now - began))
            pauses[-1].MergeFrom(pause)
        return pauses

    def _usual_seconds(self, size: int) -> float:
        """Fewer members may each have more to do. With no step to go by it is 0, so that another's figure counts."""
        return statistics.median_low([seconds * max(1, then / size) for seconds, then in self._recent_steps] or [0])

    def _end_pause(self, before: _Round | None, round_: _Round, seconds: float, *, is_step: bool) -> None:
        pause = pb.Pause(generation=round_.generation, step=round_.step, round_seconds=seconds)
        if before and self._paused_since is not None:
            # A first step may wait for a joiner's compiler or loader.
            slow_start = max(0, seconds - self._usual_seconds(round_.size)) if is_step else 0
            pause.from_generation, pause.steps_redone = before.generation, self._steps_redone
            pause.lost_seconds = round_.began - self._paused_since + slow_start
        recent = [each for each in self._ended if each[0] > round_.began - _KEPT_SECONDS]
        self._ended = [*recent, (round_.began, pause)][-_KEPT:]
        self._paused_since, self._steps_redone = None, 0
