"""Plain values and tensors, to and from a JSON skeleton and a flat list of tensors. Decoding runs no code.

This is the layout of checkpoint format 1, so it cannot follow torch's pytree, whose specs may change with torch and
leave out sets, arrays and a state_dict's metadata.

The skeleton's `tree` has plain kinds only. If classes were asked for and there are any, `typed` is that tree with them.
Of a `DTensor` the list has this process's shard, and the skeleton's `layouts` say how that is cut.
"""

import json
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from elf._base.shards import Layout, as_dtensor, is_sharded, layout_of, local
from elf._base.subclasses import ClassInfo, class_info, restore_class
from elf._base.tensors import as_bytes, dense, dtype_name, is_plain
from elf_proto._errors import UsageError

Path = tuple[Any, ...]

_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
_BINARY = {"bytes": bytes, "bytearray": bytearray}
_LENGTH = struct.Struct("<Q")


class Encoded(NamedTuple):
    """The tensors share memory with the value's own, where those are dense."""

    skeleton: bytes
    tensors: list[torch.Tensor]

    def copy(self) -> "Encoded":
        """A snapshot in the CPU's memory."""
        return Encoded(self.skeleton, [tensor.to("cpu", copy=True) for tensor in self.tensors])


def encode(value: Any, name: str = "the value", *, with_classes: bool = False, with_shards: bool = False) -> Encoded:
    encoder = (_TypedEncoder if with_classes else _Encoder)(name, with_shards=with_shards)
    try:
        tree = encoder.encode(value, ())
        trees = {"tree": _untyped(tree), "typed": tree} if encoder.typed_objects else {"tree": tree}
        trees |= {"layouts": encoder.layouts} if encoder.layouts else {}
        return Encoded(json.dumps(trees | {"tensors": encoder.specs}).encode(), encoder.tensors)
    except RecursionError:
        raise UsageError(f"{name} contains itself, or is nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{name} cannot be written: {error}") from None


def allocate(
    skeleton: bytes, device: torch.device, reuse: Mapping[str, torch.Tensor] | None = None
) -> list[torch.Tensor]:
    """Room for a skeleton's tensors. One in `reuse`, under the same path and with the same layout, stands in."""
    tensors = []
    for path, name, shape, strides, on_gpu in json.loads(skeleton)["tensors"]:
        dtype, own = _dtype(name), (reuse or {}).get(path)
        if own is None or (own.dtype, list(own.shape), list(own.stride())) != (dtype, shape, strides):
            own = torch.empty_strided(shape, strides, dtype=dtype, device=device if on_gpu else "cpu")
        tensors.append(own)
    return tensors


def by_path(encoded: Encoded) -> dict[str, torch.Tensor]:
    specs = json.loads(encoded.skeleton)["tensors"]
    return {spec[0]: tensor for spec, tensor in zip(specs, encoded.tensors, strict=True)}


def layouts(encoded: Encoded) -> dict[int, Layout]:
    """Of the tensors that are shards, by their place in the list."""
    return {int(index): Layout(*each) for index, each in json.loads(encoded.skeleton).get("layouts", {}).items()}


def typed_objects(value: Any) -> dict[str, Any]:
    """What in `value` is more than its plain kind, by path."""
    encoder = _TypedEncoder("the value", with_shards=True)
    encoder.encode(value, ())
    return encoder.typed_objects


def decode(encoded: Encoded, own: Mapping[str, Any] | None = None, mesh: Any = None) -> Any:
    """Given this process's `own` typed objects, values get their classes back; and given a `mesh`, shards do."""
    trees, tensors = json.loads(encoded.skeleton), list(encoded.tensors)
    for index, layout in layouts(encoded).items() if mesh else ():
        tensors[index] = as_dtensor(tensors[index], layout, mesh)
    return _decode(trees["tree" if own is None or "typed" not in trees else "typed"], tensors, own or {})


def fill(encoded: Encoded, device: torch.device, reuse: Mapping[str, torch.Tensor] | None = None) -> Any:
    return decode(copy_into(encoded, device, reuse))


def copy_into(encoded: Encoded, device: torch.device, reuse: Mapping[str, torch.Tensor] | None = None) -> Encoded:
    """A snapshot in memory of its own, with what came from a GPU on `device`."""
    tensors = allocate(encoded.skeleton, device, reuse)
    for target, source in zip(tensors, encoded.tensors, strict=True):
        target.copy_(source)
    return Encoded(encoded.skeleton, tensors)


def dumps(value: Any, name: str = "the value") -> bytes:
    skeleton, tensors = encode(value, name)
    return b"".join([_LENGTH.pack(len(skeleton)), skeleton, *(as_bytes(t).cpu().numpy().tobytes() for t in tensors)])


def loads(data: bytes, device: torch.device) -> Any:
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    skeleton = data[_LENGTH.size : start]
    tensors = allocate(skeleton, device)
    for tensor in tensors:
        as_bytes(tensor).copy_(torch.from_numpy(np.frombuffer(data, np.uint8, tensor.nbytes, start).copy()))
        start += tensor.nbytes
    return decode(Encoded(skeleton, tensors))


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a tensor type")
    return dtype


