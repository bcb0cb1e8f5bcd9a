"""What is on its way down one worker's stream: its orders, and the answers to its queries for rendezvous keys."""

import asyncio

from elf_controller._server.rendezvous import RendezvousStore
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_LIST_ENTRIES, MAX_NAME_CHARS


class WorkerConnection:
    """Only the newest orders are kept, since each replaces the one before. Answers go with a copy of them."""

    def __init__(self, worker: str) -> None:
        self.worker = worker
        self._orders: pb.Orders | None = None
        self._answers: list[pb.KeyAnswer] = []
        self._queries: set[asyncio.Task[None]] = set()
        self._has_news = asyncio.Event()
        self._closed = False

    def send(self, orders: pb.Orders) -> None:
        self._orders = orders
        self._has_news.set()

    def answer(self, query: pb.KeyQuery, store: RendezvousStore | None) -> None:
        """Once the keys are in `store`, which is None if their generation is over."""
        if len(self._queries) + len(self._answers) >= MAX_LIST_ENTRIES:
            return
        fits = len(query.keys) <= MAX_LIST_ENTRIES and all(len(key) <= MAX_NAME_CHARS for key in query.keys)
        task = asyncio.create_task(self._answer(query.number, list(query.keys) if fits else [], store))
        self._queries.add(task)
        task.add_done_callback(self._queries.discard)

    def close(self) -> None:
        self._closed = True
        self._has_news.set()
        for task in self._queries:
            task.cancel()

    async def next_orders(self) -> pb.Orders | None:
        """None once it is closed."""
        while True:
            await self._has_news.wait()
            if self._closed:
                return None
            self._has_news.clear()
            if self._orders is not None:
                orders, self._answers = pb.Orders(relays_keys=True, answers=self._answers), []
                orders.MergeFrom(self._orders)
                return orders

    async def _answer(self, number: int, keys: list[str], store: RendezvousStore | None) -> None:
        entries = await store.query(keys) if store else []
        self._answers.append(pb.KeyAnswer(number=number, entries=entries))
        self._has_news.set()
