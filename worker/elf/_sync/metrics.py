"""A step's loss and sums. They stay on the device until someone needs them, and are added up in batch order."""

import base64
import functools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from elf._base import codec
from elf_proto._errors import UsageError

_LARGE_ELEMENTS = 1024


class PartMetrics:
    def __init__(self) -> None:
        self.weight: float | None = None
        self._losses: list[torch.Tensor] = []
        self._copies: list[torch.cuda.Event] = []  # of those to the host
        self._sums: dict[str, Any] = {}
        self._lists: dict[str, list[Any]] = {}

    @property
    def has_loss(self) -> bool:
        return bool(self._losses)

    @property
    def has_sums(self) -> bool:
        return bool(self._sums)

    def weigh(self, weight: float | torch.Tensor | None, samples: int) -> float:
        """Takes what `step.backward` was given, and returns the part's weight."""
        if weight is not None:
            weight = _checked_weight(weight)
            if self.weight not in (None, weight):
                raise UsageError(f"a part has one weight, but step.backward was given {self.weight} and then {weight}")
            self.weight = weight
        elif self.weight is None:
            self.weight = float(samples)
        return self.weight

    def add_loss(self, loss: torch.Tensor, *, fetch: bool) -> None:
        """With `fetch` it is copied ahead of the backward pass, so that reading it does not wait for that."""
        loss = loss.detach()
        if fetch and loss.is_cuda:
            stream = torch.cuda.current_stream(loss.device)
            loss = loss.to("cpu", non_blocking=True)
            self._copies.append(stream.record_event())
        self._losses.append(loss)

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, list):
            skeleton, tensors = codec.encode(value, f"step.add's {name}")
            copy = codec.decode(codec.Encoded(skeleton, [each.detach().clone() for each in tensors]))
            self._lists.setdefault(name, []).extend(copy)
            return
        if isinstance(value, torch.Tensor) and not value.is_complex():
            value = value.detach().to(torch.float64 if value.is_floating_point() else torch.int64, copy=True)
        elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value, np.float64 if value.dtype.kind == "f" else np.int64))
        elif not isinstance(value, numbers.Real):
            raise UsageError(f"step.add takes real numbers, tensors and lists, but {name} is a {type(value).__name__}")
        self._sums[name] = self._sums.get(name, 0) + value

    def take_large(self) -> dict[str, torch.Tensor]:
        """Hands over the sums that JSON would be slow for."""
        names = [n for n, v in self._sums.items() if isinstance(v, torch.Tensor) and v.numel() > _LARGE_ELEMENTS]
        return {name: self._sums.pop(name) for name in names}

    def plain(self) -> list[Any]:
        """As JSON can carry it. This waits for the device to have computed it."""
        for copy in self._copies:
            copy.synchronize()
        sums = {name: v.tolist() if isinstance(v, torch.Tensor) else v for name, v in self._sums.items()}
        lists = [base64.b64encode(codec.dumps(self._lists)).decode()] if self._lists else []
        return [self.weight or 0.0, sum(loss.item() for loss in self._losses), sums, *lists]


class StepMetrics:
    """Of the whole batch. Each part is a `PartMetrics`, or its plain form. `large` are summed already."""

    def __init__(self, parts: Sequence[Any], large: Mapping[str, torch.Tensor]) -> None:
        self._parts, self._large = parts, large
        self.weight: float = sum((p.weight or 0.0) if isinstance(p, PartMetrics) else p[0] for p in parts)

    @property
    def is_read(self) -> bool:
        """Whether its numbers have been fetched from the device."""
        return "_plain" in vars(self)

    @functools.cached_property
    def _plain(self) -> list[list[Any]]:
        return [part.plain() if isinstance(part, PartMetrics) else part for part in self._parts]

    @functools.cached_property
    def loss(self) -> float:
        total: float = sum(weight * loss for weight, loss, *_ in self._plain)
        return total / self.weight if self.weight else 0.0

    @functools.cached_property
    def totals(self) -> dict[str, Any]:
        terms: dict[str, list[Any]] = {name: [total.cpu()] for name, total in self._large.items()}
        joined: dict[str, list[Any]] = {}
        for _, _, sums, *lists in self._plain:
            for name, items in codec.loads(base64.b64decode(*lists), torch.device("cpu")).items() if lists else ():
                joined.setdefault(name, []).extend(items)
            for name, value in sums.items():
                terms.setdefault(name, []).append(
                    torch.from_numpy(np.array(value)) if isinstance(value, list) else value
                )
        if both := sorted(joined.keys() & terms.keys()):
            raise UsageError(f"step.add was given a list and a sum under one name, {both[0]}")
        return {name: functools.reduce(operator.add, values) for name, values in terms.items()} | joined


def _checked_weight(weight: float | torch.Tensor) -> float:
    try:
        value = float(weight.detach() if isinstance(weight, torch.Tensor) else weight)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"weight must be one finite number, zero or more, such as a count of tokens; not {weight!r}")
    return value
