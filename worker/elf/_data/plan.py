"""The arguments of `steps()` that say how many steps there are and how large, whatever the kind of data."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from elf._base.settings import optional_limit, whole_number
from elf._data.skips import Skips
from elf_proto._limits import MAX_COUNT

_PROBES = (0, *(4**power for power in range(12)))  # the steps at which workers compare a ramp before they join


class Cursor(NamedTuple):
    """The start of a step. It says all that the earlier steps have done, so a resume need not go over them."""

    step: int = 0  # in the whole job
    epoch: int = 0
    offset: int = 0  # in the epoch's order
    samples: int = 0  # in all earlier steps that were not skipped
    first_step: int = 0  # of this phase


class StepPlan:
    """`total_steps` is 0 if that is not known. With no `batch_size`, a subclass finds the sizes."""

    def __init__(
        self,
        *,
        batch_size: int | Callable[[int], int] | None,
        epochs: int | None = None,
        max_steps: int | None = None,
        skip: Iterable[int] | None = None,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._ramp = batch_size if callable(batch_size) else None
        self._fixed_size = 0 if self._ramp or batch_size is None else whole_number("batch_size", batch_size)
        self.seed = whole_number("seed", seed, least=0)
        self.epochs, self.max_steps = optional_limit("epochs", epochs), optional_limit("max_steps", max_steps)
        self.skips, self.drop_last, self.has_ramp = Skips(skip), bool(drop_last), self._ramp is not None
        self.total_steps = 0 if self.epochs else min(self.max_steps or 0, MAX_COUNT)

    def describe(self) -> dict[str, str]:
        size = str(self._fixed_size or "a function")
        return {"batch_size": size, "seed": str(self.seed), "drop_last": str(self.drop_last)}

    def describe_plan(self, *, is_first: bool, is_only: bool) -> dict[str, str]:
        """What a resume may change. Only of the first phase is it known beforehand at which step it begins."""
        plan = {"skip": str(self.skips)}
        if not (is_only and self.total_steps):
            plan |= {"epochs": str(self.epochs), "max_steps": str(self.max_steps)}
        for step in _PROBES if self._ramp and is_first else ():
            with suppress(Exception):  # it may be a table that ends with the run
                if step < (self.max_steps or math.inf):
                    plan[f"batch_size({step})"] = str(self.wanted_size(step))
        return plan

    def is_over(self, cursor: Cursor) -> bool:
        return cursor.epoch >= (self.epochs or math.inf) or cursor.step >= self.last_step(cursor)

    def last_step(self, cursor: Cursor) -> float:
        return cursor.first_step + (self.max_steps or math.inf)

    def wanted_size(self, step: int) -> int:
        if self._ramp is None:
            return self._fixed_size
        size = self._ramp(step)
        return size if type(size) is int and size > 0 else whole_number(f"batch_size({step})", size)
