"""`elf events`: shows what has happened to jobs."""

from contextlib import closing
from typing import Annotated

from typer import Option

from elf_controller._cli import display
from elf_controller._cli.client import AdminClient
from elf_controller._cli.options import ControllerOption, JobOption
from elf_proto._address import DEFAULT_CONTROLLER


def events(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: JobOption = "",
    json: Annotated[bool, Option("--json", help="Print one JSON object a line.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new events, until Ctrl-C.")] = False,
) -> None:
    """Show joins, leaves and failures, each with its reason."""
    with closing(AdminClient(controller)) as client:
        display.show_events(client.follow_events(job) if follow else client.events(job), json)
