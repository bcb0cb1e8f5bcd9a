"""What a child that is forked from a worker must give up: it is not the member, and must not hide the member's death.

The child has copies of all descriptors but only the thread that forked, so nothing that runs in it may take a lock.
"""

import ctypes
import functools
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakMethod

_methods: set[WeakMethod[Callable[[], None]]] = set()
_withheld: set[int] = set()
_forking = threading.local()


def in_child(method: Callable[[], None]) -> None:
    """Calls that bound method in each child that is forked while its object lives, before any signal is handled."""
    _register()
    _methods.add(WeakMethod(method, _methods.discard))


@contextmanager
def withheld(descriptor: int) -> Iterator[None]:
    """A child that is forked meanwhile does not get that file, nor its lock."""
    _register()
    _withheld.add(descriptor)
    try:
        yield
    finally:
        _withheld.discard(descriptor)


def never_destroy(value: object) -> None:
    """In a child, even at its exit: for an object whose destructor would act on what the parent still uses."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def drop_grpc_connections(port: int) -> None:
    """In a child: its copies of those to that port. gRPC does not say which they are, so they are searched for."""
    with suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if _is_grpc_connection(descriptor, port):
                _drop(descriptor)


def _is_grpc_connection(descriptor: int, port: int) -> bool:
    try:
        # Without SOCK_NONBLOCK, `socket.setdefaulttimeout` would change the mode of a socket that the parent shares.
        view = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    except OSError:
        return False
    try:
        # gRPC sets this option for its keep-alives, which tells its connections from the user's own to such a port.
        return bool(view.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)) and view.getpeername()[1] == port
    except OSError:
        return False
    finally:
        view.detach()


def _drop(descriptor: int) -> None:
    """Its number stays taken, since its owner may yet close it."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, descriptor, inheritable=False)
    os.close(null)


@functools.cache
def _register() -> None:
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_start_child)


def _block_signals() -> None:
    """Python forgets a signal that reaches a child before these hooks have run. A blocked one waits in the kernel."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])  # first, since the next call may run a handler
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])


def _unblock_signals() -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:  # else the hooks were registered during this fork
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_child() -> None:
    try:
        while _withheld:
            _drop(_withheld.pop())
        while _methods:
            if method := _methods.pop()():
                method()
    finally:
        _unblock_signals()
