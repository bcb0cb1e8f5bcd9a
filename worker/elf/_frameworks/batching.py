"""How a framework's batches and gradient accumulation map to elf's steps and parts."""

import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import elf
from elf._frameworks.losses import reduction_of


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

    def weigh(self, step: elf.Step, part_size: int, node: Any) -> tuple[float, float]:
        """A factor for the part's loss, whose `grad_fn` is `node`, and the part's weight."""
        size = samples_in_part(step, part_size)
        whole = step.batch_size - (short := step.batch_size % self.batch_size)
        # Accumulation gives an epoch's short last batch the weight of a whole one.
        in_short = max(0, min(size, step.offset + size - whole)) if whole else 0
        weight = size - in_short + in_short * self.batch_size / (short or 1)
        if part_size == self.batch_size:
            return 1, weight
        count, is_sum = reduction_of(node)
        if is_sum:
            return (self.batch_size if step.offset < whole else short) / size, weight
        if count is None:
            return 1, weight
        if self.accumulation > 1 and float(count) % size:
            warnings.warn(
                "the loss is a mean over tokens or class weights. elf takes it over the whole step, where the stock "
                "gradient accumulation takes it over each batch, so the two differ as far as those counts do",
                stacklevel=1,
            )
        return 1, weight * float(count) / size


def samples_in_part(step: elf.Step, part_size: int) -> int:
    return max(1, min(part_size, step.batch_size - step.offset))
