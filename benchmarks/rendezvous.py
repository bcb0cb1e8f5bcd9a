"""The rendezvous of the `controller` measure's workers: all that a build on NCCL asks of the controller.

The store and the control channel are the shipped ones. They block, and a thousand threads would measure the GIL, so
each worker's run in a greenlet. Workers listen, but dial no peer and build no back end.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import closing
from types import SimpleNamespace
from typing import Any

from greenlet import getcurrent, greenlet

from benchmarks.arena import DEADLINE
from elf._client.relay import KeyRelay
from elf._client.rendezvous import RendezvousStore
from elf._comm.control_channel import ControlChannel
from elf_proto import elf_pb2 as pb
from elf_proto.elf_pb2_grpc import ControllerStub

_RANKS_PER_ROOT = 128  # torch's default for TORCH_NCCL_RANKS_PER_ROOT
_NCCL_ID = bytes(128)


class Rendezvous:
    """All workers share one, which counts their calls beside the streams."""

    def __init__(self) -> None:
        self.calls = 0
        self._barriers: dict[int, asyncio.Barrier] = {}

    async def attend(self, stub: ControllerStub, relay: KeyRelay, where: pb.Rendezvous, seat: pb.Seat) -> None:
        """Follows `Group._build`."""
        blocking = SimpleNamespace(PutKey=self._blocking(stub.PutKey), GetKeys=self._blocking(stub.GetKeys))
        store = RendezvousStore(SimpleNamespace(stub=blocking, metadata=()), _BlockingRelay(relay), where, DEADLINE)
        with closing(ControlChannel(seat.rank, seat.size, check=lambda: None)) as channel:
            await _run(channel.find_peers, store, "127.0.0.1")
            # In the place of the barrier on the control channel.
            await self._barriers.setdefault(seat.generation, asyncio.Barrier(seat.size)).wait()
        await _run(_exchange_nccl_ids, store, seat.rank, seat.size)

    def _blocking(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(request: Any, **options: Any) -> Any:
            self.calls += 1
            return _block_on(method(request, **options))

        return call


class _BlockingRelay:
    def __init__(self, relay: KeyRelay) -> None:
        self.put, self._query = relay.put, relay.query

    def query(self, *arguments: Any) -> SimpleNamespace:
        # `asyncio.wrap_future` would add a system call, for an answer from another thread.
        answer = asyncio.get_running_loop().create_future()
        self._query(*arguments).add_done_callback(lambda done: answer.set_result(done.result()))
        return SimpleNamespace(result=lambda timeout: _block_on(answer))


def _block_on(call: Awaitable[Any]) -> Any:
    return getcurrent().parent.switch(call)


async def _run(function: Callable[..., Any], *arguments: Any) -> None:
    """Awaits whatever `function` gives to `_block_on`."""
    runner = greenlet(function)
    call = runner.switch(*arguments)
    while not runner.dead:
        call = runner.switch(await call)


def _exchange_nccl_ids(store: RendezvousStore, rank: int, size: int) -> None:
    """As torch's `ProcessGroupNCCL` does: a small group has one ID, and a large one has one for each root."""
    keys = [f"UniqueNCCLID:{root}" for root in range(math.ceil(size / _RANKS_PER_ROOT))]
    if rank % _RANKS_PER_ROOT == 0:
        store.set(keys[rank // _RANKS_PER_ROOT], _NCCL_ID)
    if len(keys) > 1:
        store.multi_get(keys)
    else:
        store.get(keys[0])
