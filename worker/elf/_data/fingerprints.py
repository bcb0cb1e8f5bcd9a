"""Fingerprints of a few samples, by which workers find out that their data differ."""

import dataclasses
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from elf._data.loader import Loader, Request
from elf_proto import elf_pb2 as pb

SAMPLES = 8
_LOADS = 3  # of each
_FIELDS = 8  # of each


def fingerprint_samples(loader: Loader, requests: Sequence[Request]) -> list[pb.Trait]:
    """Each request is for one sample. A field that differs between two loads of any sample is left out of all."""
    loads = [request for request in requests for _ in range(_LOADS)]
    seen: dict[str, dict[int, list[pb.Trait]]] = defaultdict(lambda: defaultdict(list))
    for place, request in enumerate(loads):
        (index,) = request.indices
        with suppress(Exception):  # a bad sample is its step's to report, and some collate_fn needs more than one
            fields = list(_fields(loader.load(request, iter(loads[place + 1 :]))))
            for path, value in fields[:_FIELDS]:
                seen[path][index].append(fingerprint(f"the sample at index {index}{path and f', in {path},'}", value))
    steady = [samples for samples in seen.values() if all(each.count(each[0]) == _LOADS for each in samples.values())]
    return [traits[0] for samples in steady for traits in samples.values()][: SAMPLES * _FIELDS]


def _fields(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    children = _children(value)
    if children is None or (len(children) > _FIELDS and not isinstance(value, Mapping)):
        yield path, value
    else:
        for key, child in children:
            yield from _fields(child, f"{path}[{key!r}]")


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list) and len(value) > _FIELDS and set(map(type, value)) in ({int}, {float}):
        value = np.asarray(value)  # such as tokens, which would take long one by one
    if (children := _children(value)) is None:
        yield value
    for _, child in children or ():
        yield from leaves(child)


def fingerprint(name: str, value: Any) -> pb.Trait:
    """Whole numbers and text count exactly. Other numbers count up to rounding, by their length and one projection."""
    exact, inexact = 0, [np.zeros(0)]
    for leaf in leaves(value):
        array = _as_array(leaf)
        is_inexact = array.dtype.kind in "fc"
        exact = zlib.crc32(str(array.shape).encode() + (b"" if is_inexact else array.tobytes()), exact)
        if is_inexact:
            inexact += [array.real.ravel(), array.imag.ravel()] if array.dtype.kind == "c" else [array.ravel()]
    numbers = np.nan_to_num(np.concatenate(inexact), nan=0, posinf=0, neginf=0).clip(-1e100, 1e100)
    projections = [np.linalg.norm(numbers), numbers @ np.cos(np.arange(len(numbers)) * 1.0)] if len(numbers) else []
    return pb.Trait(name=name, value=f"{exact:08x} by fingerprint", numbers=map(float, projections))


def _as_array(leaf: Any) -> np.ndarray:
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().cpu().to_dense()
        return np.asarray(leaf.double() if leaf.is_floating_point() else leaf)
    if isinstance(leaf, str | os.PathLike):
        text = str(leaf)  # hosts may mount the same files in different places
        leaf = (os.path.basename(text) if os.path.isabs(text) and "\n" not in text else text).encode(errors="replace")
    if isinstance(leaf, bytes):
        return np.frombuffer(leaf, np.uint8)
    has_numbers = isinstance(leaf, int | float | complex) or hasattr(leaf, "__array_interface__")
    return array if has_numbers and not (array := np.asarray(leaf)).dtype.hasobject else np.zeros(0, np.uint8)
