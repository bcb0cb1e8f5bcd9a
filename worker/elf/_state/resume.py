"""Which checkpoint a job goes on from: the newest of its own, or else the one that `resume_from` names."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from structlog.typing import FilteringBoundLogger

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.files import local_path
from elf._state.checkpoints import Checkpointer
from elf._state.readers import ALONE, Readers
from elf._state.reading import read_checkpoint
from elf_proto._checkpoints import SHARDED, Checkpoint
from elf_proto._errors import CheckpointError, UsageError

_BULK = ("model", "optimizer", "state", "other_parameters", "extras")


class Saved(NamedTuple):
    state: Encoded
    where: Path
    is_fork: bool  # it is another run's


class Summary(NamedTuple):
    """The same without its weights."""

    values: dict[str, Any]
    where: Path
    is_fork: bool

    @classmethod
    def of(cls, saved: Saved) -> "Summary":
        values = {key: value for key, value in codec.decode(saved.state).items() if key not in _BULK}
        return cls({"phase": 0} | values, saved.where, saved.is_fork)


class Resume:
    def __init__(
        self,
        checkpointer: Checkpointer | None,
        resume_from: str | os.PathLike[str] | None,
        log: FilteringBoundLogger,
        readers: Readers = ALONE,
    ) -> None:
        self._readers = readers
        self._checkpointer, self._log = checkpointer, log
        self._origin = None if resume_from is None else local_path("resume_from", resume_from)
        self._summary: tuple[list[Checkpoint], Summary] | None = None
        if checkpointer and self._origin:
            origin = self._origin.resolve()
            if checkpointer.folder.resolve() in (origin, origin.parent if origin.suffix in (".pt", SHARDED) else None):
                raise UsageError(
                    f"resume_from is in checkpoint_dir, {checkpointer.folder}, whose newest checkpoint always wins: "
                    "to go back, give the new run a checkpoint_dir of its own"
                )

    def read(self, after: int) -> Saved | None:
        """If there is one beyond `after`: the step of the state in memory, or -1."""
        return self._read(after, self._readers)

    def _read(self, after: int, readers: Readers) -> Saved | None:
        if self._checkpointer and (state := self._checkpointer.read(after, readers)):
            return Saved(state, self._checkpointer.folder, is_fork=False)
        if self._origin and after < 0:
            return Saved(read_checkpoint(self._origin, self._log, readers=readers), self._origin, is_fork=True)
        return None

    def summary(self) -> Summary | None:
        """Of what `read` would give. It raises nothing, since a worker that joins may do without any checkpoint."""
        with suppress(CheckpointError):
            newest = self._readers.files(self._checkpointer.folder)[:1] if self._checkpointer else []
            if self._summary and self._summary[0] == newest:
                return self._summary[1]
            if saved := self._read(-1, self._readers.at_a_glance()):
                self._summary = newest, Summary.of(saved)
                return self._summary[1]
        return None
