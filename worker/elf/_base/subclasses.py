"""Gives a decoded value its class back, such as a namedtuple's or a defaultdict's, without importing or running code.

A class is looked up among those that this process has already defined. If it is not there, the value stays plain.
"""

import builtins
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

_BASES = (
    torch.Tensor,
    Counter,
    OrderedDict,
    dict,
    Mapping,
    list,
    tuple,
    set,
    frozenset,
    deque,
    str,
    bytes,
    bool,
    int,
    float,
)
_FACTORIES = ("list", "dict", "set", "int", "float", "str", "bool", "tuple")


class ClassInfo(NamedTuple):
    module: str
    name: str
    detail: Any  # a namedtuple's fields, the name of a defaultdict's factory, or a tensor's `requires_grad`


def class_info(value: Any) -> ClassInfo | None:
    """None if its plain kind says all."""
    kind = type(value)
    detail: Any = None
    if isinstance(value, torch.Tensor):
        detail = value.requires_grad and value.is_leaf
    elif isinstance(value, defaultdict):
        detail = next((name for name in _FACTORIES if value.default_factory is getattr(builtins, name)), None)
    elif isinstance(value, tuple):
        detail = list(getattr(value, "_fields", ()))
    if (kind in _BASES and not detail) or not isinstance(value, _BASES):
        return None
    return ClassInfo(kind.__module__, kind.__qualname__, detail)


def restore_class(plain: Any, info: ClassInfo, attributes: Mapping[str, Any] | None, own: Any) -> Any:
    """`own` is what this process has in that place, if anything. `attributes` is None if they are the items."""
    if isinstance(plain, torch.Tensor):
        return _restore_tensor(plain, info, attributes or {}, own)
    base: Any = next(base for base in _BASES if isinstance(plain, base))
    kind = _find(info, Mapping if base is dict else base, own)
    if kind is None:
        return namedtuple("Record", info.detail, rename=True)(*plain) if base is tuple and info.detail else plain
    if issubclass(kind, Enum):
        return kind(plain)
    value = _fill(kind, base, plain)
    if isinstance(value, defaultdict):
        own_factory = own.default_factory if isinstance(own, defaultdict) else None
        value.default_factory = getattr(builtins, info.detail) if info.detail in _FACTORIES else own_factory
    if attributes is None:
        value.__dict__ = value
    elif attributes:
        vars(value).update(attributes)
    return value


def _fill(kind: Any, base: Any, plain: Any) -> Any:
    if not issubclass(kind, base):  # a Mapping that keeps its items in an attribute
        return object.__new__(kind)
    if issubclass(kind, dict):
        base = OrderedDict if issubclass(kind, OrderedDict) else dict
        value = (defaultdict if issubclass(kind, defaultdict) else base).__new__(kind)
        for key, item in plain.items():
            base.__setitem__(value, key, item)
        return value
    if base in (list, set, deque):
        value = base.__new__(kind)
        base.__init__(value, plain, *([plain.maxlen] if base is deque else []))
        return value
    try:
        return base.__new__(kind, plain)
    except TypeError:  # a class that is written in C, such as torch.Size
        return kind(plain)


def _restore_tensor(plain: torch.Tensor, info: ClassInfo, attributes: Mapping[str, Any], own: Any) -> torch.Tensor:
    if isinstance(own, torch.Tensor) and own.requires_grad and (own.shape, own.dtype) == (plain.shape, plain.dtype):
        own.detach().copy_(plain)  # an optimizer may have this very object
        return own.requires_grad_(info.detail)
    kind = _find(info, torch.Tensor, own) or torch.Tensor
    value = nn.Parameter(plain, info.detail) if kind is nn.Parameter else plain.as_subclass(kind).detach()
    vars(value).update(attributes)
    return value.requires_grad_(info.detail)


def _find(info: ClassInfo, base: type, own: Any) -> Any:
    def fits(kind: type) -> bool:
        same_fields = not issubclass(kind, tuple) or list(getattr(kind, "_fields", ())) == info.detail
        return (kind.__module__, kind.__qualname__) == (info.module, info.name) and same_fields

    if fits(type(own)):
        return type(own)
    candidates = [*_descendants(base), *(_descendants(dict) if base is Mapping else ())]
    return next(filter(fits, reversed(candidates)), None)  # the newest, of a class that was defined twice


def _descendants(base: type) -> Iterator[type]:
    kind: type
    for kind in type.__subclasses__(base):
        yield kind
        yield from _descendants(kind)
