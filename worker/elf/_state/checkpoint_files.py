"""The files of a checkpoint folder: their names and their format.

Format 1 is a `torch.save` of `{"format": 1, "skeleton": str, "tensors": [...]}`, the last two as `codec` makes them.
Format 2 has those under "elf", and beside them the state as a plain dict, for readers without elf. Each tensor is
stored once. Both load with `weights_only=True`, and the archive's checksums reveal damage.
Format 3 is that of a sharded model: see `sharded_files`.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.files import partial_files, patiently, remove_unless_locked, save_atomically
from elf._base.plain import are_equal, plain
from elf._state.archives import Damaged, as_damage, load_archive
from elf._state.sharded_files import read_folder, remove_folder
from elf_proto._checkpoints import BREAK_MARK, NAME, SHARDED, Checkpoint, newest_first
from elf_proto._errors import CheckpointError

FORMAT_VERSION = 2


def new_file(folder: Path, step: int, run_id: str, *, at_break: bool, lineage: str = "") -> Checkpoint:
    """A sharded one is named by the state's `lineage`, so that all who write to it find the same name."""
    unique = BREAK_MARK * at_break + (lineage + SHARDED if lineage else f"{uuid.uuid4().hex[:8]}.pt")
    return Checkpoint(step, run_id, folder / f"step-{step:09d}-{run_id}-{unique}")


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
        remove_folder(file.path) if file.path.suffix == SHARDED else file.path.unlink(missing_ok=True)


def read_file(path: Path, checked: slice = slice(None)) -> Encoded | None:
    """None if a running job has just pruned it. Raises `Damaged`, or `CheckpointError` if it cannot be read.

    Of a sharded one, only the shards in `checked` are read through for damage.
    """

    def attempt() -> Encoded | None:
        try:
            with suppress(Damaged):  # a read that went wrong can look like damage, but hardly twice
                return _load(path, checked)
            return _load(path, checked)
        except (OSError, Damaged):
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


def _load(path: Path, checked: slice) -> Encoded:
    with as_damage():
        return read_folder(path, checked) if path.suffix == SHARDED else _unpack(load_archive(path), path)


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
