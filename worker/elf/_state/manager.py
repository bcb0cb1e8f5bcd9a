"""Looks after the job's state on this worker: hands it to joiners, checks it for drift, saves it and resumes it."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

from structlog.typing import FilteringBoundLogger

from elf._base import codec
from elf._base.codec import Encoded
from elf._comm.group import Group
from elf._comm.transfer import deliver
from elf._data.schedule import Cursor
from elf._protocol.member import Position
from elf._state.checkpoints import Checkpoints
from elf._sync.attempt import Workbench
from elf_proto._description import difference
from elf_proto._errors import Refused


class Keeper:
    def __init__(
        self,
        bench: Workbench,
        description: dict[str, str],
        checkpoints: Checkpoints | None,
        log: FilteringBoundLogger,
    ) -> None:
        self.cursor = Cursor()
        self.run_id = ""
        self.checkpoints = checkpoints
        # Whether what is in memory is exactly the job's state at `cursor`. Between a commit and the end of the user's
        # code for that step it is not, nor during a transfer.
        self.whole = False
        self.times_restored = 0
        self._bench, self._replica, self._description, self._log = bench, bench.replica, description, log

    def _capture(self) -> Encoded:
        progress = {"run_id": self.run_id, "sample_weight": self._bench.unit, "description": self._description}
        return codec.encode(self._replica.capture() | self.cursor._asdict() | progress, "the job's state")

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._replica.restore(state)
        self.cursor = Cursor(*(state[field] for field in Cursor._fields))
        self.run_id, self._bench.unit, self.whole = state["run_id"], state["sample_weight"], True
        self.times_restored += 1

    def found(self, _: Position | None) -> Position | None:
        """Sets the job up from memory or the newest checkpoint, whichever is further. None if there is neither."""
        checkpoints = self.checkpoints
        if checkpoints and (saved := checkpoints.read(after=self.cursor.step if self.whole else -1)):
            summary = codec.decode(saved)
            if found := difference(self._description, summary["description"], "the checkpoint"):
                raise Refused(f"the checkpoint in {checkpoints.folder} is another job's (one job a folder): {found}")
            self.whole = False
            self._restore(codec.fill(saved, self._replica.device, self._replica.reusable()))
            self._log.info("resumed from a checkpoint", step=self.cursor.step, folder=str(checkpoints.folder))
        elif not self.whole:
            self.cursor, self.run_id = Cursor(), uuid.uuid4().hex[:12]
            return None
        return Position(self.cursor.step, self.cursor.samples)

    def hand_over(self, group: Group, donors: Mapping[int, int]) -> None:
        """Each rank in `donors` gets the state from the rank that it maps to. No other member's state is touched."""
        if group.rank in donors:
            self.whole = False
        if received := deliver(group, donors, self._capture, self._replica.reusable):
            self._restore(codec.decode(received))

    def fingerprints(self) -> list[int]:
        replica = self._replica
        return replica.fingerprints([i for i in range(len(replica.parameters)) if i not in replica.unsent])

    def repair(self, group: Group) -> None:
        """Some members' weights differ from rank 0's: says where, and gives them its state."""
        replica = self._replica
        names = [name for index, name in enumerate(replica.names) if index not in replica.unsent]
        own = json.dumps([group.name, self.fingerprints()]).encode()
        everyone = [json.loads(each) for each in group.exchange("a comparison of weights", own)]
        oldest, reference = everyone[0]
        drifted = {rank: 0 for rank, (_, fingerprints) in enumerate(everyone) if fingerprints != reference}
        for rank in drifted if group.rank == 0 else drifted.keys() & {group.rank}:
            worker, fingerprints = everyone[rank]
            tensors = [name for name, a, b in zip(names, fingerprints, reference, strict=False) if a != b]
            where = {"drifted": worker, "tensors": ", ".join(tensors[:5]), "count": len(tensors)}
            self._log.warning("weights have drifted, and are being repaired", **where, source=oldest)
        self.hand_over(group, drifted)

    def save_in_background(self) -> None:
        if self.checkpoints:
            self.checkpoints.write_in_background(self.cursor.step, self.run_id, self._capture())

    def ensure_saved(self) -> None:
        if self.checkpoints and self.whole and self.cursor.step:
            self.checkpoints.ensure(self.cursor.step, self.run_id, self._capture)
