"""A real controller process under one large job, whose workers are simulated on real gRPC streams."""

import asyncio
import os
import random
import resource
import socket
import statistics
import sys
import time
import uuid
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil

from benchmarks.arena import DEADLINE, Arena, TrialFailed
from benchmarks.report import Options, Report, judged
from elf._protocol.member import Member, Position
from elf_proto import elf_pb2 as pb
from elf_proto._client import _OPTIONS, prepare_grpc
from elf_proto.elf_pb2_grpc import ControllerStub

_STEP_SECONDS = 0.5
_WAVE = 128
# Like that of a model with 300 tensors.
_DESCRIPTION = {f"the parameter layers.{number}.weight": "float32[1024, 1024]" for number in range(300)}


class Results(NamedTuple):
    start: float
    loads: list[float]
    verdicts: list[float]
    verdict_costs: list[float]
    memory: int
    idle_memory: int


def run(options: Options, report: Report) -> None:
    for size in (10, 20) if options.tiny else (100, 256, 512, 1024):
        if options.only not in ("", str(size)):
            continue
        name = f"Controller, {size:,} workers"
        with report.attempt(name), Arena() as arena:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            pid = arena.spawn("controller", _serve, address, arena.folder / "controller.db").receive()
            arguments = (address, pid, size, options.seconds or 5, options.trials or 5)
            _show(name, arena.spawn("workers", _simulate, *arguments).receive(3 * DEADLINE), size, report)


def _show(name: str, results: Results, size: int, report: Report) -> None:
    load, verdict = statistics.median(results.loads), statistics.median(results.verdicts)
    growth = f"{(results.memory - results.idle_memory) / size / 1024:.0f} KiB a worker"
    report.row(f"{name}: first hello to last seat", "elf", [results.start], "ms")
    report.row(f"{name}: CPU at rest, of a core", "elf", results.loads, "%", target=judged("< 33%", load < 1 / 3))
    each, target = f"{verdict / size * 1e6:.0f} µs a worker", judged("≤ 1 s", verdict <= 1)
    report.row(f"{name}: lost stream to last verdict", "elf", results.verdicts, "ms", ratio=each, target=target)
    report.row(f"{name}: its CPU time in that", "elf", results.verdict_costs, "ms")
    report.row(f"{name}: memory", "elf", [results.memory], "MiB", ratio=growth)


def _serve(pipe: Connection, address: str, state: Path) -> None:
    """Becomes the command, so that its memory has no torch in it."""
    pipe.send(os.getpid())
    command = ["-m", "elf_controller", "controller", "--listen", address, "--state", str(state)]
    os.execv(sys.executable, [sys.executable, *command])


def _simulate(pipe: Connection, address: str, pid: int, size: int, seconds: float, trials: int) -> None:
    prepare_grpc()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(_measure(pipe, address, psutil.Process(pid), size, seconds, trials))


async def _measure(
    pipe: Connection, address: str, controller: psutil.Process, size: int, seconds: float, trials: int
) -> None:
    def cpu() -> float:
        return sum(controller.cpu_times()[:2])

    await asyncio.wait_for(grpc.aio.insecure_channel(address, _OPTIONS).channel_ready(), DEADLINE)
    idle_memory, began = controller.memory_info().rss, time.monotonic()
    workers: list[SimulatedWorker] = []
    while len(workers) < size:  # in waves: one process cannot open all connections at once and serve them too
        workers += (wave := [SimulatedWorker(address, size) for _ in range(min(_WAVE, size - len(workers)))])
        await asyncio.wait_for(asyncio.gather(*(worker.answered.wait() for worker in wave)), DEADLINE)
    start = await _last_verdict(workers, after=began) - began
    stepping = asyncio.create_task(_keep_stepping(workers))
    await asyncio.sleep(_pause(workers))

    loads = []
    for _ in range(trials):
        used, began = cpu(), time.monotonic()
        await asyncio.sleep(max(seconds / trials, 0.2))
        loads.append((cpu() - used) / (time.monotonic() - began))
    memory = controller.memory_info().rss

    verdicts, costs = [], []
    for _ in range(trials):
        victim, used, began = workers.pop(random.randrange(len(workers))), cpu(), time.monotonic()
        await victim.channel.close()
        verdicts.append(await _last_verdict(workers, after=began) - began)
        costs.append(cpu() - used)
        if {worker.member.assignment.size for worker in workers} != {len(workers)}:
            raise TrialFailed("the verdict does not hold exactly the survivors")
        await asyncio.sleep(_pause(workers))
    stepping.cancel()
    pipe.send(Results(start, loads, verdicts, costs, memory, idle_memory))
    pipe.recv()


