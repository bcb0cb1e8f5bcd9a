"""The `elf` command: its arguments, help and exit codes."""

import os
import signal
import sys
from contextlib import closing
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from elf_controller._cli import display
from elf_controller._cli.launcher import Plan, launch, own_controller
from elf_controller._cli.operator import Operator
from elf_controller._server.server import create_controller
from elf_proto._address import DEFAULT_CONTROLLER
from elf_proto._errors import ElfError, UsageError
from elf_proto._log import get_logger, printable

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


class LogFormat(StrEnum):
    text = "text"
    json = "json"


ControllerOption = Annotated[
    str, Option("--controller", envvar="ELF_CONTROLLER", metavar="HOST:PORT", help="The controller to ask.")
]
JobOption = Annotated[str, Option("--job", envvar="ELF_JOB", metavar="NAME", help="Only this job.", show_default=False)]
StateOption = Annotated[
    Path | None, Option(metavar="FILE", help="Keep jobs in this SQLite file, so that they outlive the controller.")
]
HttpOption = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Serve the dashboard at / and Prometheus metrics at /metrics.")
]
InsecureOption = Annotated[bool, Option("--insecure", help="Allow listening beyond loopback with no ELF_TOKEN.")]
LogFormatOption = Annotated[
    LogFormat | None, Option(case_sensitive=False, help="Overrides ELF_LOG_FORMAT; text if neither is set.")
]
_LEASE_HELP = "How long a worker may be silent before it counts as lost."


def main() -> NoReturn:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="elf", standalone_mode=False))
    except (ElfError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except Exception as error:
        if os.environ.get("ELF_LOG_LEVEL") == "debug":
            raise
        _fail(f"unexpected {error!r}; ELF_LOG_LEVEL=debug shows where", 1)


def _fail(message: str, code: int) -> NoReturn:
    print(f"elf: {printable(message)}", file=sys.stderr)
    sys.exit(code)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"elf {metadata.version('elf-train')}")
        raise typer.Exit


def _use(log_format: LogFormat | None) -> None:
    if log_format:
        os.environ["ELF_LOG_FORMAT"] = log_format.value  # workers inherit it


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def elf(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Elastic training for PyTorch.

    Where the controller has an ELF_TOKEN, every command needs the same. Where it has TLS, ELF_TLS_CA names the
    certificate to trust.

    Exits 0 on success, 1 on failure, and 2 if the command line or a setting is wrong.
    """


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, Argument(metavar="SCRIPT", help="The training script.")],
    args: Annotated[list[str] | None, Argument(metavar="ARGS", help="Passed to the script as is.")] = None,
    workers: Annotated[
        int | None,
        Option("--workers", "-n", min=1, max=1024, metavar="N", help="How many. By default one a GPU, or 1."),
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
        int, Option(min=0, metavar="K", help="How often each worker is restarted after a crash.")
    ] = 3,
    grace: Annotated[
        int, Option(min=0, metavar="SECONDS", help="How long workers get to leave before they are killed.")
    ] = 60,
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help=f"Where its own controller listens. By default {DEFAULT_CONTROLLER}, or else a free port.",
        ),
    ] = None,
    http: HttpOption = None,
    state: StateOption = None,
    lease: Annotated[float | None, Option(metavar="SECONDS", help=f"{_LEASE_HELP} By default 10.")] = None,
    insecure: InsecureOption = False,
    log_format: LogFormatOption = None,
) -> int:
    """Start workers here, and a controller unless one is named.

    Labels each worker's output, restarts those that crash, and passes signals on.

    Exits 0 if the job finished. Otherwise: 130 after Ctrl-C, 143 after SIGTERM, 75 if its workers left the job,
    and 1 after a failure.
    """
    _use(log_format)
    program = ["-m", script] if module else [script]
    plan = Plan(program, args or [], job.strip(), workers, initial_workers, max_restarts, grace)
    if controller is None:
        lease = 10.0 if lease is None else lease
        with own_controller(listen, state=state, lease=lease, http=http, insecure=insecure) as own:
            return launch(plan, own)
    for flag, value in {"--listen": listen, "--http": http, "--state": state, "--lease": lease}.items():
        if value is not None:
            raise UsageError(f"{flag} is for a controller of its own, but --controller or ELF_CONTROLLER names one")
    return launch(plan, controller)


@app.command()
def controller(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where workers and commands reach it. Port 0 takes a free one.")
    ] = DEFAULT_CONTROLLER,
    state: StateOption = None,
    lease: Annotated[float, Option(metavar="SECONDS", help=_LEASE_HELP)] = 10.0,
    http: HttpOption = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="Serve gRPC and HTTP over TLS, with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's PEM private key.")] = None,
    insecure: InsecureOption = False,
    log_format: LogFormatOption = None,
) -> None:
    """Run the controller, for any number of jobs.

    It runs until SIGTERM or Ctrl-C. Workers go on training while it is down.
    """
    _use(log_format)
    log = get_logger()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with create_controller(
            listen, state=state, lease=lease, http=http, tls_cert=tls_cert, tls_key=tls_key, insecure=insecure
        ) as running:
            running._announce()
            running._wait()
    except KeyboardInterrupt:
        log.info("stopped")


@app.command()
def status(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: JobOption = "",
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    watch: Annotated[bool, Option("--watch", "-w", help="Refresh every second, until Ctrl-C.")] = False,
) -> None:
    """Show the jobs, their progress and their workers."""
    with closing(Operator(controller)) as operator:
        display.show_jobs(operator.watch_jobs(job) if watch else [operator.jobs(job)], json, live=watch)


@app.command()
def events(
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: JobOption = "",
    json: Annotated[bool, Option("--json", help="Print one JSON object a line.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new events, until Ctrl-C.")] = False,
) -> None:
    """Show joins, leaves and failures, each with its reason."""
    with closing(Operator(controller)) as operator:
        display.show_events(operator.follow_events(job) if follow else operator.events(job), json)


@app.command()
def remove(
    worker: Annotated[str, Argument(metavar="WORKER", help="Its name, as `elf status` shows it.")],
    controller: ControllerOption = DEFAULT_CONTROLLER,
    job: JobOption = "",
) -> None:
    """Ask a worker to leave its job.

    It trains on until the others are ready to do without it, and then exits with 75.
    """
    with closing(Operator(controller)) as operator:
        operator.remove(job, worker)
    print(f"asked {worker.strip()} to leave")


@app.command()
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
    with closing(Operator(controller)) as operator:
        operator.forget(job)
    print(f"forgot {job}")
