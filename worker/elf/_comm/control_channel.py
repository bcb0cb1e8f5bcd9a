"""The control channel of a group: an all-gather of short messages over plain TCP.

Ballots and the checks before each collective go through it. Unlike a gloo collective it costs no hand-over between
threads, takes log2(N) rounds (Bruck's algorithm), carries messages of any length, and can always be interrupted.
"""

import functools
import hmac
import json
import math
import secrets
import select
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from torch._C._distributed_c10d import Store

from elf._base import forks

POLL_SECONDS = 0.05

_LENGTH = struct.Struct("<Q")
_TICKET_BYTES = 16
_READ_BYTES = 1 << 16
_BACKLOG = 4096  # nothing is accepted while this rank dials, and strangers must not crowd its peers out
_MAX_CALLERS = 64


class PeerLost(Exception):
    """`unreachable` blames the network. Otherwise the peer closed the connection, or died."""

    def __init__(self, rank: int, error: OSError | None = None, where: str = "") -> None:
        self.rank = rank
        self.unreachable = bool(where) or not (error is None or isinstance(error, ConnectionError))
        what = f"cannot be reached{where} ({error})" if self.unreachable else "closed its connection"
        advice = "; if that address is wrong, set ELF_HOST there" if where else ""
        super().__init__(f"rank {rank} {what}{advice}")


class PeerAddress(NamedTuple):
    host: str
    port: int
    ticket: str


def published_address(store: Store, rank: int) -> PeerAddress:
    """Returns once that rank listens."""
    return PeerAddress(*json.loads(store.get(address_key(rank))))


def address_key(rank: int) -> str:
    return f"mesh/{rank}"


def _framed(messages: Sequence[bytes]) -> memoryview:
    return memoryview(b"".join([piece for each in messages for piece in (_LENGTH.pack(len(each)), each)]))


