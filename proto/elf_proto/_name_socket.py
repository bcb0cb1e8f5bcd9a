"""How `elf run` learns its workers' names, which a script may choose, and so which of its processes is the leader.

It is an abstract Unix socket, which needs no room on a disk and is reached from a worker's own children too.
"""

import os
import socket
import uuid
from contextlib import suppress

_VARIABLE = "ELF_NAME_SOCKET"
_NAME_BYTES = 4096


def tell_launcher(name: str) -> None:
    """Does nothing if there is no launcher, or no longer one."""
    if address := os.environ.get(_VARIABLE):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(name.encode(), socket.MSG_DONTWAIT, f"\0{address}")


class NameSocket:
    """Keeps what a process that was started with `environment` tells."""

    def __init__(self) -> None:
        address = f"elf-{uuid.uuid4().hex}"
        self.environment = {_VARIABLE: address}
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind(f"\0{address}")

    def collect(self) -> frozenset[str]:
        """The names so far. This closes the socket."""
        names = set()
        with self._socket, suppress(BlockingIOError):
            self._socket.shutdown(socket.SHUT_RD)
            while name := self._socket.recv(_NAME_BYTES):
                names.add(name.decode(errors="replace"))
        return frozenset(names)
