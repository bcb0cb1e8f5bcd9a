"""Tries every link from this member at once, so that the controller can see the shape of a network split."""

import socket
import threading
import time
from collections.abc import Callable

from torch._C._distributed_c10d import Store

from elf._comm.control_channel import POLL_SECONDS, PeerLost, published_address

_RETRY_SECONDS = 0.25


class Survey:
    """Make it before the control channel publishes its address. A thread for each peer ends with the survey."""

    def __init__(self, store: Store, rank: int, size: int, patience: float) -> None:
        self._store, self._patience = store, patience
        self._peers = [peer for peer in range(size) if peer != rank]
        self._unreached: dict[int, OSError] = {peer: TimeoutError("timed out") for peer in self._peers}
        self._over = threading.Event()
        store.set(f"survey/{rank}", "1")  # a promise to listen until all have finished theirs

    def run(self, check: Callable[[], None], tell: Callable[[list[int]], None]) -> None:
        """Returns once every peer is reached. `check` is called while waiting, and ends the wait by raising.

        The first failure fences the others, so from half time on each has `tell` note whom it has not reached.
        """
        addresses = {peer: published_address(self._store, peer)[:2] for peer in self._peers}
        began = time.monotonic()
        try:
            for peer, address in addresses.items():
                listens = self._store.check([f"survey/{peer}"])
                threading.Thread(
                    target=self._try, args=(peer, address, listens), name="elf-survey", daemon=True
                ).start()
            while not self._over.wait(POLL_SECONDS):
                check()
                elapsed, unreached = time.monotonic() - began, self._unreached.copy()
                if elapsed > self._patience / 2:
                    tell(list(unreached))
                if elapsed > self._patience and unreached:
                    peer = min(unreached)
                    raise PeerLost(peer, unreached[peer], f" at {addresses[peer][0]}")
            tell([])
        finally:
            self._over.set()

    def _try(self, peer: int, address: tuple[str, int], listens: bool) -> None:
        while True:
            try:
                socket.create_connection(address, self._patience).close()
                break
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) and not listens:
                    break  # a worker of an earlier release, whose host has answered
                self._unreached[peer] = error
            if self._over.wait(_RETRY_SECONDS):
                return
        del self._unreached[peer]
        if not self._unreached:
            self._over.set()
