"""Short messages among the processes of one replica. Unlike their process group, this notices when one is lost."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch._C._distributed_c10d import HashStore

from elf._comm.control_channel import ControlChannel, PeerLost, address_key

_CONNECT_SECONDS = 60.0
_SILENT_SECONDS = 10.0  # of a sibling's host


class Siblings:
    """It lasts through all generations, but not through a failure of its own. `patience()` is in seconds."""

    def __init__(self, rank: int, size: int, patience: Callable[[], float]) -> None:
        self.error: str | None = None
        self._rank, self._patience = rank, patience
        self._channel = ControlChannel(rank, size, self._check)
        self._deadline, self._is_connected = math.inf, False

    def connect(self, host: str, exchange: Callable[[Any], Sequence[Any]]) -> None:
        """`exchange` returns each sibling's value, by some other way."""
        self._channel.listen(store := HashStore(), host)
        for rank, address in enumerate(exchange(store.get(address_key(self._rank)).decode())):
            store.set(address_key(rank), address)
        self._deadline = time.monotonic() + _CONNECT_SECONDS
        try:
            self._channel.connect(store, host, _SILENT_SECONDS)
            self._channel.stop_listening()
            self._is_connected = True
        except (PeerLost, TimeoutError) as error:
            self._fail(error)

    def exchange(self, word: str) -> list[str]:
        """Every sibling's word. None at all once there is an `error`."""
        self._deadline = math.inf
        try:
            return [] if self.error else [each.decode() for each in self._channel.allgather(word.encode())]
        except (PeerLost, TimeoutError) as error:
            self._fail(error)
        except BaseException:  # such as a signal handler's, after which the messages would be out of step
            self._fail("this one was interrupted")
            raise
        return []

    def probe(self) -> None:
        """From any one other thread, while this is open."""
        if self._is_connected and not self.error and self._channel.has_lost_peer():
            self._fail("one has closed its connection")

    def close(self) -> None:
        self._channel.close()

    def _check(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + self._patience())
        if time.monotonic() > self._deadline:
            raise TimeoutError("one did not answer in time")

    def _fail(self, why: object) -> None:
        """Closing the connections passes the news on, since each process has only a few neighbours."""
        self.error = self.error or str(why)
        self._channel.interrupt()
