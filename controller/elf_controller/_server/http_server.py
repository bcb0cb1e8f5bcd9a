"""The HTTP side: the dashboard at /, its data at /data, and Prometheus metrics at /metrics."""

import asyncio
import json
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest

from elf_controller._server.dashboard import dashboard
from elf_controller._server.dashboard_page import load_page
from elf_controller._server.dashboard_viewers import Viewers
from elf_controller._server.manager import JobManager
from elf_controller._server.metrics import MetricsSnapshot
from elf_controller._server.security import TokenAuth
from elf_controller._server.views import to_jsonable
from elf_proto._address import Address
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger

MAX_CONNECTIONS = 64
_CONNECTION_SECONDS = 10
_LINE_BYTES = 1 << 16  # a browser sends the cookies of every other server on localhost


@asynccontextmanager
async def serve_http(
    address: Address, manager: JobManager, viewers: Viewers, auth: TokenAuth, tls: ssl.SSLContext | None
) -> AsyncIterator[Address]:
    """Serves on the running loop, and gives the address that it has bound."""
    # Nothing about requests is logged: the page makes one a second, and someone may paste a token into a URL.
    silent = logging.Logger(__name__)
    silent.disabled = True
    runner = web.AppRunner(
        _Handlers(manager, auth, viewers, loopback_only=auth.is_open and address.is_loopback).application(),
        access_log=None,
        logger=silent,
        handler_cancellation=True,
        shutdown_timeout=1,
        max_line_size=_LINE_BYTES,
        max_field_size=_LINE_BYTES,
    )
    with _Listener(socket.AF_INET6 if ":" in address.host else socket.AF_INET) as listener:
        await runner.setup()
        try:
            try:
                listener.bind(address)
                await web.SockSite(runner, listener, ssl_context=tls, backlog=MAX_CONNECTIONS).start()
            except OSError as error:
                raise ControllerError(f"cannot serve HTTP on {address}: {error.strerror}") from None
            yield address._replace(port=listener.getsockname()[1])
            await viewers.see_off()
        finally:
            listener.cut_off_all()
            await runner.cleanup()


class _Listener(socket.socket):
    """Limits the number of connections and the life of each. aiohttp sees one only after its TLS handshake."""

    def __init__(self, family: socket.AddressFamily) -> None:
        super().__init__(family)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._accepted: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        connection, peer = super().accept()
        self._accepted = [other for other in self._accepted if other.fileno() != -1]  # those not closed since
        if len(self._accepted) >= MAX_CONNECTIONS:
            connection.close()
            raise ConnectionAbortedError  # which the event loop takes for a client that gave up
        self._accepted.append(connection)
        asyncio.get_running_loop().call_later(_CONNECTION_SECONDS, _cut_off, connection)
        return connection, peer

    def cut_off_all(self) -> None:
        for connection in self._accepted:
            _cut_off(connection)


def _cut_off(connection: socket.socket) -> None:
    """Its transport then finds it ended, and closes it."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _Handlers:
    """Job data is copied on the event loop and rendered on a thread, so that a large answer holds up no job."""

    def __init__(self, manager: JobManager, auth: TokenAuth, viewers: Viewers, *, loopback_only: bool) -> None:
        self._manager, self._auth, self._viewers, self._loopback_only = manager, auth, viewers, loopback_only
        self._html, content_policy = load_page()
        self._headers = {
            "Server": "elf",
            "Content-Security-Policy": content_policy,
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
        self._one_at_a_time = asyncio.Lock()  # or the copies for many clients would add up in one turn of the loop

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._respond])
        application.router.add_get("/", self._page)
        application.router.add_get("/data", self._job_data(self._data))
        application.router.add_get("/metrics", self._job_data(self._metrics))
        return application

    async def _page(self, _request: web.Request) -> web.Response:
        return _response("text/html; charset=utf-8", self._html)

    async def _data(self, request: web.Request) -> web.Response:
        if (page := request.query.get("page")) and request.transport:
            self._viewers.note_poll(page, request.transport.get_extra_info("socket"))
        data = dashboard(self._manager.jobs, request.query.get("job", ""), self._viewers)
        return _response("application/json", await asyncio.to_thread(lambda: json.dumps(to_jsonable(data)).encode()))

    async def _metrics(self, _request: web.Request) -> web.Response:
        snapshot = MetricsSnapshot(self._manager.jobs.values())
        return _response("text/plain; version=0.0.4; charset=utf-8", await asyncio.to_thread(generate_latest, snapshot))

    def _job_data(self, handler: Handler) -> Handler:
        """Wraps a handler that tells about jobs in the checks of who may read that."""

        async def checked(request: web.Request) -> web.StreamResponse:
            if rejection := self._auth.rejection(request.headers.get("Authorization", "")):
                response = _error(HTTPStatus.UNAUTHORIZED, rejection)
                response.headers["WWW-Authenticate"] = "Bearer"
                return response
            if self._loopback_only and not _asks_for_loopback(request):
                return _error(HTTPStatus.FORBIDDEN, "without ELF_TOKEN, this answers to localhost only")
            async with self._one_at_a_time:
                return await handler(request)

        return checked

    @web.middleware
    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            is_get = request.method == "GET"
            response = await handler(request) if is_get else _error(HTTPStatus.NOT_IMPLEMENTED, "there is only GET")
        except web.HTTPNotFound:
            response = _error(HTTPStatus.NOT_FOUND, "there are /, /data and /metrics")
        except Exception as error:
            get_logger().warning("an HTTP request failed", error=type(error).__name__)
            response = _error(HTTPStatus.INTERNAL_SERVER_ERROR, "the request failed")
        response.headers.update(self._headers)
        response.force_close()  # a later request on this connection could run into its deadline
        return response


def _response(content_type: str, body: bytes) -> web.Response:
    return web.Response(body=body, headers={"Content-Type": content_type})


def _error(status: HTTPStatus, reason: str) -> web.Response:
    return web.Response(status=status, text=f"{reason}\n")


def _asks_for_loopback(request: web.Request) -> bool:
    """Any web site can point its own name at 127.0.0.1, and would then be allowed to read our answers."""
    return Address(urlsplit(f"//{request.headers.get('Host', 'localhost')}").hostname or "", 0).is_loopback
