"""`elf status`: shows jobs and their workers."""

from contextlib import closing
from typing import Annotated

from typer import Option

from elf_controller._cli import display
from elf_controller._cli.client import AdminClient
from elf_controller._cli.options import ControllerOption, JobOption
from elf_proto._address import DEFAULT_CONTROLLER


def status(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: JobOption = "",
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    watch: Annotated[bool, Option("--watch", "-w", help="Refresh every second, until Ctrl-C.")] = False,
) -> None:
    """Show the jobs, their progress and their workers."""
    with closing(AdminClient(controller)) as client:
        display.show_jobs(client.watch_jobs(job) if watch else [client.jobs(job)], json, live=watch)
