"""What a loss is a mean over, read from its autograd graph. A framework's user gives elf no weight."""
# ruff: noqa: SLF001

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from elf._frameworks import graphs
from elf._frameworks.graphs import behind, inputs_of, kind_of

_MEAN, _SUM = 1, 2  # torch's codes for a loss's reduction
_MOST_NODES = 10_000
_SELECTIONS = "Index", "MaskedSelect"

Count = float | torch.Tensor | None  # such as the targets that are not ignored, or their weights. None: the samples


class Reduction(NamedTuple):
    denominator: Count = None
    is_sum: bool = False
    of_other_terms: Sequence[Count] = ()
    has_penalty: bool = False  # a term of the weights alone
    doubt: str = ""


class _Term(NamedTuple):
    node: Any
    divisor: Any = None
    is_scaled: bool = False  # by a factor, which may be one over a count
    is_in_mean: bool = False  # of several terms
    is_total: bool = False  # over the part's samples, before any factor or divisor
    elements: Count = None  # that it is a mean over, otherwise

    def divided_by(self, divisor: Any) -> "_Term":
        return self._replace(divisor=divisor if self.divisor is None else self.divisor * divisor)

    @property
    def denominator(self) -> Count:
        return self.divisor if self.is_total else self.elements


def reduction_of(node: Any, samples: int) -> Reduction:
    """`node` is a part's `grad_fn`. Of several terms, the first of torch's loss functions counts, or else the first."""
    found = list(_terms(node))
    of_data = [each for each in found if not graphs.is_of_weights_alone(each.node)] or found
    rows = [row for each in of_data for row in list(behind(each.node))[-1:] if graphs.is_one_row(row, samples)]
    # One head's or one time step's output has all samples still.
    may_be_heads = samples > 1 and any(graphs.shape_of(each)[:1] == [samples] for each in rows)
    is_loop = len(rows) >= samples and not may_be_heads
    terms = [_read(each, samples, is_loop=is_loop) for each in sorted(of_data, key=lambda each: not _code(each.node))]
    undivided = [each for each in terms if each.is_total and each.divisor is None]
    if not terms:
        return Reduction()
    has_penalty = len(terms) < len(found)
    plain = [each for each in undivided if not each.is_scaled]
    if plain and (len(undivided) == len(terms) or (plain[0] is terms[0] and _code(terms[0].node))):
        is_mixed = has_penalty or not all(each.is_total for each in terms)
        return Reduction(is_sum=True, doubt="adds a penalty or a mean to a sum, which each part then counts" * is_mixed)
    first, *others = (each.denominator for each in terms)
    doubt = "has a sum that is not divided by a count, and elf takes it for a mean" * bool(undivided)
    if may_be_heads and len(rows) >= samples:
        doubt = "has a term for each row of a square tensor, and elf takes those for heads, not samples"
    return Reduction(first, of_other_terms=others, has_penalty=has_penalty, doubt=doubt)


def _terms(root: Any) -> Iterator[_Term]:
    """From left to right."""
    waiting = [_Term(root)] if root else []
    for _ in range(_MOST_NODES):
        if not waiting:
            return
        term = waiting.pop()
        if (inner := _inner_terms(term)) is None:
            yield term
        waiting += reversed(inner or ())


def _inner_terms(term: _Term) -> list[_Term] | None:
    """None unless it adds or scales others."""
    kind, inputs = kind_of(term.node), inputs_of(term.node)
    used = list(filter(None, inputs))
    if kind == "Div" and inputs[0] and len(used) == 1:
        term = term.divided_by(term.node._saved_other)
    elif kind in ("Mul", "Div"):
        used = used if len(used) == 1 else [each for each in used if not graphs.is_of_weights_alone(each)]
        if len(used) != 1 or (kind == "Div" and used[0] is not inputs[0]):
            return None
        term = term._replace(is_scaled=True)
    elif kind in ("Mean", "Sum") and graphs.is_list_of_terms(inputs[0]):
        term = term._replace(is_in_mean=term.is_in_mean or kind == "Mean")
    elif kind in ("Mean", "Sum") and graphs.is_number(inputs[0]):
        pass
    elif kind == "Mean" and kind_of(inputs[0]) == "Expand" and graphs.is_number(inputs_of(inputs[0])[0]):
        used = inputs_of(inputs[0])
    elif kind == "Add" and (unsmoothed := _without_smoothing(inputs)):
        used = [unsmoothed]
    elif kind not in {"Add", "Sub", "Neg", "Cat", "CopySlices"} | graphs.SAME_VALUES:
        return None
    return [term._replace(node=each) for each in used]


def _without_smoothing(inputs: Sequence[Any]) -> Any:
    """`label_smoothing` makes two terms of the same log-probabilities, and reduces both alike."""
    if [kind_of(each) for each in inputs] == ["Mul", "Mul"] and "Nll" in kind_of(loss := inputs_of(inputs[0])[0]):
        return loss if inputs_of(loss)[0] in behind(inputs[1]) else None
    return None


def _code(node: Any) -> int:
    return int(getattr(node, "_saved_reduction", 0))


def _read(term: _Term, samples: int, *, is_loop: bool) -> _Term:
    node, kind = term.node, kind_of(term.node)
    chain = list(behind(node))
    if is_loop and chain and graphs.is_one_row(chain[-1], samples):
        return term._replace(is_total=not term.is_in_mean)
    if _code(node) == _MEAN:
        return term._replace(elements=node._saved_total_weight if "Nll" in kind else node._saved_target.numel())
    if _code(node) == _SUM:
        return term._replace(is_total=True)
    if kind not in ("Mean", "Sum") or any(graphs.reduces_rows(each, "Mean") for each in chain):
        return term
    is_selection = kind_of(chain[-1]) in _SELECTIONS
    if kind == "Mean":
        is_counted = is_selection and not any(graphs.reduces_rows(each, "Sum") for each in chain)
        return term._replace(elements=getattr(node, "_saved_self_sym_numel", None) if is_counted else None)
    has_rows = graphs.shape_of(chain[0])[:1] == [samples] and not any(kind_of(each) == "Mean" for each in chain)
    is_sure = (
        (has_rows and not is_selection) or hasattr(chain[0], "_saved_reduction") or kind_of(chain[-1]) == "LogSoftmax"
    )
    return _with_inner_factors(term._replace(is_total=True, is_scaled=term.is_scaled or not is_sure), chain)


def _with_inner_factors(term: _Term, chain: Sequence[Any]) -> _Term:
    """Those applied before its sum. What multiplies log-probabilities is a target, as in `kl_div`."""
    linear = list(itertools.takewhile(lambda each: kind_of(each) in graphs.LINEAR, chain))
    has_targets = [kind_of(each) for each in chain[len(linear) :][:1]] == ["LogSoftmax"]
    for node in linear:
        if kind_of(node) == "Div" and not any(inputs_of(node)[1:]) and not torch.as_tensor(node._saved_other).dim():
            term = term.divided_by(node._saved_other)
        elif kind_of(node) == "Div" or (kind_of(node) == "Mul" and not has_targets):
            term = term._replace(is_scaled=True)
    return term
