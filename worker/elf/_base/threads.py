"""Daemon threads that are used again. The standard library's pools would wait at exit for a call that never returns."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

_T = TypeVar("_T")
_Inbox: TypeAlias = "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]"

_idle: list[_Inbox] = []


def call_on_pooled_thread(function: Callable[[], _T]) -> _T:
    """Calls it on the thread that was used last, or on a new one if all are busy. The caller keeps the deadline."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="elf-pool", daemon=True).start()
    future: Future[_T] = Future()
    inbox.put((function, future))
    try:
        return future.result()
    finally:
        _idle.append(inbox)
        del future  # which an exception's traceback would tie into a cycle


def _serve(inbox: _Inbox) -> None:
    while True:
        _call(*inbox.get())  # in a frame of its own, so that an idle thread holds on to nothing


def _call(function: Callable[[], _T], future: Future[_T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
        del future
