"""The tensors given to `step.add` that are too large for the control channel. They are summed as gradients are."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from elf._comm.group import Group
from elf._comm.reductions import allreduce
from elf._sync.ordered_sum import OrderedSum
from elf_proto._errors import UsageError


class LargeSums:
    def __init__(self, *, deterministic: bool) -> None:
        self._ordered = OrderedSum() if deterministic else None
        self._own: dict[str, torch.Tensor] = {}
        self._layouts: dict[str, list[Any]] = {}

    def add(self, number: int, terms: dict[str, torch.Tensor]) -> None:
        """Takes those of the batch's part `number`."""
        for name, term in terms.items():
            _require_same(name, self._layouts.setdefault(name, _layout(term)), _layout(term))
        if self._ordered:
            self._ordered.add(number, terms)
        else:
            self._own |= {name: self._own[name].add_(t) if name in self._own else t for name, t in terms.items()}

    def report(self) -> dict[str, list[Any]]:
        return self._layouts

    def total(self, group: Group, reports: Sequence[Mapping[str, list[Any]]]) -> dict[str, torch.Tensor]:
        layouts: dict[str, list[Any]] = {}
        try:
            for name, layout in (item for report in reports for item in report.items()):
                _require_same(name, layouts.setdefault(name, layout), layout)
        except UsageError as error:
            group.raise_together(error)
        if self._ordered and layouts:
            return self._ordered.total(group)
        for name, (shape, kind) in layouts.items() if group.size > 1 else ():
            own = self._own[name] if name in self._own else torch.zeros(shape, dtype=getattr(torch, kind))
            self._own[name] = own.to(group.device).contiguous()
            allreduce(group, self._own[name], "sum")
        return self._own


def _layout(term: torch.Tensor) -> list[Any]:
    return [list(term.shape), "float64" if term.is_floating_point() else "int64"]


def _require_same(name: str, first: list[Any], other: list[Any]) -> None:
    if first != other:
        raise UsageError(
            f"step.add got {name} as {first[1]}{first[0]} for one part and {other[1]}{other[0]} for another"
        )
