"""The names of checkpoint files. Workers and the `elf` command both list them."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

NAME = re.compile(r"step-(\d+)-(\w+)-\w+\.(?:pt|dcp)")
SHARDED = ".dcp"  # a folder that the processes of a replica have written, each its own shards
# Begins the last part of the name if a `break` has ended a phase there, so that it sorts after any other of its step.
BREAK_MARK = "x"


class Checkpoint(NamedTuple):
    """One file or folder. It can stand for its path."""

    step: int
    run_id: str
    path: Path

    @property
    def is_at_break(self) -> bool:
        return self.path.name.rpartition("-")[2].startswith(BREAK_MARK)

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def newest_first(folder: Path, names: Iterable[str]) -> list[Checkpoint]:
    matches = filter(None, map(NAME.fullmatch, names))
    return sorted((Checkpoint(int(match[1]), match[2], folder / match[0]) for match in matches), reverse=True)


def one_a_step(files: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Oldest first. Two members may have written the same step, and then this is the file that a resume takes."""
    return list({file.step: file for file in sorted(files)}.values())
