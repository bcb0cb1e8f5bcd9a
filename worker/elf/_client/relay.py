"""Rendezvous keys that ride on a worker's stream, where a message costs the controller far less than a call."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from elf_proto import elf_pb2 as pb


class KeyRelay:
    """Lasts for one call of `Attend`. It carries nothing until the controller has offered to, nor after `close`."""

    def __init__(self, report_now: Callable[[], None]) -> None:
        self._report_now = report_now
        self._lock = threading.Lock()
        self._is_open = False
        self._unsent = pb.Report()
        self._numbers = itertools.count(1)
        self._unanswered: dict[int, Future[Sequence[pb.Entry]]] = {}

    # From the groups' threads

    def put(self, request: pb.PutKeyRequest) -> bool:
        """False if it cannot. It does not wait, so a query that follows at once can share its report."""
        with self._lock:
            if self._is_open:
                self._unsent.puts.append(request)
                self._report_now()
            return self._is_open

    def query(self, rendezvous: pb.Rendezvous, keys: Sequence[str]) -> Future[Sequence[pb.Entry]]:
        """Those entries, once all are there. None of them if anything is amiss: `GetKeys` then says what."""
        answer: Future[Sequence[pb.Entry]] = Future()
        with self._lock:
            if self._is_open:
                number = next(self._numbers)
                self._unanswered[number] = answer
                self._unsent.queries.add(number=number, rendezvous=rendezvous, keys=keys)
                self._report_now()
            else:
                answer.set_result([])
        return answer

    # From the stream's

    def fill(self, report: pb.Report) -> None:
        with self._lock:
            report.MergeFrom(self._unsent)
            self._unsent = pb.Report()

    def on_orders(self, orders: pb.Orders) -> None:
        with self._lock:
            self._is_open = orders.relays_keys
            for answer in orders.answers:
                if waiting := self._unanswered.pop(answer.number, None):
                    waiting.set_result(answer.entries)

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            while self._unanswered:
                self._unanswered.popitem()[1].set_result([])
