"""The files of a checkpoint folder: their names, their format, and telling a damaged one from a failing disk.

Format 1 is a `torch.save` of `{"format": 1, "skeleton": str, "tensors": [...]}`, the last two as `codec` makes them.
Format 2 has those under "elf", and beside them the state as a plain dict, for readers without elf. Each tensor is
stored once. Both load with `weights_only=True`, and the archive's checksums reveal damage.
"""

import errno
import os
import re
import sys
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.files import partial_files, patiently, remove_unless_locked, save_atomically
from elf._base.plain import are_equal, plain
from elf_proto._checkpoints import BREAK_MARK, NAME, Checkpoint, newest_first
from elf_proto._errors import CheckpointError

FORMAT_VERSION = 2

_FAILED_CALL = re.compile(r"unable to (open|stat|mmap) ")  # torch reports these as a RuntimeError


class Damaged(Exception):
    """The file can be read, and its content is bad."""


def new_file(folder: Path, step: int, run_id: str, *, at_break: bool) -> Checkpoint:
    unique = BREAK_MARK * at_break + uuid.uuid4().hex[:8]
    return Checkpoint(step, run_id, folder / f"step-{step:09d}-{run_id}-{unique}.pt")


def list_files(folder: Path) -> list[Checkpoint]:
    """Newest first."""
    try:
        return newest_first(folder, patiently(lambda: _names(folder)))
    except OSError as error:
        raise CheckpointError(f"cannot list the checkpoints in {folder}: {error}") from None


def check_writable(folder: Path) -> None:
    """By writing, since permissions say nothing of a full or read-only volume, or of what root may do."""
    probe = folder / ".probe"
    save_atomically(None, probe)
    with suppress(OSError):
        probe.unlink()


def write_file(file: Checkpoint, state: Encoded) -> None:
    exact = {"skeleton": state.skeleton.decode(), "tensors": state.tensors}
    save_atomically({"format": FORMAT_VERSION, **plain(codec.decode(state)), "elf": exact}, file.path)


def remove_files(folder: Path, files: list[Checkpoint], partials_before: int) -> None:
    """Also removes what dead writers have left of the steps before `partials_before`."""
    steps = {path: int(match[1]) for path in partial_files(folder) if (match := NAME.search(path.name))}
    remove_unless_locked(path for path, step in steps.items() if step < partials_before)
    for file in files:
        file.path.unlink(missing_ok=True)


def read_file(path: Path) -> Encoded | None:
    """None if a running job has just pruned it. Raises `Damaged`, or `CheckpointError` if it cannot be read."""

    def attempt() -> Encoded | None:
        try:
            with suppress(Damaged):  # a read that went wrong can look like damage, but hardly twice
                return _load(path)
            return _load(path)
        except OSError:
            if path.name in _names(path.parent):
                raise
            return None

    try:
        return patiently(attempt)
    except OSError as error:
        raise CheckpointError(f"cannot read the checkpoint {path}: {error}") from None


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _load(path: Path) -> Encoded:
    handled = sys.exception()  # by some caller, which makes it the context of whatever is raised here
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            if entry := archive.testzip():
                raise Damaged(f"{entry} fails its checksum")
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return _unpack(content, path)
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # a damaged archive or pickle can raise almost anything
        raise _disk_error(error, handled) or Damaged(str(error).partition("\n")[0]) from None


def _unpack(content: dict[str, Any], path: Path) -> Encoded:
    if content["format"] not in (1, FORMAT_VERSION):
        raise CheckpointError(f"{path} has format {content['format']}, which needs a newer release of elf")
    exact = content if content["format"] == 1 else content["elf"]
    state = Encoded(exact["skeleton"].encode(), exact["tensors"])
    for key, value in () if exact is content else plain(codec.decode(state)).items():
        if not are_equal(value, content.get(key)):
            raise CheckpointError(
                f"{key!r} in {path} has been edited, and elf would go on from what it was: load the edited values in "
                "your script, before the Trainer, and give that a new checkpoint_dir"
            )
    return state


def _disk_error(error: Exception, handled: BaseException | None) -> OSError | None:
    """The failed system call behind `error`, if there is one. zipfile and torch hide it behind errors of their own."""
    if isinstance(error, RuntimeError) and _FAILED_CALL.match(str(error)):
        return OSError(errno.EIO, str(error).partition("\n")[0])
    cause = error if isinstance(error, OSError) else error.__context__
    # EINVAL comes from a seek to where a damaged directory points.
    if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL) and cause is not handled:
        return OSError(cause.errno, cause.strerror)
    return None
