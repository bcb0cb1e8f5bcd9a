"""A real controller process under one large job, whose workers are simulated on real gRPC streams."""

import asyncio
import gc
import os
import random
import resource
import socket
import statistics
import sys
import time
import uuid
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import grpc
import psutil

from benchmarks.arena import DEADLINE, Arena, TrialFailed
from benchmarks.rendezvous import Rendezvous
from benchmarks.report import Options, Report, judged
from elf._client.relay import KeyRelay
from elf._protocol.member import Member, Position
from elf_proto import elf_pb2 as pb
from elf_proto._client import _OPTIONS, prepare_grpc
from elf_proto.elf_pb2_grpc import ControllerStub

_JOB = "large"
_STEP_SECONDS = 0.5
_WAVE = 128
# Like that of a model with 300 tensors.
_DESCRIPTION = {f"the parameter layers.{number}.weight": "float32[1024, 1024]" for number in range(300)}


class Recovery(NamedTuple):
    """Seconds from a lost stream, or the CPU's seconds in that time, and all workers' calls beside their streams."""

    verdict: float
    rendezvous: float
    controller_cpu: float
    workers_cpu: float
    calls: int


class Results(NamedTuple):
    start: float
    loads: list[float]
    recoveries: list[Recovery]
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
    verdicts, totals, controller_cpu, workers_cpu, calls = zip(*results.recoveries, strict=True)
    load, total = statistics.median(results.loads), statistics.median(totals)
    growth = f"{(results.memory - results.idle_memory) / size / 1024:.0f} KiB a worker"
    report.row(f"{name}: first hello to last seat", "elf", [results.start], "ms")
    report.row(f"{name}: CPU at rest, of a core", "elf", results.loads, "%", target=judged("< 33%", load < 1 / 3))
    report.row(f"{name}: lost stream to last verdict", "elf", verdicts, "ms")
    each, target = f"{total / size * 1e6:.0f} µs a worker", judged("≤ 1 s", total <= 1)
    report.row(f"{name}: lost stream to end of rendezvous", "elf", totals, "ms", ratio=each, target=target)
    report.row(f"{name}: its CPU time in that", "elf", controller_cpu, "ms")
    report.row(f"{name}: the workers' CPU time in that", "elf", workers_cpu, "ms")
    report.row(f"{name}: calls beside the streams in that", "elf", calls, "")
    report.row(f"{name}: memory", "elf", [results.memory], "MiB", ratio=growth)


def _serve(pipe: Connection, address: str, state: Path) -> None:
    """Becomes the command, so that its memory has no torch in it."""
    pipe.send(os.getpid())
    command = ["-m", "elf_controller", "controller", "--listen", address, "--state", str(state)]
    os.execv(sys.executable, [sys.executable, *command])


def _simulate(pipe: Connection, address: str, pid: int, size: int, seconds: float, trials: int) -> None:
    prepare_grpc()
    gc.disable()  # each collection would stop all workers, to search the heaps of all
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
    rendezvous = Rendezvous()
    while len(workers) < size:  # in waves: one process cannot open all connections at once and serve them too
        wave = [SimulatedWorker(address, size, rendezvous) for _ in range(min(_WAVE, size - len(workers)))]
        workers += wave
        await asyncio.wait_for(asyncio.gather(*(worker.answered.wait() for worker in wave)), DEADLINE)
    await _all_have_met(workers, after=began)
    start = max(worker.verdict_time for worker in workers) - began
    stepping = asyncio.create_task(_keep_stepping(workers))
    await asyncio.sleep(_pause(workers))

    loads = []
    for _ in range(trials):
        used, began = cpu(), time.monotonic()
        await asyncio.sleep(max(seconds / trials, 0.2))
        loads.append((cpu() - used) / (time.monotonic() - began))
    memory = controller.memory_info().rss

    recoveries = []
    for _ in range(trials):
        victim = workers.pop(random.randrange(len(workers)))
        used, own, calls, began = cpu(), time.process_time(), rendezvous.calls, time.monotonic()
        await victim.die()
        await _all_have_met(workers, after=began)
        costs = cpu() - used, time.process_time() - own, rendezvous.calls - calls
        verdict, met = max(worker.verdict_time for worker in workers), max(worker.met_time for worker in workers)
        recoveries.append(Recovery(verdict - began, met - began, *costs))
        if {worker.member.assignment.size for worker in workers} != {len(workers)}:
            raise TrialFailed("the verdict does not hold exactly the survivors")
        await asyncio.sleep(_pause(workers))
    stepping.cancel()
    pipe.send(Results(start, loads, recoveries, memory, idle_memory))
    pipe.recv()


