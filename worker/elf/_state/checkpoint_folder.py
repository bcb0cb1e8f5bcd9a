"""A folder of checkpoints. Each has a name of its own, and the one with the highest step counts."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from structlog.typing import FilteringBoundLogger

from elf._base.codec import Encoded
from elf._base.files import NO_ROOM
from elf._state.archives import Damaged
from elf._state.checkpoint_files import list_files, new_file, remove_files, write_file
from elf._state.health import Health, health_of
from elf._state.readers import ALONE, Readers
from elf._state.sharded_files import has_shard, publish, remove_unpublished, write_shard
from elf_proto._checkpoints import Checkpoint
from elf_proto._errors import CheckpointError

_T = TypeVar("_T")

KEEP = 3


class CheckpointFolder:
    """It keeps the `keep` highest steps, and any older file whose weights are healthier than those of all newer."""

    def __init__(self, path: Path, log: FilteringBoundLogger, keep: int | None = KEEP) -> None:
        self._path, self._log, self._keep = path, log, keep
        self._known: dict[Checkpoint, Health] = {}  # a file never changes, so none is read twice for this

    def has(self, step: int, run_id: str, *, at_break: bool) -> bool:
        """That step or a later one."""
        own = (file for file in list_files(self._path) if file.run_id == run_id)
        return any((file.step, file.is_at_break) >= (step, at_break) for file in own)

    def read_newest(
        self, after: int = -1, until: float = math.inf, readers: Readers = ALONE
    ) -> tuple[Encoded | None, set[Path]]:
        """Of those between the two steps. Also returns the damaged files that it passed over."""
        damaged: set[Path] = set()
        while files := [f for f in readers.files(self._path) if after < f.step <= until and f.path not in damaged]:
            file = files[0]
            try:
                state = readers.read(file.path)
            except Damaged as error:
                self._log.warning("damaged checkpoint, trying the one before", path=str(file.path), reason=str(error))
                damaged.add(file.path)
                continue
            if state:
                self._known[file] = health_of(state)
                self._warn_unless_finite("loading a checkpoint whose weights are not finite", file)
                return state, damaged
        if damaged and after < 0 and until == math.inf:
            raise CheckpointError(f"every checkpoint in {self._path} is damaged; move them away to start afresh")
        return None, damaged

    def write(self, step: int, run_id: str, state: Encoded, at_break: bool = False) -> Path:
        file = new_file(self._path, step, run_id, at_break=at_break)
        self._write(file, lambda: write_file(file, state))
        self._known[file] = health_of(state)
        return self._tidy_up(file)

    def write_shard(self, file: Checkpoint, state: Encoded, rank: int, size: int) -> Path | None:
        """Unless a counterpart has. Returns the checkpoint's path if that shard was its last."""

        def write() -> bool:
            if not has_shard(file.path, rank):
                write_shard(file.path, state, rank, size)
            return publish(file.path, size)

        if not self._write(file, write):
            return None
        remove_unpublished(self._path, before=file.step)
        return self._tidy_up(file)

    def _write(self, file: Checkpoint, write: Callable[[], _T]) -> _T:
        if others := {each.run_id for each in list_files(self._path)} - {file.run_id}:
            raise CheckpointError(f"{self._path} holds the checkpoints of run {min(others)}: one job a folder")
        try:
            return self._making_room(write)
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"cannot write {file.path}: {error}") from None

    def _tidy_up(self, file: Checkpoint) -> Path:
        self._prune(self._keep)
        self._warn_unless_finite("wrote a checkpoint whose weights are not finite", file)
        return file.path

    def _making_room(self, write: Callable[[], _T]) -> _T:
        try:
            return write()
        except OSError as error:
            # On a volume with room for just `keep`, the file that this one replaces must go first; but never the last.
            if error.errno not in NO_ROOM or not self._prune(self._keep and max(self._keep - 1, 1)):
                raise
            return write()

    def _prune(self, keep: int | None) -> bool:
        """Says whether a checkpoint was removed. A failure here does not undo the write."""
        try:
            files = list_files(self._path)
            steps = sorted({file.step for file in files}, reverse=True)
            oldest_kept = steps[keep - 1] if keep and len(steps) >= keep else 0
            old = [file for file in files if file.step < oldest_kept]
            spared = self._fallbacks(files) if old else []
            doomed = [file for file in old if file not in spared]
            remove_files(self._path, doomed, partials_before=steps[KEEP - 1] if len(steps) >= KEEP else 0)
        except (OSError, CheckpointError) as error:
            self._log.warning("old checkpoints were not removed", reason=str(error))
            return False
        self._known = {file: self._known[file] for file in files if file in self._known}
        return bool(doomed)

    def _fallbacks(self, files: Sequence[Checkpoint]) -> list[Checkpoint]:
        """Of `files`, newest first, each that is healthier than all before it. It reads none past a finite one."""
        found, best = [], Health.DAMAGED
        for file in files:
            if best < Health.FINITE and (health := self._health(file)) > best:
                found.append(file)
                best = health
        return found

    def _health(self, file: Checkpoint) -> Health:
        if (health := self._known.get(file)) is None:
            health = Health.DAMAGED
            with suppress(Damaged):
                if state := ALONE.at_a_glance().read(file.path):
                    health = health_of(state)
            self._known[file] = health
        return health

    def _warn_unless_finite(self, event: str, file: Checkpoint) -> None:
        if (health := self._health(file)) is Health.FINITE:
            return
        try:
            better = [each for each in self._fallbacks(list_files(self._path)) if self._health(each) > health]
        except CheckpointError as error:
            self._log.warning(event, path=str(file.path), last_good=f"not known: {error}")
            return
        if better or health is Health.NAN:  # infinities that were always there are meant to be
            self._log.warning(event, path=str(file.path), last_good=str(better[-1].path) if better else "none")
