"""Runs a worker's collectives in the order of their calls, whether the caller waits for them or not."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

from elf._client.session import Session
from elf._comm.group import CallMismatch, Group
from elf_proto._errors import CollectiveError, UsageError
from elf_proto._log import get_logger

_T = TypeVar("_T")

_EXPLANATION_SECONDS = 5.0


class CallQueue:
    """`group_for(call)` gives the open batch's group, or raises why that call is out of order."""

    def __init__(self, session: Session, worker: str, group_for: Callable[[str], Group]) -> None:
        self._session, self._group_for = session, group_for
        self._log = get_logger(worker=worker)
        self._executor = ThreadPoolExecutor(1, "elf-collectives", initializer=self._note_thread)
        self._thread: threading.Thread | None = None
        self._newest: Future[Any] | None = None
        self._explained: tuple[Group, str] | None = None

    def run(self, call: str, operation: Callable[[Group], _T]) -> _T:
        group = self._group_for(call)
        self.drain()
        return self._attempt(group, call, operation)

    def start(self, call: str, operation: Callable[[Group], _T], done: Callable[[], object] | None) -> Future[_T]:
        group = self._group_for(call)
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()  # the peers count on this call, so it cannot be cancelled

        def run() -> None:
            try:
                try:
                    result = self._attempt(group, call, operation)
                finally:
                    self._call_back(done)
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

        self._newest = future
        self._executor.submit(run)
        return future

    def drain(self, timeout: float | None = None) -> bool:
        """Waits for what was started, and says whether it has ended. Each operation has a deadline of its own."""
        if threading.current_thread() is self._thread:
            raise UsageError("a done callback cannot wait for its worker: it may call execute_async() and leave()")
        while newest := self._newest:
            if wait([newest], timeout).not_done:
                return False
            if self._newest is newest:  # else its callback has started another
                self._newest = None
        return True

    def close(self) -> None:
        self._executor.shutdown()

    def _attempt(self, group: Group, call: str, operation: Callable[[Group], _T]) -> _T:
        try:
            group.inject_fault(call.removesuffix("_v"))
            return operation(group)
        except (CallMismatch, UsageError):
            raise
        except CollectiveError as error:
            raise CollectiveError(self._explain(group)) from error.__cause__
        except BaseException as error:
            # Out of memory, say, or an interrupt. The peers may be waiting for this member's data.
            with suppress(CollectiveError):
                group.fail(f"{call} failed on rank {group.rank}: {error!r:.500}")
            raise

    def _explain(self, group: Group) -> str:
        """Why the batch is lost. Every call in it gets the first answer, whatever has happened to the job since."""
        if self._explained is None or self._explained[0] is not group:
            self._explained = group, self._session.explain(group, _EXPLANATION_SECONDS)
        return self._explained[1]

    def _call_back(self, done: Callable[[], object] | None) -> None:
        try:
            if done is not None:
                done()
        except Exception as error:
            self._log.error("a done callback raised", reason=repr(error))

    def _note_thread(self) -> None:
        self._thread = threading.current_thread()
