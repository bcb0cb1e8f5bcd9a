"""`elf stacks`: shows where workers' threads are."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from elf_controller._cli import display
from elf_controller._cli.client import AdminClient
from elf_controller._cli.options import ControllerOption, JobOption
from elf_proto._address import DEFAULT_CONTROLLER


def stacks(
    worker: Annotated[str | None, Argument(metavar="WORKER", help="Only this one, named as in `elf status`.")] = None,
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: JobOption = "",
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the workers' Python stacks.

    Equal ones are folded together, and the rarest that waits for no one comes first: in a hang, that is the cause.
    """
    with closing(AdminClient(controller)) as client:
        display.show_stacks(client.stacks(job, worker), json)