class _Encoder:
    """Lists and scalars stand for themselves. Any other value is a one-entry object, whose key is its kind."""

    def __init__(self, name: str, *, with_shards: bool) -> None:
        self.tensors: list[torch.Tensor] = []
        self.specs: list[Any] = []
        self.typed_objects: dict[str, Any] = {}
        self.layouts: dict[int, Layout] = {}
        self._name, self._with_shards = name, with_shards
        self._seen: dict[Any, int] = {}

    def encode(self, value: Any, path: Path) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
            if np.ma.is_masked(value):
                self._refuse(value, path)
            array = np.asarray(value, order="C")
            tensor = self._tensor(torch.from_numpy(np.require(array.reshape(-1).view(np.uint8), None, "W")), path)
            return {"numpy": [array.dtype.str, list(array.shape) if isinstance(value, np.ndarray) else None, tensor]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor) and is_plain(value):
            return {"tensor": self._tensor(dense(value), path)}
        if self._with_shards and is_sharded(value):
            self.layouts[index := self._tensor(dense(local(value)), path)] = layout_of(value, self._where(path))
            return {"tensor": index}
        if isinstance(value, torch.Tensor) and value.is_sparse:
            value = value.coalesce()
            return {"sparse": self.encode([value.indices(), value.values(), list(value.shape)], path)}
        if isinstance(value, Mapping):
            kind = next((name for name, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
            items = [[self.encode(key, path), self.encode(item, (*path, key))] for key, item in value.items()]
            # A module's state_dict says in `_metadata` which version of each layer wrote it.
            return {kind: [items, self.encode(getattr(value, "_metadata", None), path)]}
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            return next(({name: items} for name, kind in _SEQUENCES.items() if isinstance(value, kind)), items)
        if isinstance(value, bytes | bytearray):
            kind = "bytes" if isinstance(value, bytes) else "bytearray"
            return {kind: self.encode(np.frombuffer(value, np.uint8), path)}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        return self._refuse(value, path)

    def _where(self, path: Path) -> str:
        return self._name + "".join(f"[{key!r}]" for key in path)

    def _refuse(self, value: Any, path: Path) -> NoReturn:
        raise UsageError(
            f"{self._where(path)} is a {type(value).__name__}, which elf cannot send or save: "
            "use numbers, strings, bytes, arrays, tensors and plain containers of those"
        )

    def _tensor(self, tensor: torch.Tensor, path: Path) -> int:
        # Tied weights are one tensor under two names, and travel once.
        identity = (tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride())
        if identity not in self._seen or not tensor.numel():  # empty ones all have the same address
            self._seen[identity] = len(self.tensors)
            self.tensors.append(tensor)
            self.specs.append([repr(path), dtype_name(tensor.dtype), tensor.shape, tensor.stride(), tensor.is_cuda])
        return self._seen[identity]


class _TypedEncoder(_Encoder):
    def encode(self, value: Any, path: Path) -> Any:
        node = super().encode(value, path)
        if isinstance(value, np.generic) or is_sharded(value) or (info := class_info(value)) is None:
            return node
        attributes = {} if isinstance(value, Enum) else getattr(value, "__dict__", {})
        try:
            encoded = None if attributes is value else self.encode(attributes, (*path, "__dict__"))
        except UsageError:
            attributes, encoded = {}, self.encode({}, path)
        if isinstance(value, Mapping) and not (attributes or isinstance(value, dict)):
            return node  # its class keeps the items where they cannot be put back
        self.typed_objects[repr(path)] = value
        return {"typed": [node, list(info), encoded, repr(path)]}


def _untyped(node: Any) -> Any:
    if isinstance(node, list):
        return [_untyped(item) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    return _untyped(content[0]) if kind == "typed" else {kind: _untyped(content)}


def _decode(node: Any, tensors: Sequence[torch.Tensor], own: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors, own) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, content),) = node.items()
    content = _decode(content, tensors, own)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](content)
    if kind in _BINARY:
        return _BINARY[kind](content.data)
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(content[0]))
        if content[1] is not None and kind == "OrderedDict":
            mapping._metadata = content[1]
        return mapping
    match kind, content:
        case "tensor", index:
            return tensors[index]
        case "typed", [plain, info, attributes, path]:
            return restore_class(plain, ClassInfo(*info), attributes, own.get(path))
        case "numpy", [dtype, shape, index]:
            array = np.frombuffer(tensors[index].numpy(), dtype)
            return array[0] if shape is None else array.reshape(shape)
        case "sparse", [indices, values, shape]:
            return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=True)
        case "deque", [items, limit]:
            return deque(items, limit)
        case "complex", [real, imaginary]:
            return complex(real, imaginary)
        case "dtype", name:
            return _dtype(name)
        case "device", name:
            return torch.device(name)
    raise ValueError(f"{kind!r} is not a kind of value")
