"""Whose traits count, where workers differ in them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from elf_proto import elf_pb2 as pb
from elf_proto._description import trait_difference

_T = TypeVar("_T")


def standard(members: Iterable[pb.Hello], newcomers: Iterable[pb.Hello]) -> list[pb.Trait]:
    """Each trait as the oldest member that gives it has it. Where none does, as most of the newcomers have it."""
    offered = defaultdict(list)
    for hello in newcomers:
        for trait in hello.traits:
            offered[trait.name].append(trait)
    settled: dict[str, pb.Trait] = {}
    for hello in members if offered else ():
        for trait in hello.traits:
            settled.setdefault(trait.name, trait)
    return [settled[name] if name in settled else _majority(traits, _agree) for name, traits in offered.items()]


def typical(candidates: Sequence[pb.Hello], voters: Sequence[pb.Hello]) -> pb.Hello:
    """The first candidate that is like most of the voters, or else the first."""
    traits, total = standard([], voters), _majority([hello.total_steps for hello in voters], int.__eq__)
    alike = (each for each in candidates if each.total_steps == total and not trait_difference(each.traits, traits, ""))
    return next(alike, candidates[0])


def _agree(ours: pb.Trait, theirs: pb.Trait) -> bool:
    return not trait_difference([ours], [theirs], "", advisory=ours.advisory)


def _majority(votes: Sequence[_T], agree: Callable[[_T, _T], bool]) -> _T:
    """What more than half agree with, or else the first. By Boyer and Moore's method: near values share no hash."""
    leader, lead = votes[0], 0
    for vote in votes:
        leader = leader if lead else vote
        lead += 1 if agree(vote, leader) else -1
    return leader if 2 * sum(agree(vote, leader) for vote in votes) > len(votes) else votes[0]
