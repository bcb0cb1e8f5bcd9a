"""Samples as bytes. A pickle from another member may name only arrays, and the classes of this member's own samples."""

import collections
import copy
import copyreg
import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch

from elf._base.tensors import as_bytes, dense, dtype_name, is_plain

_LEARNED_FROM = 8  # samples at a time


def dump(value: Any, file: IO[bytes], reduce: Callable[[torch.Tensor], Any] | None = None) -> None:
    pickler = pickle.Pickler(file, protocol=5)
    pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: reduce or reduce_tensor}
    pickler.dump(value)


def dumps(value: Any) -> bytes:
    dump(value, file := io.BytesIO())
    return file.getvalue()


def copied(samples: list[Any]) -> list[Any]:
    with suppress(Exception):  # it is several times faster, but cannot take a class that a function has defined
        return list(pickle.loads(dumps(samples)))
    with suppress(Exception):
        return copy.deepcopy(samples)
    return samples


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """Torch's own way is slow, and takes along all of the memory that a tensor is a view of."""
    if not is_plain(tensor) or tensor.requires_grad:
        return tensor.__reduce_ex__(5)
    tensor = dense(tensor)
    memory = pickle.PickleBuffer(as_bytes(tensor).cpu().numpy().data)
    return _rebuild_tensor, (memory, dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_cuda)


def _rebuild_tensor(memory: bytearray, dtype: str, shape: Any, strides: Any, is_cuda: bool) -> torch.Tensor:
    kind = vars(torch)[dtype]
    flat = torch.frombuffer(memory, dtype=kind) if memory else torch.empty(0, dtype=kind)
    return (flat.cuda() if is_cuda else flat).as_strided(shape, strides)


class KnownClasses:
    def __init__(self) -> None:
        arrays = [np.zeros(1), np.zeros(4)[::2], np.array([None]), np.int64(0), torch.zeros(1), torch.Size()]
        self._known = _names_in([*arrays, collections.OrderedDict(), 1j, range(0)])

    def learn(self, samples: Any) -> None:
        with suppress(Exception):  # what cannot be pickled is not sent either
            found = _names_in(samples[:_LEARNED_FROM])
            self._known |= {name: each for name, each in found.items() if isinstance(each, type)}

    def loads(self, data: bytes) -> Any:
        known = self._known

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if (module, name) not in known:
                    raise pickle.UnpicklingError(f"{module}.{name} is not in this worker's own samples")
                return known[module, name]

        return Unpickler(io.BytesIO(data)).load()


def _names_in(value: Any) -> dict[tuple[str, str], Any]:
    found = {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found[module, name] = super().find_class(module, name)
            return found[module, name]

    Unpickler(io.BytesIO(dumps(value))).load()
    return found
