"""The last few operations behind a loss, as its autograd graph has them. A node is a `grad_fn`."""
# ruff: noqa: SLF001

from collections.abc import Iterator
from typing import Any

SAME_VALUES = {"ToCopy", "Clone", "View", "UnsafeView", "Squeeze", "Unsqueeze", "Stack"}
LINEAR = SAME_VALUES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "MaskedFill", "Where", "Slice"}
_SIMPLE = LINEAR | {"Abs", "Pow", "Sqrt", "Exp", "Log", "Relu", "Softplus", "LogSoftmax", "Norm", "LinalgVectorNorm"}
_SIMPLE |= {"Clamp", "ClampMin", "Sigmoid", "Tanh"}
_ON_WEIGHTS = _SIMPLE | {"Select", "Unbind", "T", "Permute", "Transpose", "Cat", "MseLoss", "Mm"}


def kind_of(node: Any) -> str:
    return "" if node is None else str(node.name()).partition("Backward")[0].rpartition(":")[2]


def inputs_of(node: Any) -> list[Any]:
    """None stands for one that needs no gradient."""
    return [each for each, _ in node.next_functions]


def shape_of(node: Any) -> list[int]:
    return list(node._input_metadata[0].shape)


def is_number(node: Any) -> bool:
    """A scalar, perhaps given dimensions. One row's loss, or one selected element, is none."""
    if not shape_of(node):
        return True
    is_passed_on = set(shape_of(node)) == {1} and kind_of(node) in SAME_VALUES - {"Stack"} | {"Add", "Mul"}
    return is_passed_on and all(map(is_number, filter(None, inputs_of(node))))


def is_list_of_terms(node: Any) -> bool:
    """As `stack`, `cat` or `terms[i] = x` makes one."""
    inputs = list(filter(None, inputs_of(node)))
    if kind_of(node) == "CopySlices":
        return is_number(inputs[-1])
    return kind_of(node) == "Stack" or (kind_of(node) == "Cat" and all(map(is_number, inputs)))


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


def reduces_rows(node: Any, kind: str) -> bool:
    if kind_of(node) != kind:
        return False
    first = 0, 2**64 - len(shape_of(inputs_of(node)[0]))  # torch gives a negative one unsigned
    return any(each in first for each in getattr(node, "_saved_dim", (0,)))


def is_one_row(node: Any, rows: int) -> bool:
    """As `for row in x` or `x[i]` gives it."""
    if kind_of(node) not in ("Unbind", "Select") or node._saved_dim:
        return False
    return shape_of(inputs_of(node)[0])[0] == rows
