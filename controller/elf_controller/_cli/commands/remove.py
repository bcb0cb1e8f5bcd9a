"""`elf remove`: asks a worker to leave."""

from contextlib import closing
from typing import Annotated

from typer import Argument

from elf_controller._cli.client import AdminClient
from elf_controller._cli.options import ControllerOption, JobOption
from elf_proto._address import DEFAULT_CONTROLLER


def remove(
    worker: Annotated[str, Argument(metavar="WORKER", help="Its name, as `elf status` shows it.")],
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: JobOption = "",
) -> None:
    """Ask a worker to leave its job.

    It trains on until the others are ready to do without it, and then exits with 75.
    """
    with closing(AdminClient(controller)) as client:
        client.remove(job, worker)
    print(f"asked {worker.strip()} to leave")
