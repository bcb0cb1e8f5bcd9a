"""What a loss is a mean over, read from its autograd graph. A framework's user gives elf no weight."""
# ruff: noqa: SLF001

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_MEAN, _SUM = 1, 2  # torch's codes for a loss's reduction
_SAME_VALUES = {"ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Stack"}
_MASKS = {"Mul", "MaskedFill", "Where", "Index", "MaskedSelect", "NllLoss", "NllLoss2D"}
_MOST_NODES = 64


class Reduction(NamedTuple):
    """With neither, it is taken for a mean over samples."""

    denominator: float | torch.Tensor | None = None  # such as the targets that are not ignored, or their class weights
    is_sum: bool = False


class _Term(NamedTuple):
    node: Any
    divisor: Any = None
    is_scaled: bool = False  # by a factor, which may be one over a count


def reduction_of(node: Any) -> Reduction:
    """`node` is a `grad_fn`. Of a sum of terms, the first of torch's loss functions counts, or else the first term."""
    terms = list(_terms(_Term(node), iter(range(_MOST_NODES))))
    functions = [each for each in terms if getattr(each.node, "_saved_reduction", None) in (_MEAN, _SUM)]
    node, divisor, is_scaled = (functions or terms or [_Term(None)])[0]
    if functions and node._saved_reduction == _MEAN:
        return Reduction(node._saved_total_weight if "Nll" in _kind(node) else node._saved_target.numel())
    if functions:
        return Reduction(divisor, is_sum=divisor is None and not is_scaled)
    if _kind(node) == "Sum" and _kind(_source(node)) in _MASKS:
        return Reduction(divisor)
    if _kind(node) == "Mean" and _kind(_source(node)) in ("Index", "MaskedSelect"):
        return Reduction(getattr(node, "_saved_self_sym_numel", None))
    return Reduction()


def _terms(term: _Term, budget: Iterator[int]) -> Iterator[_Term]:
    if term.node is None or next(budget, None) is None:
        return
    kind, inputs = _kind(term.node), [each for each, _ in term.node.next_functions]
    is_linear = sum(each is not None for each in inputs) == 1
    if kind == "Div" and is_linear and inputs[0]:
        other = term.node._saved_other
        term = term._replace(divisor=other if term.divisor is None else term.divisor * other)
    elif kind == "Mul" and is_linear:
        term = term._replace(is_scaled=True)
    elif kind in ("Mean", "Sum") and (_kind(inputs[0]) == "Stack" or _is_scalar(inputs[0])):
        pass
    elif kind not in {"Add", "Sub", "Neg"} | _SAME_VALUES:
        yield term
        return
    for each in inputs:
        yield from _terms(term._replace(node=each), budget)


def _kind(node: Any) -> str:
    return "" if node is None else str(node.name()).partition("Backward")[0]


def _is_scalar(node: Any) -> bool:
    return len(node._input_metadata) == 1 and not node._input_metadata[0].shape


def _source(node: Any) -> Any:
    while _kind(node := node.next_functions[0][0]) in _SAME_VALUES:
        pass
    return node
