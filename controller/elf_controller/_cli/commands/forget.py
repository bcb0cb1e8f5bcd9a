"""`elf forget`: drops an ended job."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from elf_controller._cli.client import AdminClient
from elf_controller._cli.options import ControllerOption
from elf_proto._address import DEFAULT_CONTROLLER
from elf_proto._errors import UsageError


def forget(
    name: Annotated[str, Argument(metavar="JOB", help="The job's name.", show_default=False)] = "",
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: Annotated[
        str, Option(envvar="ELF_JOB", metavar="NAME", help="The job, if JOB is left out.", show_default=False)
    ] = "",
) -> None:
    """Drop an ended job, so that its name is free.

    Its events go with it. Its checkpoints stay.
    """
    if not (job := (name or job).strip()):
        raise UsageError("name the job to forget")
    with closing(AdminClient(controller)) as client:
        client.forget(job)
    print(f"forgot {job}")
