"""`elf controller`: runs a controller until it is stopped."""

import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from elf_controller._cli.options import (
    LEASE_HELP,
    HttpOption,
    InsecureOption,
    LogFormatOption,
    StateOption,
    duration,
    use_log_format,
)
from elf_controller._server.server import Server
from elf_controller._server.settings import DEFAULT_LEASE, Settings
from elf_proto._address import DEFAULT_CONTROLLER, Address
from elf_proto._log import get_logger


def controller(
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where workers and commands reach it. Port 0 takes a free one.")
    ] = DEFAULT_CONTROLLER,
    state: StateOption = None,
    lease: Annotated[float, Option(parser=duration, metavar="SECONDS", help=LEASE_HELP)] = DEFAULT_LEASE,
    http: HttpOption = None,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="Serve gRPC and HTTP over TLS, with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="The certificate's PEM private key.")] = None,
    insecure: InsecureOption = False,
    log_format: LogFormatOption = None,
    # The chart's own: this Pod's name, the folder of its service account, and where the kubelet probes it.
    pod: Annotated[str | None, Option(hidden=True)] = None,
    pod_account: Annotated[Path, Option(hidden=True)] = Path("/var/run/secrets/kubernetes.io/serviceaccount"),
    pod_probe: Annotated[str, Option(hidden=True)] = "0.0.0.0:29602",
) -> None:
    """Run the controller, for any number of jobs.

    It runs until SIGTERM or Ctrl-C. Workers go on training while it is down.
    """
    use_log_format(log_format)
    log = get_logger()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        settings = Settings.parse(
            listen, state=state, lease=lease, http=http, tls_cert=tls_cert, tls_key=tls_key, insecure=insecure
        )
        if pod is None:
            with closing(Server(settings)) as server:
                server.log_addresses()
                server.wait()
        else:
            from elf_controller._server.kubernetes.candidate import Candidate

            Candidate(settings, pod, pod_account).run(Address.parse(pod_probe))
    except KeyboardInterrupt:
        log.info("stopped")
