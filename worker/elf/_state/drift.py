"""Finds members whose weights have come to differ from rank 0's, and repairs them."""

import json

from structlog.typing import FilteringBoundLogger

from elf._comm.group import Group
from elf._state.manager import StateManager

_TENSORS_SHOWN = 5


def digest(state: StateManager) -> int:
    """One number for all of the weights."""
    return hash(tuple(state.training.fingerprints().values()))


def repair(group: Group, state: StateManager, log: FilteringBoundLogger) -> None:
    """Every member calls this once the digests have differed. It says where, and sends rank 0's state."""
    own = state.training.fingerprints()
    message = json.dumps([group.name, list(own.values())]).encode()
    everyone = [json.loads(each) for each in group.exchange("a comparison of weights", message)]
    oldest, reference = everyone[0]
    drifted = {rank: 0 for rank, (_, fingerprints) in enumerate(everyone) if fingerprints != reference}
    for rank in drifted if group.rank == 0 else drifted.keys() & {group.rank}:
        worker, fingerprints = everyone[rank]
        tensors = [name for name, a, b in zip(own, fingerprints, reference, strict=False) if a != b]
        where = {"drifted": worker, "tensors": ", ".join(tensors[:_TENSORS_SHOWN]), "count": len(tensors)}
        log.warning("weights have drifted, and are being repaired", **where, source=oldest)
    state.transfer(group, drifted)
