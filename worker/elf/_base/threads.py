"""Daemon threads that are used again. The standard library's pools would wait at exit for a call that never returns."""

import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeAlias, TypeVar

from elf_proto._log import get_logger

_T = TypeVar("_T")
_Inbox: TypeAlias = "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]"

_LOWEST_PRIORITY = 19

_idle: list[tuple[threading.Thread, _Inbox]] = []


def call_on_pooled_thread(function: Callable[[], _T], patience: float) -> _T:
    """Calls it on the thread that was used last, or on a new one if all are busy. The caller keeps the deadline.

    A call that outlasts `patience` may be spinning, so its thread then gets the lowest priority.
    """
    try:
        thread, inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(inbox,), name="elf-pool", daemon=True)
        thread.start()
    future: Future[_T] = Future()
    inbox.put((function, future))
    try:
        if wait([future], patience).done:
            _idle.append((thread, inbox))
        else:  # it is never used again, since the threads that it starts would inherit this
            assert thread.native_id
            os.setpriority(os.PRIO_PROCESS, thread.native_id, _LOWEST_PRIORITY)
            get_logger().warning("an abandoned build keeps its memory, and perhaps a core, until this worker exits")
        return future.result()
    finally:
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
