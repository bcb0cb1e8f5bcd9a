"""A worker's gRPC stream to the controller: reports go up, and orders come down."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from elf._client.relay import KeyRelay
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import ControllerError

_RETRY_SECONDS = 0.05
_STOP_SECONDS = 5.0
_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class StreamCallbacks(NamedTuple):
    report: Callable[[], tuple[pb.Hello, pb.Report]]  # the hello is a new object whenever it has changed
    heartbeat_seconds: Callable[[], float]
    on_orders: Callable[[pb.Orders], None]
    on_disconnect: Callable[[], None]


class ControllerStream:
    """Keeps one identity's stream open, on a thread, until it is dismissed or closed."""

    def __init__(self, client: Client, callbacks: StreamCallbacks) -> None:
        self.down_since: float | None = time.monotonic()
        self.error = ControllerError(f"no controller answers at {client.address}")
        self.rejected = False  # for good, and `error` says why
        self.relay = KeyRelay(self.report_now)  # a new one for each call
        self._client, self._callbacks = client, callbacks
        self._answered = self._failed = False
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()  # true for a report, false for the call's end
        self._call: Any = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="elf-stream", daemon=True)
        self._thread.start()

    @property
    def never_got_through(self) -> bool:
        return self._failed and not self._answered

    def report_now(self) -> None:
        """Safe in a signal handler."""
        self._wakeups.put(True)

    def close(self) -> None:
        self._closed.set()
        if self._call:
            self._call.cancel()
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        while True:
            wakeups = self._wakeups = queue.SimpleQueue()
            try:
                self._attend(wakeups)
            except grpc.RpcError as error:
                self.error, self._failed = self._client.explain(error), True
                self.rejected = not self._answered and error.code() not in _TRANSIENT
            wakeups.put(False)
            self.relay.close()
            self.relay = KeyRelay(self.report_now)
            self.down_since = self.down_since or time.monotonic()
            self._callbacks.on_disconnect()
            if self.rejected or self._closed.wait(_RETRY_SECONDS):
                return

    def _attend(self, wakeups: "queue.SimpleQueue[bool]") -> None:
        self._call = self._client.stub.Attend(self._reports(wakeups, self.relay), metadata=self._client.metadata)
        if self._closed.is_set():
            self._call.cancel()
        for orders in self._call:
            self._answered, self.down_since = True, None
            if orders.HasField("dismissal"):
                self._closed.set()
            self.relay.on_orders(orders)
            self._callbacks.on_orders(orders)

    def _reports(self, wakeups: "queue.SimpleQueue[bool]", relay: KeyRelay) -> Iterator[pb.Report]:
        said = None
        while True:
            hello, report = self._callbacks.report()
            if said:
                relay.fill(report)
            if hello is not said:
                report.hello.CopyFrom(said := hello)
            yield report
            with suppress(queue.Empty):
                going_on = wakeups.get(timeout=self._callbacks.heartbeat_seconds())
                while going_on and not wakeups.empty():
                    going_on = wakeups.get()
                if not going_on:
                    return