def _pause(workers: list["SimulatedWorker"]) -> float:
    """Long enough for all to have told the controller of a commit in the new generation."""
    return _STEP_SECONDS + len(workers) / 1000


async def _keep_stepping(workers: list["SimulatedWorker"]) -> None:
    while True:
        if all(worker.can_train(workers[0].member.assignment.generation) for worker in workers):
            for worker in workers:
                worker.commit()
        await asyncio.sleep(_STEP_SECONDS)


async def _all_have_met(workers: list["SimulatedWorker"], after: float) -> None:
    for worker in workers:
        while worker.met_time <= after:
            worker.check()
            if time.monotonic() > after + DEADLINE:
                raise TrialFailed(f"no rendezvous ended in {DEADLINE:g} s")
            await asyncio.sleep(0.01)


class SimulatedWorker:
    """The real protocol logic on a connection of its own. It reports and meets its peers when a real worker would."""

    def __init__(self, address: str, size: int, rendezvous: Rendezvous) -> None:
        self.member, self.verdict_time, self.met_time = Member(), 0.0, 0.0
        self.member.request_rank()
        self.answered = asyncio.Event()
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._stub, self._rendezvous = ControllerStub(self._channel), rendezvous
        self._call = self._stub.Attend(wait_for_ready=True)
        self._meeting: asyncio.Task[None] | None = None
        self._heartbeat_seconds, self._nudge = 0.1, asyncio.Event()
        self._relay = KeyRelay(self._nudge.set)
        name = uuid.uuid4().hex
        hello = pb.Hello(job=_JOB, worker=name, name=name, host=name, description=_DESCRIPTION, initial_workers=size)
        self._tasks = [asyncio.create_task(self._report(hello)), asyncio.create_task(self._listen())]

    def check(self) -> None:
        for task in self._tasks:
            if task.done():
                raise TrialFailed(f"a worker's stream ended: {self.member.dismissal or task.exception()}")
        if self._meeting and self._meeting.done():
            self._meeting.result()

    async def die(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._channel.close()

    def can_train(self, generation: int) -> bool:
        return self.member.runs(generation) and self.met_time > self.verdict_time

    def commit(self) -> None:
        member = self.member
        if not member.settled:
            self._nudge.set()
        member.vote(Position(member.position.step + 1, member.position.shard + member.assignment.size))
        member.on_ballot(member.assignment.generation, [0])

    async def _report(self, hello: pb.Hello | None) -> None:
        loop, phase = asyncio.get_running_loop(), 1.0
        while True:
            telemetry = pb.Telemetry(samples=self.member.position.shard, loss=1.0, step_seconds=_STEP_SECONDS)
            report = pb.Report(hello=hello, status=self.member.status(), telemetry=telemetry)
            self._relay.fill(report)
            await self._call.write(report)
            hello = None
            heartbeat = loop.call_later(self._heartbeat_seconds * phase, self._nudge.set)
            await self._nudge.wait()
            self._nudge.clear()
            heartbeat.cancel()
            # As they train, real workers' heartbeats drift apart. Bursts would be cheaper to serve.
            phase = random.random() if self.member.settled and not report.status.settled else 1.0

    async def _meet(self) -> None:
        member = self.member
        where = pb.Rendezvous(job=_JOB, incarnation=member.incarnation, generation=member.assignment.generation)
        await self._rendezvous.attend(self._stub, self._relay, where, member.assignment)
        self.met_time = time.monotonic()

    async def _listen(self) -> None:
        member = self.member
        async for orders in self._call:
            verdict = member.verdict
            self._relay.on_orders(orders)
            member.on_orders(orders)
            self.answered.set()
            if member.verdict is not verdict:
                self.verdict_time, self._meeting = time.monotonic(), asyncio.create_task(self._meet())
            if member.bootstrap:
                member.on_bootstrapped(Position())
            self._heartbeat_seconds = min(orders.lease_seconds / 4, max(0.5, member.assignment.size / 400))
            if member.phase != pb.Status.RUNNING:
                self._nudge.set()
