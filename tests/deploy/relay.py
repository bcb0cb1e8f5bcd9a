"""A TCP connection's way over a network that can go silent."""

import socket
import threading
from contextlib import suppress


class Relay:
    """For each connection, `route()` gives where it leads and the link that it crosses, or None to turn it away.

    A link is an Event. While it is clear, nothing gets through, not even a close. What was sent arrives late.
    """

    def __init__(self, address, route):
        self._listener, self._route = socket.create_server(address), route
        self.port = self._listener.getsockname()[1]
        _in_background(self._accept)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                _in_background(self._carry, self._listener.accept()[0])

    def _carry(self, near):
        with near, suppress(OSError):
            if route := self._route():
                target, link = route
                link.wait()
                with socket.create_connection(target) as far:
                    back = _in_background(_pump, far, near, link)
                    _pump(near, far, link)
                    back.join()


def _pump(source, sink, link):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            link.wait()
            sink.sendall(data)
    link.wait()
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _in_background(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread
