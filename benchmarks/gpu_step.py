"""What a step costs a member that has a GPU to itself, measured with one GPU.

One rank alone holds no ballot, and two ranks that share a GPU fill each other's idle time. So here one member computes
and a second only votes. The first sums its gradients over a group of one, as does the DDP that it takes turns with.
"""

import itertools
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import DeviceType
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import elf
from benchmarks import contestants, workloads
from benchmarks.arena import Arena
from benchmarks.contestants import Seat
from benchmarks.devices import now
from benchmarks.report import Options, Report, judged, median_interval
from benchmarks.workloads import Batch, Rig, Workload
from elf._comm.backends.gloo import Gloo
from elf._comm.backends.nccl import Nccl
from elf._sync.attempt import Attempt
from elf._sync.bucketed import BucketedReducer
from elf._sync.context import StepContext
from elf._sync.timer import ComputeTimer

ELF, FREE, READS, FLOOR = "elf", "DDP that never waits", "DDP that reads its loss", "DDP that waits before its update"

_TURN_STEPS = 8
_WARM_UP_STEPS = 5
_NEAR_THE_FLOOR = 0.01
_LONGEST_SECONDS = 600.0


class Shape(NamedTuple):
    workload: Workload
    limit: float  # for elf's step over that of a DDP that never waits

    @property
    def name(self) -> str:
        return f"{self.workload.name} at {self.workload.samples_each}"


class Timings(NamedTuple):
    """Each in seconds a step."""

    steps: dict[str, list[float]]
    idle: dict[str, float]  # the GPU's, under torch's profiler
    launch: float  # the host's time to queue one of DDP's steps. The GPU is the limit only if a step takes longer


