"""A worker's connections to the controller: its stream, and the rendezvous keys of a generation."""

import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import grpc
from torch._C._distributed_c10d import Store

from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import ControllerError

_RETRY_SECONDS = 0.05
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class Link:
    """Keeps one identity's stream open, on a thread, until it is dismissed or closed."""

    def __init__(
        self,
        client: Client,
        hello: pb.Hello,
        report: Callable[[], pb.Report],
        on_orders: Callable[[pb.Orders], None],
        on_loss: Callable[[], None],
    ) -> None:
        self.heartbeat_seconds = 0.1
        self.answered = False
        self.down_since: float | None = time.monotonic()
        self.error = ControllerError(f"no controller answers at {client.address}")
        self.turned_down = False
        self._client, self._hello = client, hello
        self._report, self._on_orders, self._on_loss = report, on_orders, on_loss
        self._nudges: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._call: Any = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="elf-link", daemon=True)
        self._thread.start()

    def nudge(self) -> None:
        """Sends a report now. Safe in a signal handler."""
        self._nudges.put(True)

    def close(self) -> None:
        self._closed.set()
        if self._call:
            self._call.cancel()
        self._thread.join(5)

    def _run(self) -> None:
        while True:
            self._nudges = queue.SimpleQueue()
            nudges = self._nudges
            try:
                self._attend(nudges)
            except grpc.RpcError as error:
                self.error = self._client.explain(error)
                self.turned_down = not self.answered and error.code() not in _PASSING
            nudges.put(False)
            self.down_since = self.down_since or time.monotonic()
            self._on_loss()
            if self.turned_down or self._closed.wait(_RETRY_SECONDS):
                return

    def _attend(self, nudges: "queue.SimpleQueue[bool]") -> None:
        self._call = self._client.stub.Attend(self._reports(nudges), metadata=self._client.metadata)
        if self._closed.is_set():
            self._call.cancel()
        for orders in self._call:
            self.answered, self.down_since = True, None
            if orders.HasField("dismissal"):
                self._closed.set()
            self._on_orders(orders)

    def _reports(self, nudges: "queue.SimpleQueue[bool]") -> Iterator[pb.Report]:
        first = self._report()
        first.hello.CopyFrom(self._hello)
        yield first
        while True:
            with suppress(queue.Empty):
                going_on = nudges.get(timeout=self.heartbeat_seconds)
                while going_on and not nudges.empty():
                    going_on = nudges.get()
                if not going_on:
                    return
            yield self._report()


class KeyStore(Store):
    """The store through which one generation's members find each other. Its keys live in the controller."""

    def __init__(self, client: Client, rendezvous: pb.Rendezvous, timeout: float) -> None:
        super().__init__()
        self._client, self._rendezvous, self._seconds = client, rendezvous, timeout
        self._values: dict[str, bytes] = {}
        self._fetched = 0

    def set(self, key: str, value: str | bytes) -> None:
        entry = pb.Entry(key=key, value=value.encode() if isinstance(value, str) else bytes(value))
        self._call(self._client.stub.PutKey, pb.PutKeyRequest(rendezvous=self._rendezvous, entry=entry))
        self._values[key] = entry.value

    def get(self, key: str) -> bytes:
        if key not in self._values:
            # The answer has every key put so far, which spares gloo a call for each rank.
            request = pb.GetKeysRequest(rendezvous=self._rendezvous, wait_for=key, skip=self._fetched)
            entries = self._call(self._client.stub.GetKeys, request).entries
            self._fetched += len(entries)
            self._values |= {entry.key: entry.value for entry in entries}
        return self._values[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._values for key in keys)

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, timeout=self._seconds, metadata=self._client.metadata)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(f"a member did not publish its address in {self._seconds:g} s") from None
            raise self._client.explain(error) from None


def own_address(client: Client, host: str | None) -> str:
    """Where peers reach this worker: at `host`, or else at the address that routes to the controller."""
    found = socket.getaddrinfo(host or client.address.host, client.address.port, type=socket.SOCK_DGRAM)
    # Gloo needs one family on all members, so where a name has both, all take IPv4.
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if host:
        return str(address[0])
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # picks a route and sends nothing
        return str(probe.getsockname()[0])
