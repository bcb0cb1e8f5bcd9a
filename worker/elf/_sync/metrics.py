"""A step's loss and sums. They stay on the device until someone needs them, and are added up in batch order."""

import functools
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from elf_proto._errors import UsageError


@dataclass
class PartTally:
    weight: float | None = None
    losses: list[torch.Tensor] = field(default_factory=list)
    sums: dict[str, Any] = field(default_factory=dict)

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            value = value.detach().to(torch.float64 if value.is_floating_point() else torch.int64, copy=True)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.tensor(value.tolist(), dtype=torch.float64 if value.dtype.kind == "f" else torch.int64)
        elif not isinstance(value, numbers.Real):
            raise UsageError(f"step.add takes numbers and tensors, but {name} is a {type(value).__name__}")
        self.sums[name] = self.sums.get(name, 0) + value

    def plain(self) -> list[Any]:
        """As JSON can carry it. This waits for the device."""
        sums = {name: v.tolist() if isinstance(v, torch.Tensor) else v for name, v in self.sums.items()}
        return [self.weight or 0.0, sum(loss.item() for loss in self.losses), sums]


class Tally:
    """Of the whole batch. Each part is a `PartTally`, or its plain form."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self.weight: float = sum((p.weight or 0.0) if isinstance(p, PartTally) else p[0] for p in parts)

    @functools.cached_property
    def _plain(self) -> list[list[Any]]:
        return [part.plain() if isinstance(part, PartTally) else part for part in self._parts]

    @functools.cached_property
    def loss(self) -> float:
        total: float = sum(weight * loss for weight, loss, _ in self._plain)
        return total / self.weight if self.weight else 0.0

    @functools.cached_property
    def totals(self) -> dict[str, Any]:
        terms: dict[str, list[Any]] = {}
        for _, _, sums in self._plain:
            for name, value in sums.items():
                terms.setdefault(name, []).append(
                    torch.from_numpy(np.array(value)) if isinstance(value, list) else value
                )
        return {name: functools.reduce(operator.add, values) for name, values in terms.items()}
