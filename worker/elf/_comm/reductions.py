"""Allreduce for every type and operation, on back ends that have only some of each."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.distributed import ReduceOp

from elf._comm.arrays import Array, Operand, assign, fits_control_channel
from elf._comm.group import Group
from elf_proto._errors import CollectiveError, UsageError

ReduceFunction: TypeAlias = Callable[[Any, Any], Any]

_NATIVE = {
    "sum": ReduceOp.SUM,
    "prod": ReduceOp.PRODUCT,
    "min": ReduceOp.MIN,
    "max": ReduceOp.MAX,
    "band": ReduceOp.BAND,
    "bor": ReduceOp.BOR,
    "bxor": ReduceOp.BXOR,
}
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
_BITWISE: dict[str, ReduceFunction] = {"band": operator.iand, "bor": operator.ior, "bxor": operator.ixor}
_ON_BOOL = {"sum": "max", "prod": "min"}  # as in NumPy
# Unsigned sums and products wrap round just as signed ones do.
_SIGNED = {"uint16": "int16", "uint32": "int32", "uint64": "int64", "bool": "uint8"}
_AS_THEY_ARE = {"uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
_REAL_IN_NUMPY = {*_AS_THEY_ARE, *_SIGNED, "int16"} - {"bfloat16"}


def allreduce(group: Group, x: Array, op: str | ReduceFunction, label: str = "") -> None:
    operand = Operand(x, group.device, "the array", written=True)
    name = _operation(op, operand.dtype)
    call = f"allreduce({label}{operand}, {name})"
    if name in _UFUNCS and operand.dtype in _REAL_IN_NUMPY and fits_control_channel(operand.bytes, group.size):
        _reduce_everywhere(group, call, operand, _UFUNCS[name])
        return
    # The back ends' min and max drop a NaN or keep it, depending on which rank has it.
    has_nan = name in ("min", "max") and _may_have_nan(x)
    nans = group.exchange(call, b"1" if has_nan else b"")
    if group.size == 1 or not operand.bytes.numel():
        return
    if callable(op):
        _fold(group, operand.bytes, lambda total: _apply(group, op, operand, total))
    elif op in _BITWISE and group.device.type == "cuda":
        _fold(group, operand.bytes, lambda total: _BITWISE[op](operand.bytes, total))
    elif op in _BITWISE:
        group.allreduce(operand.bytes, _NATIVE[op])
    elif any(nans) or not hasattr(torch, operand.dtype) or (operand.dtype.startswith("complex") and op != "sum"):
        _fold(group, operand.bytes, lambda total: _apply(group, _elementwise(op, x), operand, total))
    else:
        _reduce_natively(group, operand, _ON_BOOL.get(op, op) if operand.dtype == "bool" else op)
    operand.write_back()


def _operation(op: str | ReduceFunction, dtype: str) -> str:
    if callable(op):
        return "a function"
    if not isinstance(op, str) or op not in _NATIVE:
        raise UsageError(f"op must be a function or one of {', '.join(_NATIVE)}, not {op!r}")
    if (op in _BITWISE and "int" not in dtype and dtype != "bool") or (op in ("min", "max") and "complex" in dtype):
        raise UsageError(f"{op} is not defined for {dtype}")
    return op


def _reduce_everywhere(group: Group, call: str, operand: Operand, ufunc: np.ufunc) -> None:
    """Every member gets all the arrays, and does the same arithmetic on them."""
    own = operand.bytes.numpy().view(operand.dtype)
    rows = np.frombuffer(b"".join(group.exchange(call, own.tobytes())), own.dtype).reshape(group.size, -1)
    with np.errstate(all="ignore"):
        ufunc.reduce(rows, axis=0, dtype=own.dtype, out=own)
    operand.write_back()


def _may_have_nan(x: Array) -> bool:
    if isinstance(x, torch.Tensor):
        return x.is_floating_point() and x.numel() > 0 and math.isnan(_widen(x.detach()).max())
    return x.dtype.kind == "f" and x.size > 0 and math.isnan(x.max())


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a type that the back ends can reduce."""
    if tensor.dtype == torch.int16:
        return tensor.int()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _reduce_natively(group: Group, operand: Operand, op: str) -> None:
    tensor = operand.bytes.view(getattr(torch, _SIGNED.get(operand.dtype, operand.dtype)))
    if operand.dtype in _AS_THEY_ARE or tensor.is_complex():
        group.allreduce(torch.view_as_real(tensor) if tensor.is_complex() else tensor, _NATIVE[op])
        return
    # Flipping the top bit makes signed order the unsigned one.
    flip = torch.iinfo(tensor.dtype).min if operand.dtype.startswith("uint") and op in ("min", "max") else 0
    wide = _widen(tensor ^ flip if flip else tensor)
    group.allreduce(wide, _NATIVE[op])
    tensor.copy_(wide ^ flip if flip else wide)


def _elementwise(op: str, x: Array) -> ReduceFunction:
    if isinstance(x, torch.Tensor):
        return lambda a, b: getattr(torch, _UFUNCS[op].__name__)(_widen(a), _widen(b))
    return _UFUNCS[op]


def _fold(group: Group, own: torch.Tensor, combine: Callable[[torch.Tensor], object]) -> None:
    """Passes a running total up the ranks, and the result back to all. `combine(total)` leaves the next in `own`."""
    if group.rank > 0:
        total = torch.empty_like(own)
        group.receive([total], group.rank - 1)
        combine(total)
        del total
    if group.rank < group.size - 1:
        group.send([own], group.rank + 1)
    group.broadcast(own, group.size - 1)


def _apply(group: Group, reducer: ReduceFunction, operand: Operand, total: torch.Tensor) -> None:
    own = operand.wrap(operand.bytes)
    try:
        result = reducer(operand.wrap(total), own)
        if result is None or tuple(np.shape(result)) != operand.shape:
            raise ValueError(f"it must return an array of shape {list(operand.shape)}")
        assign(own, result if isinstance(result, torch.Tensor) else np.asarray(result))
    except Exception as error:
        with suppress(CollectiveError):
            group.fail(f"the reducer failed on rank {group.rank}: {error!r:.500}")
        raise CollectiveError(group.error) from error
    operand.bytes.copy_(Operand(own, group.device, "the result", written=False).bytes)  # if `own` is on another device
