"""A folder of checkpoints. Each is one file with a name of its own, and the one with the highest step counts.

Format 1 is a `torch.save` of `{"format": 1, "skeleton": str, "tensors": [...]}`, the last two as `codec` makes them.
It loads with `weights_only=True`, and the archive's checksums reveal damage.
"""

import os
import re
import threading
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock
from structlog.typing import FilteringBoundLogger

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.files import save_atomically
from elf_proto._errors import CheckpointError
from elf_proto._log import get_logger

FORMAT_VERSION = 1
KEEP = 3

_NAME = re.compile(r"step-(\d+)-(\w+)-\w+\.pt")
_WRITE_SECONDS = 3600.0
_LOCK_SECONDS = 120.0


class _File(NamedTuple):
    step: int
    run_id: str
    path: Path


class _Snapshot(NamedTuple):
    step: int
    run_id: str
    state: Encoded


class _Damaged(Exception):
    pass


def load_checkpoint(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """The newest checkpoint in `directory`, on the CPU: a dict with `model`, `optimizer`, `state`, `step` and more."""
    state, _ = _read_newest(Path(directory).expanduser(), get_logger())
    if state is None:
        raise CheckpointError(f"there is no checkpoint in {directory}")
    checkpoint: dict[str, Any] = codec.fill(state, torch.device("cpu"))
    return checkpoint


class Checkpointer:
    def __init__(
        self, directory: str | os.PathLike[str], log: FilteringBoundLogger, on_published: Callable[[], None]
    ) -> None:
        self.folder = Path(directory).expanduser().absolute()
        self._log, self._on_published = log, on_published
        self._lock = threading.Lock()
        self._next: _Snapshot | None = None
        self._writer: threading.Thread | None = None
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise CheckpointError(f"cannot use {self.folder} for checkpoints: {error}") from None

    def read(self, after: int) -> Encoded | None:
        """The newest whole one, if it is beyond `after`: the step of the state in memory, or -1."""
        state, damaged = _read_newest(self.folder, self._log, after)
        for path in damaged:  # or they would pass for the steps that are now redone
            with suppress(OSError):
                path.rename(path.with_suffix(".damaged"))
        return state

    def write_in_background(self, step: int, run_id: str, state: Encoded) -> None:
        """Returns once `state` is copied. If the disk falls behind, only the newest snapshot waits for it."""
        snapshot = _Snapshot(step, run_id, state.copy())
        with self._lock:
            self._next = snapshot
            if self._writer is None:
                self._writer = threading.Thread(target=self._write_all, name="elf-checkpoints", daemon=True)
                self._writer.start()

    def ensure(self, step: int, run_id: str, capture: Callable[[], Encoded]) -> None:
        """Returns once that step or a later one is on disk. Of several members that call this, one writes."""
        with self._lock:
            self._next = None
        self.wait()
        with self._write_lock():
            if not any(file.step >= step and file.run_id == run_id for file in _files(self.folder)):
                self._write(_Snapshot(step, run_id, capture().copy()))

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
                self._write(snapshot)
            except Exception as error:  # whatever it is, this thread must live to write the next
                self._log.error("checkpoint failed, and training goes on", reason=str(error))

    def _write(self, snapshot: _Snapshot) -> None:
        step, run_id, (skeleton, tensors) = snapshot
        if others := {file.run_id for file in _files(self.folder)} - {run_id}:
            raise CheckpointError(f"{self.folder} holds the checkpoints of run {min(others)}: one job a folder")
        path = self.folder / f"step-{step:09d}-{run_id}-{uuid.uuid4().hex[:8]}.pt"
        try:
            save_atomically({"format": FORMAT_VERSION, "skeleton": skeleton.decode(), "tensors": tensors}, path)
            self._prune()
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"cannot write {path}: {error}") from None
        self._on_published()
        self._log.info("checkpoint", step=step, path=str(path))

    def _prune(self) -> None:
        files = _files(self.folder)
        steps = sorted({file.step for file in files}, reverse=True)
        # A partial file of a step that would be kept may be another member's write, still under way.
        oldest_kept = steps[KEEP - 1] if len(steps) >= KEEP else 0
        for path in [*(file.path for file in files), *self.folder.glob(".step-*.partial")]:
            if (match := _NAME.search(path.name)) and int(match[1]) < oldest_kept:
                path.unlink(missing_ok=True)

    @contextmanager
    def _write_lock(self) -> Iterator[None]:
        """A dying writer lets go of it. It only spares work: without it, two whole files appear."""
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # a timeout, or a file system with no locks
                stack.enter_context(FileLock(self.folder / ".lock", _LOCK_SECONDS, fallback_to_soft=False))
            yield


def _files(folder: Path) -> list[_File]:
    """Newest first."""
    try:
        matches = [_NAME.fullmatch(name) for name in os.listdir(folder)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise CheckpointError(f"cannot list the checkpoints in {folder}: {error}") from None
    return sorted((_File(int(match[1]), match[2], folder / match[0]) for match in matches if match), reverse=True)


def _read_newest(folder: Path, log: FilteringBoundLogger, after: int = -1) -> tuple[Encoded | None, set[Path]]:
    """Also returns the damaged files that it passed over."""
    damaged: set[Path] = set()
    while candidates := [file.path for file in _files(folder) if file.step > after and file.path not in damaged]:
        try:
            return _read(candidates[0]), damaged
        except _Damaged as error:
            if os.path.lexists(candidates[0]):  # else a running job has just pruned it
                log.warning("damaged checkpoint, trying the one before", path=str(candidates[0]), reason=str(error))
                damaged.add(candidates[0])
    if damaged and after < 0:
        raise CheckpointError(f"every checkpoint in {folder} is damaged; move them away to start afresh")
    return None, damaged


def _read(path: Path) -> Encoded:
    try:
        path.open("rb").close()
    except PermissionError as error:
        raise CheckpointError(f"cannot read the checkpoint: {error}") from None
    except OSError as error:
        raise _Damaged(error) from None
    try:
        with zipfile.ZipFile(path) as archive:
            if entry := archive.testzip():
                raise _Damaged(f"{entry} fails its checksum")
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if content["format"] != FORMAT_VERSION:
            raise CheckpointError(f"{path} has format {content['format']}, which needs a newer release of elf")
        return Encoded(content["skeleton"].encode(), content["tensors"])
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # a damaged archive or pickle can raise almost anything
        raise _Damaged(str(error).partition("\n")[0]) from None
