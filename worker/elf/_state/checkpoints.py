"""A worker's checkpoints: taking snapshots, and writing them without holding up its training."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple

from filelock import FileLock
from structlog.typing import FilteringBoundLogger

from elf._base.codec import Encoded
from elf._base.files import local_path
from elf._base.fsdp import Sharding
from elf._state.checkpoint_files import check_writable, new_file
from elf._state.checkpoint_folder import KEEP, CheckpointFolder
from elf._state.readers import ALONE, Readers
from elf_proto._errors import CheckpointError

_WRITE_SECONDS = 3600.0
_LOCK_SECONDS = 120.0


class _Snapshot(NamedTuple):
    step: int
    run_id: str
    state: Encoded
    at_break: bool
    lineage: str


class Checkpointer:
    """With a `sharding` it writes this process's shard. Shards of one step and `lineage` make up a checkpoint."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        log: FilteringBoundLogger,
        on_published: Callable[[], None],
        keep: int | None = KEEP,
        sharding: Sharding | None = None,
    ) -> None:
        self._sharding, self.is_writing = sharding, False
        self.folder = local_path("checkpoint_dir", directory)
        self._files = CheckpointFolder(self.folder, log, keep)
        self._log, self._on_published = log, on_published
        self._lock = threading.Lock()
        self._next: _Snapshot | None = None
        self._writer: threading.Thread | None = None
        try:
            check_writable(self.folder)
        except OSError as error:
            raise CheckpointError(f"cannot use {self.folder} for checkpoints: {error}") from None

    def read(self, after: int, readers: Readers = ALONE) -> Encoded | None:
        """The newest whole one, if it is beyond `after`: the step of the state in memory, or -1."""
        state, damaged = self._files.read_newest(after, readers=readers)
        for path in damaged:  # or they would pass for the steps that are now redone
            with suppress(OSError):
                path.rename(path.with_suffix(".damaged"))
        return state

    def write_in_background(self, step: int, run_id: str, state: Encoded, lineage: str = "") -> None:
        """Returns once `state` is copied. If the disk falls behind, only one snapshot waits for it."""
        if self._sharding and any(self._sharding.exchange(self._next is not None)):
            return  # siblings that dropped different ones would never complete any
        with self._lock:
            self._next = None  # before the copy, or three would be held
        snapshot = _Snapshot(step, run_id, state.copy(), False, lineage)
        with self._lock:
            self._next = snapshot
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_all, name="elf-checkpoints", daemon=True)
                self._writer.start()

    def ensure(
        self, step: int, run_id: str, capture: Callable[[], Encoded], *, at_break: bool = False, lineage: str = ""
    ) -> None:
        """Returns once that step, or its shard, or a later step is on disk. Of several that call this, one writes."""
        with self._lock:
            self._next = None
        self.wait()
        with self._write_lock():
            if not self._files.has(step, run_id, at_break=at_break):
                self._write(_Snapshot(step, run_id, capture().copy(), at_break, lineage))

    def wait(self) -> None:
        if writer := self._writer:
            writer.join(_WRITE_SECONDS)

    def _write_all(self) -> None:
        while True:
            with self._lock:
                snapshot, self._next = self._next, None
                if snapshot is None:
                    self._writer = None
                    return
            try:
                with self._write_lock() if self._sharding else nullcontext():
                    self._write(snapshot)
            except Exception as error:  # whatever it is, this thread must live to write the next
                self._log.error("checkpoint failed, and training goes on", reason=str(error))

    def _write(self, snapshot: _Snapshot) -> None:
        (step, run_id, state, at_break, lineage), self.is_writing = snapshot, True
        try:
            if sharding := self._sharding:
                file = new_file(self.folder, step, run_id, at_break=at_break, lineage=lineage)
                path = self._files.write_shard(file, state, sharding.rank, sharding.size)
            else:
                path = self._files.write(step, run_id, state, at_break)
        finally:
            self.is_writing = False
        if path:
            self._on_published()
            self._log.info("checkpoint", step=step, path=str(path))

    @contextmanager
    def _write_lock(self) -> Iterator[None]:
        """A dying writer lets go of it. It only spares work: without it, two are written."""
        name = f".lock-{self._sharding.rank}" if self._sharding else ".lock"
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # a timeout, or a file system with no locks
                stack.enter_context(FileLock(self.folder / name, _LOCK_SECONDS, fallback_to_soft=False))
            yield
