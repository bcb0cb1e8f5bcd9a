"""Shuts gloo's listening port to strangers.

Gloo listens for as long as its group lives, and keeps a descriptor for every connection that is not a peer's. Closing
the socket under it would end the process, so the kernel is told to drop what arrives there.
"""

import ctypes
import os
import socket
import struct
from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Store

_SO_ATTACH_FILTER = 26
_DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # the BPF program "return 0"
_ADDRESS_BYTES = 128


class RecordingStore(Store):
    """Notes what gloo publishes, since it has no other way to say where it listens."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.published = b""
        self._store = store

    def set(self, key: str, value: str | bytes) -> None:
        self.published += value.encode() if isinstance(value, str) else bytes(value)
        self._store.set(key, value)  # type: ignore[arg-type]

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._store.wait(list(keys))

    def check(self, keys: Sequence[str]) -> bool:
        return self._store.check(list(keys))


def shut_port(published: bytes) -> None:
    """Call once all peers are connected. Where the socket is not found, or takes no filter, the port stays open."""
    libc = ctypes.CDLL(None)
    descriptors = os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else []
    addresses = {number: _listening_address(libc, number) for number in map(int, descriptors)}
    # The first, since the padding that follows the address is stale memory.
    if found := [(published.index(each), number) for number, each in addresses.items() if each and each in published]:
        program = struct.pack("HP", 1, ctypes.addressof(_DROP_ALL))
        libc.setsockopt(min(found)[1], socket.SOL_SOCKET, _SO_ATTACH_FILTER, program, len(program))


def _listening_address(libc: ctypes.CDLL, descriptor: int) -> bytes:
    """As a `sockaddr`. A Python socket around another's descriptor could change its mode, or close it."""
    listens, size = ctypes.c_int(), ctypes.c_uint(ctypes.sizeof(ctypes.c_int))
    libc.getsockopt(descriptor, socket.SOL_SOCKET, socket.SO_ACCEPTCONN, ctypes.byref(listens), ctypes.byref(size))
    address, size = ctypes.create_string_buffer(_ADDRESS_BYTES), ctypes.c_uint(_ADDRESS_BYTES)
    if not listens.value or libc.getsockname(descriptor, address, ctypes.byref(size)):
        return b""
    return address.raw[: size.value]