def _pause(workers: list["SimulatedWorker"]) -> float:
    """Long enough for all to have told the controller of a commit in the new generation."""
    return _STEP_SECONDS + len(workers) / 1000


async def _keep_stepping(workers: list["SimulatedWorker"]) -> None:
    while True:
        if all(worker.member.runs(workers[0].member.assignment.generation) for worker in workers):
            for worker in workers:
                worker.commit()
        await asyncio.sleep(_STEP_SECONDS)


async def _last_verdict(workers: list["SimulatedWorker"], after: float) -> float:
    for worker in workers:
        while worker.verdict_time <= after:
            worker.check()
            if time.monotonic() > after + DEADLINE:
                raise TrialFailed(f"no verdict came in {DEADLINE:g} s")
            await asyncio.sleep(0.01)
    return max(worker.verdict_time for worker in workers)


class SimulatedWorker:
    """The real protocol logic on a connection of its own. It reports when a real worker would, and builds no groups."""

    def __init__(self, address: str, size: int) -> None:
        self.member, self.verdict_time = Member(), 0.0
        self.member.request_rank()
        self.answered = asyncio.Event()
        self.channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._call = ControllerStub(self.channel).Attend(wait_for_ready=True)
        self._heartbeat_seconds, self._nudge = 0.1, asyncio.Event()
        name = uuid.uuid4().hex
        hello = pb.Hello(job="large", worker=name, name=name, host=name, description=_DESCRIPTION, initial_workers=size)
        self._tasks = [asyncio.create_task(self._report(hello)), asyncio.create_task(self._listen())]

    def check(self) -> None:
        for task in self._tasks:
            if task.done():
                raise TrialFailed(f"a worker's stream ended: {self.member.dismissal or task.exception()}")

    def commit(self) -> None:
        member = self.member
        if not member.settled:
            self._nudge.set()
        member.vote(Position(member.position.step + 1, member.position.shard + member.assignment.size))
        member.on_ballot(member.assignment.generation, [0])

    async def _report(self, hello: pb.Hello | None) -> None:
        # Real workers' heartbeats drift apart. In one process they would come in bursts, which are cheaper to serve.
        phase = 1.0
        while True:
            telemetry = pb.Telemetry(samples=self.member.position.shard, loss=1.0, step_seconds=_STEP_SECONDS)
            await self._call.write(pb.Report(hello=hello, status=self.member.status(), telemetry=telemetry))
            hello = None
            with suppress(TimeoutError):
                async with asyncio.timeout(self._heartbeat_seconds * phase):
                    await self._nudge.wait()
            phase = random.random() if self._nudge.is_set() else 1.0
            self._nudge.clear()

    async def _listen(self) -> None:
        member = self.member
        async for orders in self._call:
            verdict = member.verdict
            member.on_orders(orders)
            self.answered.set()
            if member.verdict is not verdict:
                self.verdict_time = time.monotonic()
            if member.bootstrap:
                member.on_bootstrapped(Position())
            self._heartbeat_seconds = min(orders.lease_seconds / 4, max(0.5, member.assignment.size / 400))
            if member.phase != pb.Status.RUNNING:
                self._nudge.set()
