"""Answers the kubelet. The other ports will not do: a standby has them closed, so that no worker can settle on it."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from elf_proto._address import Address
from elf_proto._errors import ControllerError


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: Address, handler: type[BaseHTTPRequestHandler]) -> None:
        host, port = address
        if host == "0.0.0.0" and socket.has_dualstack_ipv6():  # as gRPC takes it
            self.address_family, host = socket.AF_INET6, "::"
        super().__init__((host, port), handler)

    def handle_error(self, *_: object) -> None:
        """A client that hangs up is no news."""


@contextmanager
def serve_probe(address: Address, is_healthy: Callable[[], bool]) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            self.send_response_only(HTTPStatus.OK if is_healthy() else HTTPStatus.SERVICE_UNAVAILABLE)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    try:
        server = _Server(address, Handler)
    except OSError as error:
        raise ControllerError(f"cannot answer probes on {address}: {error.strerror}") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.1], name="elf-probe", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
