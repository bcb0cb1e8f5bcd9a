"""How a generation's members find each other: this worker's address, and the store in which they publish theirs."""

import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import grpc
from torch._C._distributed_c10d import Store

from elf._client.relay import KeyRelay
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import UsageError


class RendezvousStore(Store):
    """One generation's keys, which live in the controller. What `relay` does not carry takes a call of its own."""

    def __init__(self, client: Client, relay: KeyRelay, rendezvous: pb.Rendezvous, timeout: float) -> None:
        super().__init__()
        self._client, self._relay, self._rendezvous, self._seconds = client, relay, rendezvous, timeout
        self._values: dict[str, bytes] = {}
        self._fetched = 0

    def set(self, key: str, value: str | bytes) -> None:
        entry = pb.Entry(key=key, value=value.encode() if isinstance(value, str) else bytes(value))
        request = pb.PutKeyRequest(rendezvous=self._rendezvous, entry=entry)
        if not self._relay.put(request):
            self._call(self._client.stub.PutKey, request)
        self._values[key] = entry.value

    def get(self, key: str) -> bytes:
        if key not in self._values:
            # The answer has every key put so far, which spares gloo and a survey a call for each rank.
            request = pb.GetKeysRequest(rendezvous=self._rendezvous, wait_for=key, skip=self._fetched)
            entries = self._call(self._client.stub.GetKeys, request).entries
            self._fetched += len(entries)
            self._values |= {entry.key: entry.value for entry in entries}
        return self._values[key]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        """Asks for these keys alone, so that a large group's traffic does not grow with the square of its size."""
        if missing := [key for key in keys if key not in self._values]:
            try:
                entries = self._relay.query(self._rendezvous, missing).result(self._seconds)
            except TimeoutError:
                raise self._too_late() from None
            self._values |= {entry.key: entry.value for entry in entries}
        return [self.get(key) for key in keys]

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
                raise self._too_late() from None
            raise self._client.explain(error) from None

    def _too_late(self) -> TimeoutError:
        return TimeoutError(f"a member did not publish its address in {self._seconds:g} s")


def own_address(client: Client, host: str | None) -> str:
    """Where peers reach this worker: at `host`, or else at the address that routes to the controller."""
    name = host or client.address.host
    try:
        found = socket.getaddrinfo(name, client.address.port, type=socket.SOCK_DGRAM)
        # Gloo needs one family on all members, so where a name has both, all take IPv4.
        family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if host:
            return str(address[0])
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # picks a route and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UsageError(f"cannot find this worker's address from {name!r}: {error}") from None
