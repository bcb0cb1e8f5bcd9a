"""Sums over the members inside a part, with gradients: what `step.all_gather` and SyncBatchNorm are made of.

Before each, the members tell each other what they want to do next, and the most urgent is done. That lets all take
part: one that has no samples adds zeros, and one that runs no backward pass of its own follows the others'.

The back end needs its collectives in one order, and a GPU that waits in one may block its process. So the gradients'
buckets are held back until no further sum is expected.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from elf._base.tensors import dtype_name
from elf._comm.group import Group
from elf._comm.reductions import allreduce
from elf._sync.lost import GATHER_ALIKE, IN_A_PART, until_lost
from elf._sync.reducer import Reducer
from elf_proto._errors import UsageError

_UNUSED = (
    "another member's loss depends on rows that this one has gathered, and this one's does not: use the result of "
    "step.all_gather() in every part's loss, if only times zero"
)


class Workload(NamedTuple):
    """This member's place in a global batch."""

    batch_size: int
    offset: int
    part_sizes: list[int]
    first_part: int  # this and the next count all members' parts
    total_parts: int


class _Want(IntEnum):
    """The most urgent comes last."""

    END = 0
    GATHER = 1
    GRADIENT = 2
    WEIGHT = 3


class _Request(NamedTuple):
    want: int
    number: int = 0  # of the sum whose gradient it is. A backward pass meets the highest first
    layout: list[Any] | None = None  # the type and shape of its term, if it has one
    weight: float = 0.0
    can_be_followed: bool = False  # it is in step.backward, for all parameters
    is_last: bool = False  # it expects no further sum in this attempt
    requires_grad: bool = False
    has_part: bool = True
    buckets_sent: int = 0


class Overlap:
    """What earlier attempts have shown about when buckets may go."""

    has_sums = False  # if so, not before those
    is_safe = False  # after the last one that is expected. All must agree, so each generation learns this anew


