"""The gRPC methods: checks each request, and hands it to its job."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from elf_controller._core.record import Stage
from elf_controller._server.connection import WorkerConnection
from elf_controller._server.manager import JobManager
from elf_controller._server.rendezvous import RendezvousStore
from elf_controller._server.runtime import JobRuntime
from elf_controller._server.stacks import Asked, collect_stacks
from elf_controller._server.views import describe
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_COUNT, MAX_JOBS, MAX_RENDEZVOUS_BYTES, name_problem

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Code = grpc.StatusCode

_HELLO_SECONDS = 30
_STORE_FULL = f"a generation's rendezvous data is limited to {MAX_RENDEZVOUS_BYTES >> 20} MiB"


class ControllerService:
    def __init__(self, manager: JobManager) -> None:
        self._manager = manager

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
        if hello.HasField("replica"):
            names |= {"replica's identity": hello.replica.id, "replica's name": hello.replica.name}
        for what, name in names.items():
            if problem := name_problem(what, name):
                await context.abort(Code.INVALID_ARGUMENT, problem)
        if hello.job not in self._manager.jobs and len(self._manager.jobs) >= MAX_JOBS:
            await context.abort(Code.RESOURCE_EXHAUSTED, f"the limit is {MAX_JOBS} jobs; `elf forget` drops old ones")
        if problem := self._manager.refusal(hello):
            await context.abort(Code.RESOURCE_EXHAUSTED, problem)

        runtime = self._manager.get_or_create(hello.job)
        connection = runtime.connect(first)
        del first, hello, names  # the description can be large, and this frame lasts as long as the stream
        receiving = asyncio.create_task(_receive(runtime, connection, reports))
        try:
            while orders := await connection.next_orders():
                yield orders
                if orders.HasField("dismissal"):
                    return
            await context.abort(Code.UNAVAILABLE, "another stream has the same identity")
        finally:
            receiving.cancel()
            connection.close()
            if not self._manager.is_stopped:  # or the dashboard's last answer would call every worker silent
                runtime.disconnect(connection)

    async def PutKey(self, request: pb.PutKeyRequest, context: Context) -> pb.PutKeyResponse:
        store = await self._store(request.rendezvous, context)
        if store.overflowed or not store.put(request.entry):
            await context.abort(Code.RESOURCE_EXHAUSTED, _STORE_FULL)
        return pb.PutKeyResponse()

    async def GetKeys(self, request: pb.GetKeysRequest, context: Context) -> pb.GetKeysResponse:
        store = await self._store(request.rendezvous, context)
        if not await store.wait(request.wait_for) or store.overflowed:
            await context.abort(Code.RESOURCE_EXHAUSTED, _STORE_FULL)
        if store.closed:
            await context.abort(Code.FAILED_PRECONDITION, f"generation {request.rendezvous.generation} is over")
        return pb.GetKeysResponse(entries=store.entries(request.skip))

    async def ListJobs(self, request: pb.ListJobsRequest, context: Context) -> pb.ListJobsResponse:
        return pb.ListJobsResponse(jobs=map(describe, await self._jobs(request.job, context)))

    async def ListEvents(self, request: pb.ListEventsRequest, context: Context) -> pb.ListEventsResponse:
        await self._jobs(request.job, context)
        return pb.ListEventsResponse(events=self._manager.events(request.job, min(request.after, MAX_COUNT)))

    async def ListStacks(self, request: pb.ListStacksRequest, context: Context) -> pb.ListStacksResponse:
        workers = [
            Asked(runtime.name, name, runtime.connection(worker))
            for runtime in await self._jobs(request.job, context)
            for worker, name in runtime.job.names().items()
            if request.name in ("", name) and runtime.job.record.stage is not Stage.FINISHED
        ]
        if request.name and not workers:
            await context.abort(Code.NOT_FOUND, f"no running worker is named {request.name[:300]!r}")
        return await collect_stacks(workers)

    async def RemoveWorker(self, request: pb.RemoveWorkerRequest, context: Context) -> pb.RemoveWorkerResponse:
        found = [
            (runtime, worker)
            for runtime in await self._jobs(request.job, context)
            for worker, name in runtime.job.names().items()
            if name == request.name and runtime.job.record.stage is not Stage.FINISHED
        ]
        if not found:
            await context.abort(Code.NOT_FOUND, f"no running worker is named {request.name[:300]!r}")
        if len({(runtime.name, min(runtime.job.replica_of(worker))) for runtime, worker in found}) > 1:
            jobs = ", ".join(sorted({runtime.name for runtime, _ in found})[:5])
            await context.abort(Code.FAILED_PRECONDITION, f"{len(found)} workers are named {request.name!r}, in {jobs}")
        runtime, worker = found[0]
        runtime.remove(worker)
        return pb.RemoveWorkerResponse()

    async def ForgetJob(self, request: pb.ForgetJobRequest, context: Context) -> pb.ForgetJobResponse:
        runtime = await self._job(request.job, context)
        if runtime.job.record.stage in (Stage.WAITING, Stage.RUNNING):
            await context.abort(Code.FAILED_PRECONDITION, f"the job {request.job!r} still has workers")
        self._manager.forget(runtime.name)
        return pb.ForgetJobResponse()

    async def _job(self, job: str, context: Context) -> JobRuntime:
        if job not in self._manager.jobs:
            await context.abort(Code.NOT_FOUND, f"there is no job named {job[:300]!r}")
        return self._manager.jobs[job]

    async def _jobs(self, job: str, context: Context) -> list[JobRuntime]:
        return [await self._job(job, context)] if job else list(self._manager.jobs.values())

    async def _store(self, rendezvous: pb.Rendezvous, context: Context) -> RendezvousStore:
        runtime = await self._job(rendezvous.job, context)
        store = runtime.rendezvous(rendezvous.incarnation, rendezvous.generation)
        if store is None:
            await context.abort(Code.FAILED_PRECONDITION, f"generation {rendezvous.generation} is over")
        return store


async def _receive(runtime: JobRuntime, connection: WorkerConnection, reports: AsyncIterator[pb.Report]) -> None:
    async for report in reports:
        runtime.receive(connection, report)
