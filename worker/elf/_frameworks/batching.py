"""How a framework's batches and gradient accumulation map to elf's steps and parts."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import elf


class Batching(NamedTuple):
    """A step is `accumulation` batches, each of which the members share. The job records both numbers."""

    global_batch_size: int
    accumulation: int

    @classmethod
    def of_job(
        cls, given: object, per_device: int, accumulation: int, options: Mapping[str, Any], saved: Self | None = None
    ) -> "Batching":
        """`given` is the user's `global_batch_size`, and `saved` is from a checkpoint of the framework's."""

        def of_size(size: int) -> "Batching":
            return cls(size, 1 if size % accumulation else accumulation)

        def for_new_job(workers: int) -> dict[str, int]:
            return (saved or of_size(per_device * accumulation * workers))._asdict()

        config = elf.job_config(for_new_job, **options)
        if not config.keys() >= set(cls._fields):
            raise elf.UsageError(
                "that job or checkpoint is not a framework's: give this one a job or a folder of its own"
            )
        own = cls(*(config[name] for name in cls._fields))
        if given is None or given == own.global_batch_size:
            return own
        if isinstance(given, bool) or not isinstance(given, numbers.Real) or float(given) % 1 or given < 1:
            raise elf.UsageError(f"global_batch_size must be a whole number, 1 or more, not {given!r}")
        if saved:
            raise elf.UsageError(
                f"global_batch_size is {given}, but {saved.global_batch_size} in the checkpoint, whose place in the "
                "data depends on it: leave it out, or begin a new run from those weights"
            )
        return of_size(int(float(given)))

    @property
    def batch_size(self) -> int:
        return self.global_batch_size // self.accumulation

    def batches_in(self, samples: int) -> int:
        return math.ceil(samples / self.batch_size)


def samples_in_part(step: elf.Step, part_size: int) -> int:
    return max(1, min(part_size, step.batch_size - step.offset))