class PartSums:
    """For one attempt. Once that is lost they give stand-ins of the right shape, and raise nothing."""

    def __init__(self, group: Group, reducer: Reducer, workload: Workload, overlap: Overlap, *, whole: bool) -> None:
        """If the batch is `whole`, each member has one part of it at most."""
        self._first_weights: list[float] = []
        self._group, self._reducer, self._workload, self._overlap = group, reducer, workload, overlap
        self._anchors: dict[int, torch.Tensor] = {}  # by number: a backward pass from one reaches that sum
        self._awaited: set[int] = set()  # those whose gradients have not been summed
        self._count = 0
        self._row_counts: dict[int, tuple[int, int]] = {}  # for this member's count of rows: before them, and in all
        self._backward_options: dict[str, Any] | None = None
        self._is_following = self._has_passed_last = self._went_on = False
        self.has_other_backward = False  # whether one that is not step.backward's has come through a sum
        self._is_open = False  # whether the members have yet to agree that there is no further sum
        reducer.hold(held=overlap.has_sums)
        if whole and 1 < workload.total_parts < group.size and group.version > 1:
            self._hold()

    def first_weights(self, own: float) -> list[float]:
        """Each member's weight of a sample, or 0. The others may have settled them while this one was waiting."""
        with until_lost(self._group):
            if self._group.version == 1:
                return list(map(float, self._group.exchange("a first weight", repr(own).encode())))
            if not self._first_weights:
                self._meet(_Request(_Want.WEIGHT, weight=own))
        return self._first_weights

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        if self._workload.total_parts == 1:
            return x.clone()
        own = x.to(self._group.device)
        with until_lost(self._group):
            self._hold()
            requests = self._meet(_Request(_Want.GATHER, layout=_layout(own), requires_grad=own.requires_grad))
            counts = self._check_rows(requests)
            if not own.requires_grad and any(each.requires_grad for each in requests):
                own = own.detach().requires_grad_()  # so that this member's backward pass comes here too
            before, total = self._row_counts[len(x)] = sum(counts[: self._group.rank]), sum(counts)
            zeros = (own.new_zeros(rows, *own.shape[1:]) for rows in (before, total - before - len(x)))
            result = self._sum(torch.cat([next(zeros), own, next(zeros)]), requests)
            self._group.confirm_receives()  # the user's code may index by it
            return result.to(x.device)
        return self._stand_in(x)

    @contextmanager
    def in_backward(self, options: dict[str, Any]) -> Iterator[None]:
        self._backward_options = options
        try:
            yield
        finally:
            self._backward_options = None

    def close(self) -> None:
        """This member's part is done, or it has none."""
        if self._is_open:
            with until_lost(self._group):
                self._meet(_Request(_Want.END))
        if self._count:
            self._overlap.has_sums, self._overlap.is_safe = True, self._has_passed_last and not self._went_on
        self._anchors.clear()

    def _hold(self) -> None:
        self._is_open = True
        self._reducer.hold(held=True)

    def _meet(self, own: _Request) -> list[_Request]:
        """Returns all requests once it is this one's turn, and does what the others want before that."""
        group = self._group
        while True:
            own = own._replace(has_part=bool(self._workload.part_sizes), buckets_sent=self._reducer.sent)
            requests = [_Request(*json.loads(each)) for each in group.exchange(IN_A_PART, json.dumps(own).encode())]
            due = max((each.want, each.number) for each in requests)
            asking = [each for each in requests if (each.want, each.number) == due]
            layout = next((each.layout for each in asking if each.layout), None)
            is_due, all_ask = (own.want, own.number) == due, len(asking) == sum(each.has_part for each in requests)
            if due[0] == _Want.WEIGHT:
                self._first_weights = [each.weight for each in requests]
            elif due[0] == _Want.GATHER and not all_ask:
                group.raise_together(UsageError(f"only some of the members have gathered rows. {GATHER_ALIKE}"))
            elif layout and not all_ask:
                if own.has_part and not is_due:
                    self._follow(due[1], possible=all(each.can_be_followed for each in asking))
                continue
            elif layout and not is_due:
                self._add_zeros(layout, requests, gathering=due[0] == _Want.GATHER)
            if is_due:
                return requests if due[0] != _Want.GRADIENT or layout else []

    def _check_rows(self, requests: list[_Request]) -> list[int]:
        layouts = [each.layout for each in requests if each.layout]
        if len(kinds := dict.fromkeys(f"{dtype}{['*', *shape[1:]]}" for dtype, shape in layouts)) > 1:
            advice = "only the number of rows may differ, so pad the other dimensions to a fixed size"
            self._group.raise_together(UsageError(f"the members have gathered {' and '.join(kinds)}: {advice}"))
        return [each.layout[1][0] if each.layout else 0 for each in requests]

    def _add_zeros(self, layout: list[Any], requests: list[_Request], *, gathering: bool) -> None:
        dtype, (rows, *others) = layout
        rows = sum(self._check_rows(requests)) if gathering else rows
        self._sum(torch.zeros(rows, *others, dtype=getattr(torch, dtype), device=self._group.device), requests)
        if gathering:
            self._group.confirm_receives()

    def _sum(self, term: torch.Tensor, requests: list[_Request]) -> torch.Tensor:
        self._went_on |= self._has_passed_last
        self._reducer.catch_up(max(each.buckets_sent for each in requests))
        self._count += 1
        total: torch.Tensor = _Sum.apply(term, self, self._count)  # type: ignore[no-untyped-call]
        if total.requires_grad:
            self._anchors[self._count] = _Anchor.apply(total)  # type: ignore[no-untyped-call]
            self._awaited.add(self._count)
        return total

    def sum_forward(self, term: torch.Tensor) -> torch.Tensor:
        total = term.clone(memory_format=torch.contiguous_format)
        allreduce(self._group, total, "sum")
        return total

    def sum_gradient(self, number: int, gradient: torch.Tensor | None, zeros: Any) -> torch.Tensor | None:
        """`zeros()` stands for a gradient that only other members have."""
        self._awaited.discard(number)
        options = self._backward_options
        self.has_other_backward |= options is None
        is_last = not (self._awaited or self._is_following or options is None or options.get("retain_graph"))
        can_be_followed = options is not None and options.get("inputs") is None
        layout = None if gradient is None else _layout(gradient)
        with until_lost(self._group):
            self._hold()
            if not (requests := self._meet(_Request(_Want.GRADIENT, number, layout, 0.0, can_be_followed, is_last))):
                return None
            total = self._sum(zeros() if gradient is None else gradient, requests)
            if all(each.is_last for each in requests):
                self._has_passed_last = True
                if self._overlap.is_safe:
                    self._is_open = False
                    self._reducer.hold(held=False)
            return total
        return gradient

    def _follow(self, number: int, *, possible: bool) -> None:
        """The others' losses have gradients for this member's rows, which only it can take further."""
        if not possible or self._backward_options is not None or number not in self._anchors:
            raise UsageError(_UNUSED)
        with torch.enable_grad():
            start = torch.stack([anchor for each, anchor in self._anchors.items() if each <= number]).sum()
        self._is_following = True
        try:
            with self.in_backward({}):
                self._reducer.backward(start, last_part=False, retain_graph=True)
        except RuntimeError as error:
            if "a second time" in str(error):  # its own backward pass has freed the graph
                raise UsageError(_UNUSED) from None
            raise

    def _stand_in(self, x: torch.Tensor) -> torch.Tensor:
        """Copies of this member's rows, with its own in their place: values that the user's code can take.

        Like the real thing it saves nothing for the backward pass, since activation checkpointing may run one of each.
        """
        batch_size, offset, (own,), *_ = self._workload
        rows = len(x)
        before, total = self._row_counts.get(rows) or (rows * offset // own, -(-rows * batch_size // own))
        if not rows:
            return torch.cat([x, x.new_zeros(total, *x.shape[1:])])
        copies = x.detach()[(torch.arange(total, device=x.device) - before) % rows]
        return torch.cat([copies[:before], x, copies[before + rows :]])


def _layout(tensor: torch.Tensor) -> list[Any]:
    return [dtype_name(tensor.dtype), list(tensor.shape)]


class _Sum(torch.autograd.Function):
    """Its gradient is the sum of the members' gradients, so it can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, sums: PartSums, number: int) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.sums, ctx.number, ctx.like = sums, number, (term.shape, term.dtype, term.device)
        return sums.sum_forward(term)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        shape, dtype, device = ctx.like
        total = ctx.sums.sum_gradient(ctx.number, gradients[0], lambda: torch.zeros(shape, dtype=dtype, device=device))
        return total, None, None


class _Anchor(torch.autograd.Function):
    """A start for a backward pass that brings no gradient of its own, not even zeros."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty((), device=tensor.device)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        return None
