"""Finds members whose weights differ from the majority's, and chooses whom each is to be repaired from."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from structlog.typing import FilteringBoundLogger

from elf._base.checksums import digest, word_sums
from elf._comm.group import Group
from elf._data.shares import siblings
from elf._state.training_state import TrainingState

_TENSORS_SHOWN = 5


def differ(digests: Sequence[Hashable], group: Group) -> bool:
    """Takes one for each rank, and compares those of counterparts."""
    return any(len(set(digests[shard :: group.replica_size])) > 1 for shard in range(group.replica_size))


class DriftCheck:
    """A replica is sound or drifted as a whole.

    In a group of version 1, members sum their parameters' words, and believe rank 0.
    """

    def __init__(
        self,
        training: TrainingState,
        alert: Callable[[str, str], None],
        on_outvoted: Callable[[], None],
        log: FilteringBoundLogger,
    ) -> None:
        self._training, self._alert, self._on_outvoted, self._log = training, alert, on_outvoted, log

    def digest(self, group: Group) -> int:
        """One number for all of the weights."""
        weights = self._training.weights(with_buffers=group.version > 1).values()
        return digest(weights) if group.version > 1 else hash(tuple(word_sums(weights)))

    def senders(self, group: Group, holders: int) -> dict[int, int]:
        """Compares the first `holders` ranks. Returns a sound sender for each that has drifted, and for the rest."""
        if holders > 1 and group.version > 1:
            own = b"%d" % self.digest(group) if group.rank < holders else b""
            if differ(group.exchange("a digest of weights", own)[:holders], group):
                return self.senders_after_difference(group, holders)
        return {rank: rank % holders for rank in range(holders, group.size)}

    def senders_after_difference(self, group: Group, holders: int) -> dict[int, int]:
        """The same, once the digests have differed. It says who has drifted, and where."""
        weights = self._training.weights(with_buffers=group.version > 1) if group.rank < holders else {}
        own = [digest([each]) for each in weights.values()] if group.version > 1 else word_sums(weights.values())
        message = json.dumps([group.name, own]).encode()
        names, checksums = zip(*map(json.loads, group.exchange("a comparison of weights", message)), strict=True)
        alike = defaultdict(list)
        for rank in range(holders):
            alike[tuple(tuple(checksums[each]) for each in siblings(rank, group.replica_size))].append(rank)
        sound = max(alike.values(), key=len) if group.version > 1 else [0]  # of equal sets, the oldest member's
        source, drifted = sound[0], sorted(set(range(holders)).difference(sound))
        for rank in drifted if group.rank == source else set(drifted) & {group.rank}:
            reference = checksums[source + rank % group.replica_size]
            tensors = [name for name, a, b in zip(weights, checksums[rank], reference, strict=False) if a != b]
            where = {"drifted": names[rank], "tensors": ", ".join(tensors[:_TENSORS_SHOWN]), "count": len(tensors)}
            if tensors or group.replica_size == 1:
                self._log.warning("weights have drifted, and are being repaired", **where, source=names[source])
        has_majority = 2 * len(sound) > holders
        if has_majority and group.rank in drifted:
            self._on_outvoted()  # or after a death in the repair, its weights could win a tie
        if group.rank == source and group.version > 1 and not has_majority:
            reason = (
                f"the members' weights differ, and there is no majority: {len(sound)} of {holders} have those of "
                f"{names[source]}, which the job goes on from, and which may be the damaged ones"
            )
            self._log.error("no majority", reason=reason)
            self._alert("no_majority", reason)
        return {rank: sound[rank % len(sound)] for rank in [*drifted, *range(holders, group.size)]}
