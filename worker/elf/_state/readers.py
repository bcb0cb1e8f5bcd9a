"""The processes that read a checkpoint together. All of a replica must go on from the same one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from elf._base.codec import Encoded
from elf._base.fsdp import Sharding
from elf._state.archives import Damaged
from elf._state.checkpoint_files import list_files, read_file
from elf_proto._checkpoints import Checkpoint, newest_first
from elf_proto._errors import CheckpointError

_LISTINGS = 3


class Readers(NamedTuple):
    """Each looks for damage in the shards that it has `checked`."""

    checked: slice = slice(None)
    exchange: Callable[[Any], list[Any]] | None = None

    @classmethod
    def of(cls, sharding: Sharding | None) -> "Readers":
        return cls(slice(sharding.rank, None, sharding.size), sharding.exchange) if sharding else cls()

    def at_a_glance(self) -> "Readers":
        """For all but the sharded tensors."""
        return self._replace(checked=slice(0))

    def files(self, folder: Path) -> list[Checkpoint]:
        """Newest first. One that only some of them see is an error, or the job might begin afresh."""
        if self.exchange is None:
            return list_files(folder)
        for _ in range(_LISTINGS):  # one may be published or pruned between two processes' looks
            names, seen = self._together(lambda: [file.path.name for file in list_files(folder)], list)
            if all(each == names for each in seen):
                return newest_first(folder, names)
        raise CheckpointError(
            f"the processes of this replica see different checkpoints in {folder}: they must share it"
        )

    def read(self, path: Path) -> Encoded | None:
        """As `read_file`, with one outcome for all."""
        if self.exchange is None:
            return read_file(path, self.checked)
        state: Encoded | None
        state, found = self._together(lambda: read_file(path, self.checked), bool)
        return state if all(found) else None

    def _together(self, work: Callable[[], Any], summary: Callable[[Any], Any]) -> tuple[Any, Any]:
        assert self.exchange
        result, own = None, [None, "", ""]
        try:
            own[0] = summary(result := work())
        except (Damaged, CheckpointError) as error:
            own[1 + isinstance(error, Damaged)] = str(error) or "damaged"
        summaries, errors, damage = zip(*self.exchange(own), strict=True)
        if any(errors):
            raise CheckpointError(max(errors))
        if any(damage):
            raise Damaged(max(damage))
        return result, summaries


ALONE = Readers()
