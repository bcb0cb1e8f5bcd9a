"""A sum over a batch's micro-batches whose rounding does not depend on who computed which.

The additions follow one fixed binary tree over the micro-batches' numbers. Each member adds up the whole subtrees that
lie within its share, at most 2 log2(M) of them, and every member then does the remaining additions.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import torch

from elf._comm.group import Group
from elf._comm.transfer import broadcast_value
from elf._sync.reducer import accumulate

Terms: TypeAlias = dict[Any, torch.Tensor]


class _Subtree(NamedTuple):
    start: int
    width: int
    terms: Terms


class OrderedSum:
    def __init__(self) -> None:
        self._subtrees: list[_Subtree] = []

    def add(self, number: int, terms: Terms) -> None:
        """Micro-batches come in order."""
        self._push(_Subtree(number, 1, {key: _canonical(term) for key, term in terms.items()}))

    def _push(self, right: _Subtree) -> None:
        stack = self._subtrees
        while stack and stack[-1].width == right.width and stack[-1].start % (2 * right.width) == 0:
            left = stack.pop()
            right = _Subtree(left.start, 2 * left.width, _merge(left.terms, right.terms))
        stack.append(right)

    def total(self, group: Group) -> Terms:
        own, self._subtrees = self._subtrees, []
        for root in range(group.size):
            for subtree in broadcast_value(group, own, root, "an ordered sum") if group.size > 1 else own:
                self._push(_Subtree(*subtree))
        return functools.reduce(_merge, [subtree.terms for subtree in self._subtrees], {})


def _merge(left: Terms, right: Terms) -> Terms:
    for key, term in right.items():
        left[key] = _canonical(accumulate(left[key], term)) if key in left else term
    return left


def _canonical(term: torch.Tensor) -> torch.Tensor:
    """As it would be after a trip to another member. Later reductions round by where a tensor lies in memory."""
    if term.is_sparse:
        return term.coalesce()
    return term.clone() if term.storage_offset() else term