class ControlChannel:
    """`check` is called while waiting, and ends the wait by raising."""

    def __init__(self, rank: int, size: int, check: Callable[[], None]) -> None:
        self._rank, self._size, self._check = rank, size, check
        # In round k each rank sends to the one 2**k below it, and hears from the one 2**k above.
        self._distances = [1 << k for k in range((size - 1).bit_length())]
        self._ticket = secrets.token_bytes(_TICKET_BYTES)
        self._listener: socket.socket | None = None
        self._callers: dict[socket.socket, bytes] = {}  # oldest first, each with its greeting so far
        self._outgoing: list[socket.socket] = []
        self._incoming: dict[int, socket.socket] = {}
        self._unread = [bytearray() for _ in self._distances]
        forks.in_child(self.close)  # or its copies of the sockets would hide this process's death

    def listen(self, store: Store, host: str) -> None:
        """`find_peers` does this, unless it is done."""
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        # After a failure it stays open until `close`, or peers would be refused and blame this rank's address.
        self._listener = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
        self._listener.setblocking(False)
        store.set(address_key(self._rank), json.dumps([host, self._listener.getsockname()[1], self._ticket.hex()]))

    def find_peers(self, store: Store, host: str) -> dict[int, PeerAddress]:
        """The ranks that this one dials, in the order of the rounds. It is all that `connect` asks of the store."""
        if not self._listener:
            self.listen(store, host)
        peers = [(self._rank - distance) % self._size for distance in self._distances]
        store.multi_get([address_key(peer) for peer in peers])  # in one call
        return {peer: published_address(store, peer) for peer in peers}

    def connect(self, store: Store, host: str, patience: float) -> None:
        """`patience` is how long a peer's host may stay silent. Its kernel answers even while its process is slow."""
        for round_, (peer, address) in enumerate(self.find_peers(store, host).items()):
            self._dial(peer, address, round_, patience)
        while len(self._incoming) < len(self._distances):
            self._check()
            self._accept()
            for caller in list(self._callers):
                self._hear_greeting(caller, patience)

    def stop_listening(self) -> None:
        for connection in filter(None, [self._listener, *self._callers]):
            connection.close()
        self._callers.clear()

    def _dial(self, peer: int, address: PeerAddress, round_: int, patience: float) -> None:
        host, port, ticket = address
        try:
            self._outgoing.append(connection := socket.create_connection((host, port), patience))
            connection.sendall(bytes.fromhex(ticket) + bytes([round_]))
        except OSError as error:
            raise PeerLost(peer, error, f" at {host}") from None
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)

    def _accept(self) -> None:
        """Waits a little for a new caller or a greeting, and for no caller in particular: it may never speak."""
        assert self._listener
        poller = select.poll()
        for connection in (self._listener, *self._callers):
            poller.register(connection, select.POLLIN)
        poller.poll(POLL_SECONDS * 1000)
        with suppress(BlockingIOError, ConnectionError):
            caller = self._listener.accept()[0]
            self._callers[caller] = b""
            caller.setblocking(False)
        if len(self._callers) > _MAX_CALLERS:
            oldest = next(iter(self._callers))
            del self._callers[oldest]
            oldest.close()

    def _hear_greeting(self, connection: socket.socket, patience: float) -> None:
        try:
            data = connection.recv(_TICKET_BYTES + 1 - len(self._callers[connection]))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        greeting = self._callers[connection] = self._callers[connection] + data
        if data and len(greeting) <= _TICKET_BYTES:
            return
        del self._callers[connection]
        if not hmac.compare_digest(greeting[:-1], self._ticket):
            connection.close()  # a survey, a port scanner, or a member of some other group
            return
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, min(math.ceil(patience), 127))
        self._incoming[greeting[-1]] = connection

    def allgather(self, message: bytes) -> list[bytes]:
        """Every rank's message, in rank order."""
        messages = [message]  # of this rank and the ranks above it
        for round_, distance in enumerate(self._distances):
            count = min(distance, self._size - distance)
            messages += self._swap(round_, _framed(messages[:count]), count)
        first = self._size - self._rank
        return messages[first:] + messages[:first]

    def alltoall(self, messages: Sequence[bytes]) -> list[bytes]:
        """Takes a message for each rank, and returns one from each. Each travels by the bits of its distance."""
        rank, size = self._rank, self._size
        slots = [messages[(rank - distance) % size] for distance in range(size)]
        for round_, hop in enumerate(self._distances):
            moving = [distance for distance in range(size) if distance & hop]
            arrived = self._swap(round_, _framed([slots[distance] for distance in moving]), len(moving))
            for distance, message in zip(moving, arrived, strict=True):
                slots[distance] = message
        return [slots[(sender - rank) % size] for sender in range(size)]

    def _swap(self, round_: int, unsent: memoryview, count: int) -> list[bytes]:
        """Sends and receives at once, since with long messages doing either first would deadlock."""
        messages: list[bytes] = []
        while True:
            if unsent:
                unsent = unsent[self._send(round_, unsent) :]
            if not (messages or self._unread[round_]):  # the last to arrive, for whom all wait, need not poll
                self._receive(round_)
            while len(messages) < count and (message := self._next_message(round_)) is not None:
                messages.append(message)
            if len(messages) == count and not unsent:
                return messages
            if self._await(round_, sending=bool(unsent), receiving=len(messages) < count) and len(messages) < count:
                self._receive(round_)

    def pass_on(self, unsent: memoryview, unfilled: memoryview) -> None:
        """Sends bare bytes to the rank below, and fills `unfilled` from the rank above. Both must know the lengths."""
        early = self._unread[0][: len(unfilled)]
        del self._unread[0][: len(early)]
        unfilled[: len(early)] = early
        unfilled = unfilled[len(early) :]
        while True:
            if unsent:
                unsent = unsent[self._send(0, unsent) :]
            if unfilled:
                unfilled = unfilled[self._receive_into(0, unfilled) :]
            if not (unsent or unfilled):
                return
            self._await(0, sending=bool(unsent), receiving=bool(unfilled))

    def _await(self, round_: int, *, sending: bool, receiving: bool) -> bool:
        """Waits a little, and says whether either can go on."""
        poller = select.poll()
        if sending:
            poller.register(self._outgoing[round_], select.POLLOUT)
        if receiving:
            poller.register(self._incoming[round_], select.POLLIN)
        if not (ready := poller.poll(POLL_SECONDS * 1000)):
            self._check()
        return bool(ready)

    def _send(self, round_: int, data: memoryview) -> int:
        try:
            return self._outgoing[round_].send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise PeerLost((self._rank - self._distances[round_]) % self._size, error) from None

    @functools.cached_property
    def _inbox(self) -> memoryview:
        return memoryview(bytearray(_READ_BYTES))

    def _receive(self, round_: int) -> None:
        self._unread[round_] += self._inbox[: self._receive_into(round_, self._inbox)]

    def _receive_into(self, round_: int, memory: memoryview) -> int:
        peer = (self._rank + self._distances[round_]) % self._size
        try:
            count = self._incoming[round_].recv_into(memory)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise PeerLost(peer, error) from None
        if not count:
            raise PeerLost(peer)
        return count

    def _next_message(self, round_: int) -> bytes | None:
        unread = self._unread[round_]
        if len(unread) < _LENGTH.size or len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            return None
        message = bytes(unread[_LENGTH.size : end])
        del unread[:end]
        return message

    def probe(self) -> None:
        """Raises if a neighbour is lost. For use while waiting on the back end, which may never notice."""
        for round_ in self._incoming:
            self._receive(round_)

    def has_lost_peer(self) -> bool:
        """Whether a neighbour has closed its end. It reads nothing, so another thread may be using the channel."""
        poller = select.poll()
        for connection in self._incoming.values():
            poller.register(connection, select.POLLRDHUP)
        return bool(poller.poll(0))

    def interrupt(self) -> None:
        """Wakes whoever waits, here and on the neighbours. What was sent is still delivered."""
        for connection in [*self._outgoing, *self._incoming.values()]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stop_listening()
        for connection in [*self._outgoing, *self._incoming.values()]:
            connection.close()
