"""Comparing descriptions: the things that must be equal on all members of a job."""

import math
from collections.abc import Iterable, Mapping

from elf_proto import elf_pb2 as pb

_SHOWN = 3
_TOLERANCE = 1e-4  # as a share of a trait's largest number
_CONFIG = "config."


def describe_config(config: Mapping[str, str]) -> dict[str, str]:
    return {_CONFIG + name: value for name, value in config.items()}


def config_in(description: Mapping[str, str]) -> dict[str, str]:
    return {name.removeprefix(_CONFIG): value for name, value in description.items() if name.startswith(_CONFIG)}


def difference(ours: Mapping[str, str], theirs: Mapping[str, str], whose: str) -> str | None:
    """Names the first few entries in which a worker's description departs from `theirs`."""
    keys = sorted(key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key))
    return _summary([f"{k} is {ours.get(k, 'missing')} here, but {theirs.get(k, 'missing')} in {whose}" for k in keys])


def trait_difference(
    ours: Iterable[pb.Trait], theirs: Iterable[pb.Trait], whose: str, *, advisory: bool = False
) -> str | None:
    """The same for traits, advisory or not. One that only one side has is no difference."""
    others = {trait.name: trait for trait in theirs}
    pairs = [(trait, others[trait.name]) for trait in ours if trait.name in others and trait.advisory == advisory]
    return _summary(
        [
            f"{own.name} is {own.value} here, but {other.value} in {whose}"
            if own.value != other.value
            else f"{own.name} has other values here than in {whose}"
            for own, other in pairs
            if own.value != other.value or not _are_close(list(own.numbers), list(other.numbers))
        ]
    )


def _are_close(ours: list[float], theirs: list[float]) -> bool:
    margin = _TOLERANCE * max(map(abs, filter(math.isfinite, ours + theirs)), default=0)
    return len(ours) == len(theirs) and all(
        a == b or abs(a - b) <= margin or (math.isnan(a) and math.isnan(b)) for a, b in zip(ours, theirs, strict=True)
    )


def _summary(differences: list[str]) -> str | None:
    more = [f"and {len(differences) - _SHOWN} more"] if len(differences) > _SHOWN else []
    return "; ".join(differences[:_SHOWN] + more) or None
