"""The steps that a job passes over."""

import bisect
import itertools
import zlib
from collections.abc import Iterable
from typing import Any

from elf._base.settings import whole_number
from elf_proto._errors import UsageError

MAX_SKIPPED = 20_000_000
_RUNS_SHOWN = 4


class Skips:
    """Kept as runs of consecutive steps, so that a long range costs nothing."""

    def __init__(self, indices: Any) -> None:
        self.start = 0  # all steps before it are skipped too
        self._runs: list[range] = []
        for run in sorted(_runs(() if indices is None else indices), key=lambda each: each.start):
            if self._runs and run.start <= self._runs[-1].stop:
                self._runs[-1] = range(self._runs[-1].start, max(run.stop, self._runs[-1].stop))
            else:
                self._runs.append(run)
        self._starts = [run.start for run in self._runs]

    def next_kept(self, step: int) -> int:
        """That step, or the first after it that is not skipped."""
        step = max(step, self.start)
        place = bisect.bisect_right(self._starts, step)
        return max(step, self._runs[place - 1].stop) if place else step

    def __str__(self) -> str:
        texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in self._runs]
        if len(texts) > _RUNS_SHOWN:
            texts[_RUNS_SHOWN:] = [f"and more ({zlib.crc32(repr(texts).encode()):08x})"]
        return ", ".join(texts) or "nothing"


def _runs(indices: Any) -> list[range]:
    too_many = UsageError(f"skip has more than {MAX_SKIPPED:,} steps")
    if isinstance(indices, range) and indices.step == 1 and indices.start >= 0:
        if indices[MAX_SKIPPED:]:
            raise too_many
        return [indices] if indices else []
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if isinstance(indices, str | bytes) or not isinstance(indices, Iterable):
        raise UsageError(f"skip must be a collection of step indices, such as range(100, 120), not {indices!r}")
    if len(steps := list(itertools.islice(indices, MAX_SKIPPED + 1))) > MAX_SKIPPED:
        raise too_many
    numbers = (whole_number("each index in skip", each, least=0) for each in steps)
    return [range(number, number + 1) for number in numbers]
