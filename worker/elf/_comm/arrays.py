"""A user's tensor or NumPy array, as the plain bytes that a group can move."""

import math
from typing import Any, TypeAlias

import numpy as np
import torch

from elf._base.tensors import as_bytes, dtype_name, is_plain
from elf_proto._errors import UsageError

Array: TypeAlias = torch.Tensor | np.ndarray[Any, Any]

_SMALL_BYTES = 16 << 10


class Operand:
    """`bytes` is in row-major order on `device`. It is the array's own memory where that is possible."""

    def __init__(self, array: Array, device: torch.device, name: str, *, written: bool) -> None:
        check(array, name, written=written)
        self.array = array
        self.shape = tuple(array.shape)
        self.dtype = _type_of(array)
        if isinstance(array, torch.Tensor):
            plain = array.detach().resolve_conj().resolve_neg().contiguous()
            own, aliased = as_bytes(plain), plain.data_ptr() == array.data_ptr()
        else:
            native = _plain(array)
            own, aliased = as_bytes(torch.from_numpy(native.reshape(-1).view(np.uint8))), native is array
        self._aliased = aliased and own.device == device
        self.bytes = own.to(device)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.array.itemsize

    def wrap(self, data: torch.Tensor) -> Array:
        """The bytes `data` as an array like the user's, without a copy if they are on the same device."""
        if isinstance(self.array, torch.Tensor):
            return data.to(self.array.device).view(self.array.dtype).view(self.shape)
        return np.frombuffer(data.cpu().numpy(), self.dtype).reshape(self.shape)

    def write_back(self) -> None:
        if not self._aliased:
            assign(self.array, self.wrap(self.bytes))


def describe(array: Array) -> str:
    """Its type and shape, such as float32[2, 3], in the same words for torch and NumPy."""
    return f"{_type_of(array)}{list(array.shape)}"


def fits_control_channel(tensor: torch.Tensor, members: int) -> bool:
    """Whether all members' tensors are better sent with the check before a collective than by the back end."""
    return tensor.is_cpu and 0 < tensor.nbytes * members <= _SMALL_BYTES


def check(array: object, name: str, *, written: bool) -> None:
    if isinstance(array, torch.Tensor):
        if not is_plain(array):
            raise UsageError(f"{name} must be a dense tensor")
        strides, writable = array.stride(), True
    elif isinstance(array, np.ndarray):
        if array.dtype.kind not in "biufc":
            raise UsageError(f"{name} must hold numbers or booleans, not {array.dtype}")
        strides, writable = array.strides, array.flags.writeable
    else:
        raise UsageError(f"{name} must be a tensor or a NumPy array, not a {type(array).__name__}")
    if written and not writable:
        raise UsageError(f"{name} is read-only")
    if written and 0 in strides and 0 not in array.shape:
        shared = [size for size, stride in zip(array.shape, strides, strict=True) if not stride]
        if max(shared) > 1:
            raise UsageError(f"{name} is read-only in effect: several of its elements share their memory")


def assign(target: Array, source: Array) -> None:
    if isinstance(target, torch.Tensor):
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(source if isinstance(source, torch.Tensor) else torch.from_numpy(_plain(source)))
    else:
        target[...] = source.numpy(force=True) if isinstance(source, torch.Tensor) else source


def _type_of(array: Array) -> str:
    return dtype_name(array.dtype) if isinstance(array, torch.Tensor) else array.dtype.name


def _plain(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """`array` itself if torch can share its memory, or else a copy."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "ALIGNED", "WRITEABLE", "ENSUREARRAY"])
