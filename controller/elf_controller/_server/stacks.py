"""Collects workers' stacks, and folds equal ones together."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from elf_controller._server.connection import WorkerConnection
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_MESSAGE_BYTES

ANSWER_SECONDS = 3.0


class Asked(NamedTuple):
    job: str
    name: str
    connection: WorkerConnection | None


async def collect_stacks(workers: Sequence[Asked]) -> pb.ListStacksResponse:
    answers = await asyncio.gather(*(_stacks_of(worker.connection) for worker in workers))
    return await asyncio.to_thread(_fold, zip(workers, answers, strict=True))


async def _stacks_of(connection: WorkerConnection | None) -> Sequence[pb.Stack]:
    return (await connection.ask_for_stacks(ANSWER_SECONDS) if connection else None) or [pb.Stack()]


def _fold(answers: Iterable[tuple[Asked, Sequence[pb.Stack]]]) -> pb.ListStacksResponse:
    names: defaultdict[tuple[str, str, bool, tuple[str, ...]], list[str]] = defaultdict(list)
    for worker, stacks in answers:
        for stack in stacks:
            names[worker.job, stack.thread, stack.waiting, tuple(stack.frames)].append(worker.name)
    folded = [
        pb.Stack(job=job, thread=thread, waiting=waiting, frames=frames, workers=workers)
        for (job, thread, waiting, frames), workers in names.items()
    ]
    folded.sort(key=lambda stack: (bool(stack.thread), stack.waiting, len(stack.workers)))
    room = MAX_MESSAGE_BYTES // 2
    kept = [stack for stack in folded if (room := room - stack.ByteSize()) > 0]
    return pb.ListStacksResponse(stacks=sorted(kept, key=lambda stack: stack.job), left_out=len(folded) - len(kept))
