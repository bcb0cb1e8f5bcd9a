"""The controller as users get it in Python. The commands use `Server` itself, which can do more."""

from os import PathLike
from typing import Self

from elf_controller._server.server import Server
from elf_controller._server.settings import DEFAULT_LEASE, Settings


class Controller:
    """A running controller, as `create_controller` returns it.

    Attributes:
        address: The HOST:PORT that it listens on.
        http_address: The HOST:PORT of the dashboard and the metrics, or None.
    """

    def __init__(self, settings: Settings) -> None:
        self._server = Server(settings)
        self.address = self._server.address
        self.http_address = self._server.http_address

    def stop(self) -> None:
        """Stops serving. Workers go on training, and find a controller that is started on the same state."""
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def create_controller(
    address: str = "127.0.0.1:0",
    *,
    state: str | PathLike[str] | None = None,
    lease: float = DEFAULT_LEASE,
    http: str | None = None,
    tls_cert: str | PathLike[str] | None = None,
    tls_key: str | PathLike[str] | None = None,
    insecure: bool = False,
) -> Controller:
    """Starts a controller on a thread of this process. If `ELF_TOKEN` is set, its clients need the same.

    Args:
        address: Where to listen. Port 0 takes a free one; the result's `address` says which.
        state: The SQLite file that lets jobs outlive this controller. With none, they are kept in memory.
        lease: Seconds of silence after which a worker counts as lost.
        http: Where to serve the dashboard and Prometheus metrics; see the result's `http_address`.
        tls_cert: A PEM certificate chain, to serve both over TLS. Clients then need `ELF_TLS_CA`.
        tls_key: That certificate's PEM private key.
        insecure: Allows listening beyond loopback with no `ELF_TOKEN`.
    """
    return Controller(
        Settings.parse(
            address, state=state, lease=lease, http=http, tls_cert=tls_cert, tls_key=tls_key, insecure=insecure
        )
    )
