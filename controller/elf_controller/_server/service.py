"""The gRPC methods: checks each request, and hands it to the hub."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from elf_controller._core.bounds import bounded
from elf_controller._core.record import Stage
from elf_controller._server.hub import Hub, Room, Stream
from elf_controller._server.rendezvous import Keys
from elf_controller._server.views import describe
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_COUNT, MAX_JOBS, MAX_NAME_CHARS, MAX_RENDEZVOUS_BYTES, name_problem

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Code = grpc.StatusCode

_HELLO_SECONDS = 30
_NO_ROOM = f"a generation's rendezvous data is limited to {MAX_RENDEZVOUS_BYTES >> 20} MiB"


def _take_telemetry(room: Room, stream: Stream, report: pb.Report) -> None:
    stream.telemetry = bounded(report.telemetry)
    gpu = stream.telemetry.gpu
    if max(len(gpu.model), len(gpu.uuid)) > MAX_NAME_CHARS:  # these become metric labels
        gpu.model, gpu.uuid = gpu.model[:MAX_NAME_CHARS], gpu.uuid[:MAX_NAME_CHARS]
    if report.status.holder and report.status.generation >= room.job.record.verdict.number:
        room.history.hear(report.telemetry, time.time())


class Service:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    async def Attend(self, reports: AsyncIterator[pb.Report], context: Context) -> AsyncIterator[pb.Orders]:
        reports = aiter(reports)
        try:
            first = await asyncio.wait_for(anext(reports), _HELLO_SECONDS)
        except (TimeoutError, StopAsyncIteration):
            await context.abort(Code.INVALID_ARGUMENT, "a stream must begin with a hello")
        hello = first.hello
        names = {
            "job's name": hello.job,
            "identity": hello.worker,
            "worker's name": hello.name,
            "host": hello.host,
        }
        for what, name in names.items():
            if problem := name_problem(what, name):
                await context.abort(Code.INVALID_ARGUMENT, problem)
        if hello.job not in self._hub.rooms and len(self._hub.rooms) >= MAX_JOBS:
            await context.abort(Code.RESOURCE_EXHAUSTED, f"the limit is {MAX_JOBS} jobs; `elf forget` drops old ones")

        room, worker = self._hub.open(hello.job), hello.worker
        if replaced := room.streams.get(worker):
            replaced.send(None)  # hellos can overtake each other, so this may be the one that its worker uses
        stream = room.streams[worker] = Stream()
        _take_telemetry(room, stream, first)
        room.job.on_hello(hello, bounded(first.status), time.monotonic())
        self._hub.touch(room)
        del first, hello, names  # the description can be large, and this frame lasts as long as the stream
        listening = asyncio.create_task(self._listen(room, worker, stream, reports))
        try:
            while orders := await stream.next_orders():
                yield orders
                if orders.HasField("dismissal"):
                    return
            await context.abort(Code.UNAVAILABLE, "another stream has the same identity")
        finally:
            listening.cancel()
            self._hang_up(room, worker, stream)

    async def _listen(self, room: Room, worker: str, stream: Stream, reports: AsyncIterator[pb.Report]) -> None:
        async for report in reports:
            if room.streams.get(worker) is not stream:
                return  # it has opened a newer one
            _take_telemetry(room, stream, report)
            room.job.on_status(worker, bounded(report.status), time.monotonic())
            self._hub.touch(room)

    def _hang_up(self, room: Room, worker: str, stream: Stream) -> None:
        if room.streams.get(worker) is stream:
            del room.streams[worker]
            room.job.on_disconnect(worker, time.monotonic())
            self._hub.touch(room)

    async def PutKey(self, request: pb.PutKeyRequest, context: Context) -> pb.PutKeyResponse:
        keys = await self._keys(request.rendezvous, context)
        if not keys.put(request.entry):
            await context.abort(Code.RESOURCE_EXHAUSTED, _NO_ROOM)
        return pb.PutKeyResponse()

    async def GetKeys(self, request: pb.GetKeysRequest, context: Context) -> pb.GetKeysResponse:
        keys = await self._keys(request.rendezvous, context)
        if not await keys.wait(request.wait_for):
            await context.abort(Code.RESOURCE_EXHAUSTED, _NO_ROOM)
        if keys.closed:
            await context.abort(Code.FAILED_PRECONDITION, f"generation {request.rendezvous.generation} is over")
        return pb.GetKeysResponse(entries=keys.entries[request.skip :])

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        return pb.ListJobsResponse(jobs=map(describe, await self._rooms(request.job, context)))

    async def ListEvents(self, request: pb.ListEventsRequest, context: Context) -> pb.ListEventsResponse:
        await self._rooms(request.job, context)
        return pb.ListEventsResponse(events=self._hub.storage.events(request.job, min(request.after, MAX_COUNT)))

    async def RemoveWorker(self, request: pb.RemoveWorkerRequest, context: Context) -> pb.RemoveWorkerResponse:
        found = [
            (room, worker)
            for room in await self._rooms(request.job, context)
            for worker, name in room.job.names().items()
            if name == request.name and room.job.record.stage is not Stage.FINISHED
        ]
        if not found:
            await context.abort(Code.NOT_FOUND, f"no running worker is named {request.name[:300]!r}")
        if len(found) > 1:
            jobs = ", ".join(sorted({room.job.record.name for room, _ in found})[:5])
            await context.abort(Code.FAILED_PRECONDITION, f"{len(found)} workers are named {request.name!r}, in {jobs}")
        room, worker = found[0]
        room.job.remove(worker, time.monotonic())
        self._hub.touch(room)
        return pb.RemoveWorkerResponse()

    async def ForgetJob(self, request: pb.ForgetJobRequest, context: Context) -> pb.ForgetJobResponse:
        room = await self._room(request.job, context)
        if room.job.record.stage in (Stage.WAITING, Stage.RUNNING):
            await context.abort(Code.FAILED_PRECONDITION, f"the job {request.job!r} still has workers")
        self._hub.forget(room)
        return pb.ForgetJobResponse()

    async def _room(self, job: str, context: Context) -> Room:
        if job not in self._hub.rooms:
            await context.abort(Code.NOT_FOUND, f"there is no job named {job[:300]!r}")
        return self._hub.rooms[job]

    async def _rooms(self, job: str, context: Context) -> list[Room]:
        return [await self._room(job, context)] if job else list(self._hub.rooms.values())

    async def _keys(self, rendezvous: pb.Rendezvous, context: Context) -> Keys:
        room, number = await self._room(rendezvous.job, context), rendezvous.generation
        if rendezvous.incarnation != room.job.record.incarnation or number not in room.job.open_generations():
            await context.abort(Code.FAILED_PRECONDITION, f"generation {number} is over")
        return room.keys.setdefault(number, Keys())
