"""The last few operations behind a loss, as its autograd graph has them. A node is a `grad_fn`."""
# ruff: noqa: SLF001

from collections.abc import Iterator
from typing import Any

SAME_VALUES = {"ToCopy", "Clone", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Stack"}
LINEAR = SAME_VALUES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "MaskedFill", "Where", "Slice"}
_SIMPLE = LINEAR | {"Abs", "Pow", "Sqrt", "Exp", "Log", "Relu", "Softplus", "LogSoftmax", "Norm", "LinalgVectorNorm"}
_ON_WEIGHTS = _SIMPLE | {"T", "Permute", "Transpose", "Cat", "MseLoss", "Mm"}


def kind_of(node: Any) -> str:
    return "" if node is None else str(node.name()).partition("Backward")[0]


def inputs_of(node: Any) -> list[Any]:
    """None stands for one that needs no gradient."""
    return [each for each, _ in node.next_functions]


def is_scalar(node: Any) -> bool:
    return len(node._input_metadata) == 1 and not node._input_metadata[0].shape


def behind(node: Any) -> Iterator[Any]:
    """Along the first inputs, up to the first that is more than simple arithmetic, such as a layer."""
    while node := next(filter(None, inputs_of(node)), None):
        yield node
        if kind_of(node) not in _SIMPLE:
            return


def is_of_weights_alone(node: Any) -> bool:
    """As a penalty is, which every part gets alike. Data comes in by a layer, or by a product with a matrix."""
    waiting, seen = [node], set()
    while waiting:
        if (node := waiting.pop()) in seen or hasattr(node, "variable"):
            continue
        seen.add(node)
        inputs = inputs_of(node)
        if kind_of(node) not in _ON_WEIGHTS or (kind_of(node) == "Mm" and None in inputs):
            return False
        waiting += filter(None, inputs)
    return True


def reduces_rows(node: Any, *kinds: str) -> bool:
    return kind_of(node) in kinds and 0 in getattr(node, "_saved_dim", (0,))


def is_one_row(node: Any, rows: int) -> bool:
    """As `for row in x` or `x[i]` gives it."""
    if kind_of(node) == "Unbind":
        return node._saved_dim == 0 and len(node._input_metadata) == rows
    return bool(kind_of(node) == "Select" and node._saved_dim == 0 and node._saved_self_sym_sizes[0] == rows)