def run(options: Options, report: Report) -> None:
    gpt2, resnet = workloads.gpt2(tiny=options.tiny), workloads.resnet(tiny=options.tiny)
    shapes = [
        Shape(gpt2, 1.02),
        Shape(replace(gpt2, samples_each=gpt2.samples_each // 3), 1.05),
        Shape(resnet, 1.02),
        Shape(replace(resnet, samples_each=resnet.samples_each // 2), 1.05),
    ]
    shapes = [shape for shape in shapes if options.only in shape.name]
    with Arena() as arena:
        seat = contestants.open_job(arena, "elf", 2)
        member = arena.spawn("the member that computes", _compute, shapes, seat, options)
        arena.spawn("the member that votes", _vote, shapes, seat, options.device)
        for shape in shapes:
            _show(shape, member.receive(_LONGEST_SECONDS), report)


def _trainer(rig: Rig, seat: Seat, number: int) -> elf.Trainer:
    """The voter's weights never change and it takes no time, so comparing and balancing are off."""
    job = {"controller": seat.address, "job": f"shape-{number}", "initial_workers": 2}
    return elf.Trainer(rig.model, rig.optimizer, drift_every=None, balance=False, progress=False, **job)


def _divert_allreduce(device: torch.device, allreduce: Callable[..., Any]) -> None:
    backend = Nccl if device.type == "cuda" else Gloo
    start = backend.start

    def diverted(self: Any, collective: str, *arguments: Any) -> Any:
        return allreduce(*arguments) if collective == "allreduce" else start(self, collective, *arguments)

    patch.object(backend, "start", diverted).start()


def _vote(pipe: Connection, shapes: list[Shape], seat: Seat, device: torch.device) -> None:
    """It launches no kernel, which would take the GPU from the other."""
    begin = StepContext.begin

    def begin_without_statistics(self: StepContext, *arguments: Any, **options: Any) -> None:
        begin(self, *arguments, **options)
        self.statistics.layers = []

    patch.object(StepContext, "begin", begin_without_statistics).start()
    patch.object(Attempt, "_sum_gradients", lambda *_: ({}, None)).start()
    patch.object(BucketedReducer, "start_reduce", lambda _: [[], []]).start()
    patch("elf._sync.context.ComputeTimer", lambda _: ComputeTimer(None)).start()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # or each message would wake it on the sender's core
    for number, shape in enumerate(shapes):
        with _trainer(Rig(shape.workload, device), seat, number) as trainer:
            for step in trainer.steps(range(10**6), batch_size=2, collate_fn=len):
                for _ in step:
                    step.backward(torch.zeros((), requires_grad=True))


def _compute(pipe: Connection, shapes: list[Shape], seat: Seat, options: Options) -> None:
    device = options.device
    backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=gpu)
    assert dist.group.WORLD
    _divert_allreduce(device, dist.group.WORLD.allreduce)
    for number, shape in enumerate(shapes):
        ours, theirs = Rig(shape.workload, device), Rig(shape.workload, device)
        batch = ours.dataset.__getitems__(list(range(shape.workload.samples_each)))
        ddp = DistributedDataParallel(theirs.model, gradient_as_bucket_view=True)
        with _trainer(ours, seat, number) as trainer:
            loops = {habit: _ddp_loop(theirs, ddp, batch, habit) for habit in (FREE, READS, FLOOR)}
            loops[ELF] = _elf_loop(ours, trainer, batch)
            pipe.send(_take_turns(loops, options))


def _elf_loop(rig: Rig, trainer: elf.Trainer, batch: Batch) -> Iterator[None]:
    for step in trainer.steps(range(10**6), batch_size=2, collate_fn=len):  # like DDP's loop, it loads nothing
        for _ in step:
            step.backward(rig.loss(rig.model, batch))
        rig.optimizer.step()
        yield


def _ddp_loop(rig: Rig, model: nn.Module, batch: Batch, habit: str) -> Iterator[None]:
    while True:
        rig.optimizer.zero_grad()
        loss = rig.loss(model, batch)
        loss.backward()
        if habit == FLOOR:
            now(rig.device)
        rig.optimizer.step()
        if habit == READS:
            loss.item()
        yield


def _take_turns(loops: dict[str, Iterator[None]], options: Options) -> Timings:
    device = options.device
    for loop in loops.values():
        _time_turn(loop, device, _WARM_UP_STEPS)
    steps, launches = defaultdict(list), []
    for _ in range(options.trials or 12):
        for name in random.sample(list(loops), len(loops)):
            steps[name].append(_time_turn(loops[name], device, _TURN_STEPS))
        began = now(device)
        next(loops[FREE])
        launches.append(time.monotonic() - began)
    idle = {name: _idle_seconds(loop) for name, loop in loops.items() if options.profile}
    return Timings(steps, idle, float(np.median(launches)))


def _time_turn(loop: Iterator[None], device: torch.device, steps: int) -> float:
    """On a GPU the marks are events: a wait at either end would cost a loop that never waits its lead."""
    next(loop)
    first = _mark(device)
    for _ in range(steps):
        next(loop)
    last = _mark(device)
    now(device)
    seconds: float = first.elapsed_time(last) / 1000 if device.type == "cuda" else last - first
    return seconds / steps


def _mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.monotonic()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def _idle_seconds(loop: Iterator[None]) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_TURN_STEPS):
            next(loop)
        torch.cuda.synchronize()
    kernels = [event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda kernel: kernel.start)
    busy_until = itertools.accumulate((kernel.end for kernel in kernels), max)
    idle: float = sum(max(0, kernel.start - end) for kernel, end in zip(kernels[1:], busy_until, strict=False))
    return idle / 1e6 / _TURN_STEPS


def _show(shape: Shape, timings: Timings, report: Report) -> None:
    def ratio(name: str, against: str) -> tuple[float, str]:
        ratios = np.divide(timings.steps[name], timings.steps[against])
        low, high = median_interval(ratios)
        return float(np.median(ratios)), f"{np.median(ratios):.3f} ({low:.3f} to {high:.3f}) of {against}"

    measure = f"Step: {shape.name}"
    report.row(measure, FREE, timings.steps[FREE], "ms")
    for name in (READS, FLOOR):
        report.row(measure, name, timings.steps[name], "ms", ratio=ratio(name, FREE)[1])
    for against, limit in ((FREE, shape.limit), (READS, 1.0)):
        floor, (ours, text) = ratio(FLOOR, against)[0], ratio(ELF, against)
        limit = floor + _NEAR_THE_FLOOR if floor > limit else limit
        report.row(measure, ELF, timings.steps[ELF], "ms", ratio=text, target=judged(f"≤ {limit:.3f}", ours <= limit))
    report.row(f"Launching a step: {shape.name}", FREE, [timings.launch], "ms")
    for name, seconds in timings.idle.items():
        report.row(f"GPU idle a step: {shape.name}", name, [seconds], "ms")
