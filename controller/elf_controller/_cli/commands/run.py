"""`elf run`: starts workers on this host."""

from contextlib import closing
from typing import Annotated

from typer import Argument, Option

from elf_controller._cli.launcher.launch import DEFAULT_CONTROLLER_WAIT, LaunchConfig, launch, start_own_controller
from elf_controller._cli.options import (
    LEASE_HELP,
    HttpOption,
    InsecureOption,
    LogFormatOption,
    StateOption,
    duration,
    use_log_format,
)
from elf_controller._server.settings import DEFAULT_LEASE
from elf_proto._address import DEFAULT_CONTROLLER
from elf_proto._errors import UsageError
from elf_proto._paths import expand_home
from elf_proto._platform import require_linux


def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="The training script.")],
    args: Annotated[list[str] | None, Argument(metavar="ARGS", help="Passed to the script as is.")] = None,
    workers: Annotated[
        int | None,
        Option("--workers", "-n", min=1, max=1024, metavar="N", help="How many. By default one a GPU, or 1."),
    ] = None,
    replica_size: Annotated[
        int | None,
        Option(min=1, max=1024, metavar="K", help="Each K of them are one process group, which shards the model."),
    ] = None,
    module: Annotated[bool, Option("--module", "-m", help="SCRIPT is a module, as for python -m.")] = False,
    controller: Annotated[
        str | None,
        Option(envvar="ELF_CONTROLLER", metavar="HOST:PORT", help="Use this controller instead of starting one."),
    ] = None,
    job: Annotated[
        str, Option(envvar=["ELF_JOB", "SLURM_JOB_ID"], metavar="NAME", help="The job to start or join.")
    ] = "default",
    initial_workers: Annotated[
        int | None,
        Option(
            envvar="ELF_INITIAL_WORKERS",
            min=1,
            metavar="COUNT",
            help="How many workers, on all hosts, the first step waits for. By default N.",
        ),
    ] = None,
    max_restarts: Annotated[
        int, Option(min=0, metavar="K", help="How often each worker, or replica, is restarted after a crash.")
    ] = 3,
    grace: Annotated[
        float, Option(parser=duration, metavar="SECONDS", help="How long workers get to leave before they are killed.")
    ] = 60,
    job_failed_code: Annotated[
        int,
        Option(
            envvar="ELF_JOB_FAILED_CODE",
            min=1,
            max=255,
            metavar="CODE",
            help="The exit code if elf has stopped the job for good, so that starting again is no use.",
        ),
    ] = 1,
    controller_wait: Annotated[
        float,
        Option(
            envvar="ELF_CONTROLLER_WAIT",
            parser=duration,
            metavar="SECONDS",
            help="How long a named controller has to answer at the start, and a lost worker to rescue a failed job.",
        ),
    ] = DEFAULT_CONTROLLER_WAIT,
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help=f"Where its own controller listens. By default {DEFAULT_CONTROLLER}, or else a free port.",
        ),
    ] = None,
    http: HttpOption = None,
    state: StateOption = None,
    lease: Annotated[
        float | None, Option(parser=duration, metavar="SECONDS", help=f"{LEASE_HELP} By default {DEFAULT_LEASE:g}.")
    ] = None,
    insecure: InsecureOption = False,
    log_format: LogFormatOption = None,
) -> int:
    """Start workers here, and a controller unless one is named.

    Labels each worker's output, restarts those that crash, and passes signals on.

    Exits 0 if the job finished and no worker here failed at saving its result. Otherwise: 130 after Ctrl-C, 143 after
    SIGTERM, 75 if its workers left the job, and 1 after a failure.
    """
    require_linux()
    use_log_format(log_format)
    program = ["-m", script] if module else [expand_home(script)]
    config = LaunchConfig(
        program,
        args or [],
        job.strip(),
        workers,
        initial_workers,
        max_restarts,
        grace,
        replica_size,
        job_failed_code,
        controller_wait,
    )
    if controller is None:
        lease = DEFAULT_LEASE if lease is None else lease
        with closing(start_own_controller(listen, state=state, lease=lease, http=http, insecure=insecure)) as own:
            return launch(config, own)
    for flag, value in {"--listen": listen, "--http": http, "--state": state, "--lease": lease}.items():
        if value is not None:
            raise UsageError(f"{flag} is for a controller of its own, but --controller or ELF_CONTROLLER names one")
    return launch(config, controller)
