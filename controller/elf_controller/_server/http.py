"""The HTTP side: the dashboard at /, its data at /data, and Prometheus metrics at /metrics."""

import asyncio
import base64
import hashlib
import json
import math
import re
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from socketserver import ThreadingTCPServer
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlsplit

from prometheus_client import generate_latest

from elf_controller._server.manager import JobManager
from elf_controller._server.metrics import Scrape
from elf_controller._server.security import TokenAuth
from elf_controller._server.views import dashboard, to_jsonable
from elf_proto._address import Address
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger

T = TypeVar("T")

MAX_CONNECTIONS = 64
_CONNECTION_SECONDS = 10
_TEXT = "text/plain; charset=utf-8"


class HttpServer(ThreadingTCPServer):
    """Serves on threads of its own, so a slow client holds up no job. Create it on the event loop."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, address: Address, manager: JobManager, auth: TokenAuth, tls: ssl.SSLContext | None) -> None:
        self.manager, self.auth = manager, auth
        self.page = resources.files(__package__).joinpath("dashboard.html").read_bytes()
        self.policy = _content_policy(self.page)
        self._tls, self._loop = tls, asyncio.get_running_loop()
        self._deadlines: dict[socket.socket, float] = {}
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise ControllerError(f"cannot serve HTTP on {address}: {error.strerror}") from None
        self.address = address._replace(port=self.server_address[1])
        threading.Thread(target=self.serve_forever, args=(0.1,), name="elf-http", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        self._cut_off(math.inf)

    def on_loop(self, read: Callable[[], T]) -> T:
        async def call() -> T:
            return read()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(_CONNECTION_SECONDS)

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, peer = self.socket.accept()
        if self._tls:  # the handshake comes with the first read, on the connection's own thread
            connection = self._tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        self._deadlines[connection] = time.monotonic() + _CONNECTION_SECONDS
        return connection, peer

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return len(self._deadlines) <= MAX_CONNECTIONS

    def service_actions(self) -> None:
        self._cut_off(time.monotonic())

    def _cut_off(self, now: float) -> None:
        for connection, deadline in self._deadlines.copy().items():
            if now > deadline:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def close_request(self, request: Any) -> None:
        self._deadlines.pop(request, None)
        request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), OSError):  # clients come and go as they like
            get_logger().warning("an HTTP request failed", error=type(error).__name__)


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer

    def do_GET(self) -> None:
        server = self.server
        path, _, query = self.path.partition("?")
        if path == "/":
            self._send(HTTPStatus.OK, "text/html; charset=utf-8", server.page)
        elif path not in ("/data", "/metrics"):
            self._send(HTTPStatus.NOT_FOUND, _TEXT, b"there are /, /data and /metrics\n")
        elif rejection := server.auth.rejection(self.headers.get("Authorization", "")):
            self._send(HTTPStatus.UNAUTHORIZED, _TEXT, f"{rejection}\n".encode())
        elif server.auth.is_open and server.address.is_loopback and not self._asks_for_loopback():
            self._send(HTTPStatus.FORBIDDEN, _TEXT, b"without ELF_TOKEN, this answers to localhost only\n")
        elif path == "/metrics":
            scrape = server.on_loop(lambda: Scrape(server.manager.jobs.values()))
            self._send(HTTPStatus.OK, "text/plain; version=0.0.4; charset=utf-8", generate_latest(scrape))
        else:
            job = parse_qs(query).get("job", [""])[0]
            data = server.on_loop(lambda: dashboard(server.manager.jobs, job))
            self._send(HTTPStatus.OK, "application/json", json.dumps(to_jsonable(data)).encode())

    def _asks_for_loopback(self) -> bool:
        """Any web site can point its own name at 127.0.0.1, and would then be allowed to read our answers."""
        return Address(urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname or "", 0).is_loopback

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", self.server.policy)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        if status is HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)

    def version_string(self) -> str:
        return "elf"

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged: the page makes one a second, and someone may paste a token into a URL."""


def _content_policy(page: bytes) -> str:
    """Lets the page's own script and style run, and nothing else."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "form-action 'none'"]
    for tag, text in re.findall(rb"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        rules.append(f"{tag.decode()}-src 'sha256-{base64.b64encode(hashlib.sha256(text).digest()).decode()}'")
    return "; ".join(rules)
