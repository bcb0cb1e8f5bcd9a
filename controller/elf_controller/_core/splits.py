"""Who goes on when the network does not join every member to every other."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from elf_controller._core.record import Generation
from elf_proto import elf_pb2 as pb


def cut_off(reports: Mapping[str, pb.Status], members: Sequence[str], generation: Generation) -> dict[str, list[str]]:
    """By a survey of `generation`: those of `members` that must go, each with the ones that stay and are cut from it.

    The best connected are kept first. That keeps the largest side of a split, and of equal ones the oldest member's.
    """
    ranks = {generation.ranks[worker]: worker for worker in members if worker in generation}
    cuts: defaultdict[str, set[str]] = defaultdict(set)
    unreached: Counter[str] = Counter()
    for worker in ranks.values():
        for rank in reports[worker].failure.unreachable:
            if (peer := ranks.get(rank, worker)) != worker:
                cuts[worker].add(peer)
                cuts[peer].add(worker)
                unreached[peer] += 1
    kept: set[str] = set()
    for worker in sorted(members, key=lambda each: (len(cuts[each]), unreached[each])):
        if kept.isdisjoint(cuts[worker]):
            kept.add(worker)
    return {w: sorted(cuts[w] & kept, key=generation.ranks.__getitem__) for w in members if w not in kept}
