"""What is on its way down one worker's stream: orders, answers to queries for keys, and requests for stacks."""

import asyncio
from collections.abc import Sequence

from elf_controller._core.bounds import bounded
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
        self._stacks: asyncio.Future[list[pb.Stack]] | None = None  # while they are awaited
        self._wants_stacks = False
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

    async def ask_for_stacks(self, timeout: float) -> list[pb.Stack]:
        """None of them if it does not answer in time."""
        stacks = self._stacks = self._stacks or asyncio.get_running_loop().create_future()
        self._wants_stacks = True
        self._has_news.set()
        await asyncio.wait([stacks], timeout=timeout)
        return stacks.result() if stacks.done() else []

    def on_stacks(self, stacks: Sequence[pb.Stack]) -> None:
        if self._stacks:
            self._stacks.set_result([bounded(stack) for stack in stacks[:MAX_LIST_ENTRIES]])
            self._stacks = None

    def close(self) -> None:
        self._closed = True
        self.on_stacks([])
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
                orders.wants_stacks, self._wants_stacks = self._wants_stacks, False
                return orders

    async def _answer(self, number: int, keys: list[str], store: RendezvousStore | None) -> None:
        entries = await store.query(keys) if store else []
        self._answers.append(pb.KeyAnswer(number=number, entries=entries))
        self._has_news.set()
