"""The gRPC server, on a thread with an event loop of its own."""

import asyncio
import math
import threading
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from os import PathLike
from typing import Self

from elf_controller._server.grpc_server import serve_grpc
from elf_controller._server.manager import JobManager
from elf_controller._server.security import Tls, TokenAuth
from elf_controller._server.storage import Storage
from elf_proto._address import Address
from elf_proto._client import prepare_grpc
from elf_proto._errors import UsageError
from elf_proto._log import get_logger

_START_STOP_SECONDS = 60
_SIGNAL_SECONDS = 0.2
_WIND_UP_SECONDS = 5


class Controller:
    """A running controller, as `create_controller` returns it.

    Attributes:
        address: The HOST:PORT that it listens on.
        http_address: The HOST:PORT of the dashboard and the metrics, or None.
    """

    def __init__(self, settings: "_Settings") -> None:
        self.address = ""
        self.http_address: str | None = None
        self._settings = settings
        self._started: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="elf-controller", daemon=True)
        self._thread.start()
        self._started.result(_START_STOP_SECONDS)

    def stop(self) -> None:
        """Stops serving. Workers go on training, and find a controller that is started on the same state."""
        with suppress(RuntimeError):  # its loop has ended already
            self._loop.call_soon_threadsafe(self._manager.stop)
        self._thread.join(_START_STOP_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _announce(self) -> None:
        scheme = "https" if self._settings.tls else "http"
        dashboard = {"dashboard": f"{scheme}://{self.http_address}/"} if self.http_address else {}
        get_logger().info("listening", address=self.address, **dashboard)

    def _wait(self) -> None:
        """Until it has stopped. Raises why, if it was not asked to."""
        # In slices, since a signal that lands on another thread does not wake this one.
        while not wait([self._ended], _SIGNAL_SECONDS).done:
            pass
        self._ended.result()

    def _run(self) -> None:
        try:
            # Not the loop that the program may have chosen: uvloop would bypass the limits on HTTP connections.
            with (
                closing(Storage(self._settings.state)) as storage,
                asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner,
            ):
                runner.run(self._serve(storage))
        except Exception as error:
            (self._ended if self._started.done() else self._started).set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, storage: Storage) -> None:
        settings, tls = self._settings, self._settings.tls
        if settings.http:  # aiohttp is slow to import, so only if it is needed, and before any lease runs
            from elf_controller._server.http_server import serve_http
        self._loop, self._manager = asyncio.get_running_loop(), JobManager(storage, settings.lease)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_wind_up)
            if settings.http:
                http = serve_http(settings.http, self._manager, settings.auth, tls.http if tls else None)
                self.http_address = str(await stack.enter_async_context(http))
            grpc = serve_grpc(settings.listen, self._manager, settings.auth, tls.grpc if tls else None)
            self.address = str(await stack.enter_async_context(grpc))
            self._started.set_result(None)
            await self._manager.run()


async def _wind_up() -> None:
    """Calls outlive their server a little, and gRPC prints a traceback for each that the loop's end cancels."""
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=_WIND_UP_SECONDS)


@dataclass(frozen=True)
class _Settings:
    listen: Address
    http: Address | None
    state: str | PathLike[str] | None
    lease: float
    auth: TokenAuth
    tls: Tls | None


def create_controller(
    address: str = "127.0.0.1:0",
    *,
    state: str | PathLike[str] | None = None,
    lease: float = 10.0,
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
    if not (isinstance(lease, int | float) and 0 < lease < math.inf):
        raise UsageError(f"the lease must be a positive number of seconds, not {lease!r}")
    listen, web, auth = Address.parse(address), None if http is None else Address.parse(http), TokenAuth()
    for exposed in filter(None, (listen, web)):
        auth.check_exposure(exposed, insecure)
    prepare_grpc()
    tls = None if tls_cert is None and tls_key is None else Tls(tls_cert, tls_key)
    return Controller(_Settings(listen, web, state, lease, auth, tls))
