"""`elf checkpoints`: lists a folder's checkpoints."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from elf_controller._cli import display
from elf_proto._checkpoints import newest_first, one_a_step
from elf_proto._errors import CheckpointError
from elf_proto._paths import expand_home


def checkpoints(
    directory: Annotated[str, Argument(metavar="DIR", help="A job's checkpoint_dir.", show_default=False)],
    json: Annotated[bool, Option("--json", help="Print one JSON object for each.")] = False,
) -> None:
    """List the checkpoints in a folder, oldest first."""
    folder = expand_home(directory)
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise CheckpointError(f"cannot list the checkpoints in {folder!r}: {error.strerror}") from None
    display.show_checkpoints(one_a_step(newest_first(Path(folder), names)), json)
