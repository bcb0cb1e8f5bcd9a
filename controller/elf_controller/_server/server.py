"""The gRPC server, on a thread with an event loop of its own."""

import asyncio
import math
import threading
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass
from os import PathLike
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from elf_controller._server.http import HttpServer
from elf_controller._server.manager import JobManager
from elf_controller._server.security import Tls, TokenAuth, TokenInterceptor
from elf_controller._server.service import ControllerService
from elf_controller._server.storage import Storage
from elf_proto._address import Address
from elf_proto._client import prepare_grpc
from elf_proto._errors import ControllerError, UsageError
from elf_proto._limits import MAX_MESSAGE_BYTES
from elf_proto._log import get_logger
from elf_proto.elf_pb2 import DESCRIPTOR
from elf_proto.elf_pb2_grpc import add_ControllerServicer_to_server

_START_STOP_SECONDS = 60
_SIGNAL_SECONDS = 0.2
_WIND_UP_SECONDS = 5

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second controller would share the port in silence
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # Leases judge silence. If gRPC closed a silent connection first, a partition would pass for a death.
    ("grpc.keepalive_timeout_ms", 3_600_000),
    # Thousands of workers may call in the same instant.
    ("grpc.server.max_pending_requests", 20_000),
    ("grpc.server.max_pending_requests_hard_limit", 40_000),
]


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
            with closing(Storage(self._settings.state)) as storage:
                asyncio.run(self._serve(storage))
        except Exception as error:
            (self._ended if self._started.done() else self._started).set_exception(error)
        else:
            self._ended.set_result(None)

    async def _serve(self, storage: Storage) -> None:
        settings = self._settings
        self._loop, self._manager = asyncio.get_running_loop(), JobManager(storage, settings.lease)
        async with AsyncExitStack() as stack:
            if settings.http:
                tls = settings.tls.http if settings.tls else None
                http = HttpServer(settings.http, self._manager, settings.auth, tls)
                stack.callback(http.close)
                self.http_address = str(http.address)
            server = await _grpc_server(self._manager, settings.auth)
            self.address = str(_bind(server, settings.listen, settings.tls))
            await server.start()
            stack.push_async_callback(_stop, server)
            self._started.set_result(None)
            await self._manager.run()


@dataclass(frozen=True)
class _Settings:
    listen: Address
    http: Address | None
    state: str | PathLike[str] | None
    lease: float
    auth: TokenAuth
    tls: Tls | None


async def _grpc_server(manager: JobManager, auth: TokenAuth) -> grpc.aio.Server:
    server = grpc.aio.server(options=_OPTIONS, interceptors=[] if auth.is_open else [TokenInterceptor(auth)])
    add_ControllerServicer_to_server(ControllerService(manager), server)  # type: ignore[arg-type]
    service = DESCRIPTOR.services_by_name["Controller"].full_name
    checks = health.aio.HealthServicer()
    await checks.set(service, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    return server


async def _stop(server: grpc.aio.Server) -> None:
    await server.stop(None)
    # Its calls are still winding up, and gRPC prints a traceback for each that the loop's end cancels.
    if calls := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(calls, timeout=_WIND_UP_SECONDS)


def _bind(server: grpc.aio.Server, address: Address, tls: Tls | None) -> Address:
    try:
        port = server.add_secure_port(str(address), tls.grpc) if tls else server.add_insecure_port(str(address))
    except RuntimeError:
        raise ControllerError(
            f"cannot listen on {address}: the port is in use, or the address is not this host's"
        ) from None
    return address._replace(port=port)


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
