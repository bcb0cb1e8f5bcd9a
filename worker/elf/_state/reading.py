"""Reading checkpoints that this worker does not write: for the user, and for `resume_from`. Nothing is changed."""

import os
from pathlib import Path
from typing import Any

import torch
from structlog.typing import FilteringBoundLogger

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.files import local_path
from elf._base.settings import whole_number
from elf._state.archives import Damaged
from elf._state.checkpoint_files import list_files
from elf._state.checkpoint_folder import CheckpointFolder
from elf._state.readers import ALONE, Readers
from elf._state.resharding import whole
from elf_proto._checkpoints import SHARDED, Checkpoint, one_a_step
from elf_proto._errors import CheckpointError, UsageError
from elf_proto._log import get_logger

_STEPS_SHOWN = 50


def checkpoints(directory: str | os.PathLike[str]) -> list[Checkpoint]:
    """Those in `directory`, oldest first. Each has a `step`, a `path` and a `run_id`."""
    return one_a_step(list_files(local_path("the checkpoints' folder", directory)))


def load_checkpoint(
    directory: str | os.PathLike[str] | None = None,
    step: int | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """A dict with `model`, `optimizer`, `state`, `step` and more, on the CPU.

    It takes one checkpoint, or a folder: then it is that of `step`, or the newest. `path` is `directory`'s other name.
    """
    if (given := directory if path is None else path) is None or None not in (path, directory):
        raise UsageError("load_checkpoint takes one path: a checkpoint, or a folder of them")
    step = None if step is None else whole_number("step", step, least=0)
    try:
        state = read_checkpoint(Path(given).expanduser(), get_logger(), step)
    except CheckpointError:
        local_path("the checkpoints' folder", given)  # only now, since older releases took a URL for a path
        raise
    checkpoint: dict[str, Any] = codec.fill(whole(state), torch.device("cpu"))
    return checkpoint


def read_checkpoint(
    path: Path, log: FilteringBoundLogger, step: int | None = None, readers: Readers = ALONE
) -> Encoded:
    if path.is_file() or (path.suffix == SHARDED and path.is_dir() and not list_files(path)):
        return _read_one(path, step, readers)
    folder = CheckpointFolder(path, log)
    state, damaged = folder.read_newest(readers=readers) if step is None else folder.read_newest(step - 1, step)
    if state:
        return state
    if damaged:
        raise CheckpointError(f"the checkpoint {min(damaged)} is damaged")
    if not (steps := [str(each.step) for each in one_a_step(list_files(path))]):
        raise CheckpointError(f"there is no checkpoint in {path}")
    if len(steps) > _STEPS_SHOWN:
        steps[_STEPS_SHOWN // 2 : -_STEPS_SHOWN // 2] = ["..."]
    raise CheckpointError(f"{path} has no checkpoint of step {step}, only of {', '.join(steps)}")


def _read_one(path: Path, step: int | None, readers: Readers) -> Encoded:
    try:
        state = readers.read(path)
    except Damaged as error:
        raise CheckpointError(f"{path} is damaged, or is not one of elf's checkpoints: {error}") from None
    if state is None:
        raise CheckpointError(f"{path} has just been removed")
    if step not in (None, own := codec.decode(state)["step"]):
        raise CheckpointError(f"{path} is not a checkpoint of step {step}, but of {own}")
    return state
