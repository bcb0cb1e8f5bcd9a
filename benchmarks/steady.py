"""The time of a step while nothing goes wrong. All contestants' workers are up at once, and take short turns."""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import contestants, workloads
from benchmarks.arena import Arena, Process, TrialFailed, ask
from benchmarks.contestants import Seat
from benchmarks.devices import now, peak_bytes, reset_peak
from benchmarks.report import Options, Report, judged, median_interval
from benchmarks.workloads import Rig, Workload

_TURN_SECONDS = 0.05
_FEWEST_STEPS = 3  # in a turn, and to warm up


class Entrant(NamedTuple):
    name: str
    contestant: str
    against: str = "DDP"
    micro_batches: bool = False
    deterministic: bool = False


DDP = Entrant("DDP", "ddp")
DDP_AGAIN = Entrant("DDP again (the noise)", "ddp")
ELF = Entrant("elf", "elf")
HSDP = Entrant("HSDP", "ddp", "HSDP")
SHARDED_ELF = Entrant("elf", "elf", "HSDP")
TORCHFT = Entrant("torchft", "torchft")
MICRO = Entrant("elf, two micro-batches each", "elf", "elf", micro_batches=True)
DETERMINISTIC = Entrant("elf, those and deterministic", "elf", MICRO.name, micro_batches=True, deterministic=True)
_VARIANTS = (DDP_AGAIN, MICRO, DETERMINISTIC)


@dataclass(frozen=True)
class Heat:
    workload: Workload
    workers: int
    entrants: Sequence[Entrant]
    seconds: float
    # For elf over torch's own. With none, that is not shown.
    limit: float | None = None
    memory_limit: float | None = None

    @property
    def name(self) -> str:
        return f"{self.workload.name}, {self.workers} worker{'s' * (self.workers > 1)}"


def mlps(options: Options, report: Report) -> None:
    everyone = [DDP, ELF, TORCHFT, MICRO, DETERMINISTIC, DDP_AGAIN]
    heats = [Heat(workloads.LARGE_MLP, 2, everyone, 18, 1.0), Heat(workloads.SMALL_MLP, 2, everyone, 8, 1.25)]
    _run_heats(heats, options.trials or 2, options, report)


def large_models(options: Options, report: Report) -> None:
    """Peak memory, and what `deterministic` costs. A step beside DDP's would flatter elf here: see `gpu_step`."""
    gpt2, resnet = workloads.gpt2(tiny=options.tiny), workloads.resnet(tiny=options.tiny)
    # Four processes at a time, to fit in 80 GB.
    heats = [
        Heat(gpt2, 1, [DDP, ELF, MICRO, DETERMINISTIC], 8),
        Heat(resnet, 1, [DDP, ELF, MICRO, DETERMINISTIC], 8),
        Heat(gpt2, 2, [DDP, ELF], 2),
        Heat(resnet, 2, [DDP, ELF], 2),
        Heat(gpt2, 2, [MICRO, DETERMINISTIC], 6),
    ]
    _run_heats([replace(heat, memory_limit=1.02) for heat in heats], options.trials or 1, options, report)


def sharded(options: Options, report: Report) -> None:
    """Beside HSDP. On a GPU four ranks hide each other's idle time, which one rank alone lays bare."""
    if options.device.type == "cpu":
        workload, sizes, seconds = workloads.gpt2_for_the_cpu(), [2], 60
    else:
        workload, sizes, seconds = replace(workloads.gpt2(tiny=options.tiny), samples_each=4), [2, 1], 20
    entrants = [HSDP, SHARDED_ELF]
    heats = [Heat(replace(workload, replica_size=size), size * size, entrants, seconds, 1.05, 1.05) for size in sizes]
    _run_heats(heats, options.trials or 2, options, report)


def frameworks(options: Options, report: Report) -> None:
    """Beside each framework's own DDP. On a GPU two ranks hide each other's idle time, which one alone lays bare."""
    if options.device.type == "cpu":
        workload, sizes, seconds = workloads.gpt2_for_the_cpu(), [2], 90
    else:
        workload, sizes, seconds = replace(workloads.gpt2(tiny=options.tiny), samples_each=8), [1, 2], 12
    named = [replace(workload, name=f"{workload.name} in {each}", framework=each) for each in ("Trainer", "Lightning")]
    heats = [Heat(each, size, [DDP, ELF], seconds, 1.02) for each in named for size in sizes]
    _run_heats(heats, options.trials or 2, options, report)


def _run_heats(heats: list[Heat], launches: int, options: Options, report: Report) -> None:
    for heat in heats:
        entrants = [entrant for entrant in heat.entrants if entrant.contestant in options.contestants]
        entrants = [entrant for entrant in entrants if entrant not in _VARIANTS or not options.plain]
        if not entrants or options.only not in heat.name:
            continue
        heat = replace(heat, entrants=entrants, seconds=(options.seconds or heat.seconds) / launches)
        steps: dict[str, list[float]] = defaultdict(list)
        peaks: dict[str, int] = {}
        with report.attempt(heat.name):
            for _ in range(launches):  # a process can be lucky in where its memory lies
                _launch(heat, options.device, steps, peaks)
            _show(heat, steps, peaks, report)


def _launch(heat: Heat, device: torch.device, steps: dict[str, list[float]], peaks: dict[str, int]) -> None:
    with Arena() as arena:
        teams = {entrant.name: _start(arena, entrant, heat, device) for entrant in heat.entrants}
        for team in teams.values():
            for process in team:
                process.receive()
        lengths = {
            name: max(_FEWEST_STEPS, round(_TURN_SECONDS / ask(team, _FEWEST_STEPS)[0].step))
            for name, team in teams.items()
        }
        end = time.monotonic() + heat.seconds
        while time.monotonic() < end:
            for name in random.sample(list(teams), len(teams)):
                turns = ask(teams[name], lengths[name])
                steps[name].append(float(np.mean([turn.step for turn in turns])))
                peaks[name] = max(turn.peak for turn in turns)


def _start(arena: Arena, entrant: Entrant, heat: Heat, device: torch.device) -> list[Process]:
    seat = replace(
        contestants.open_job(arena, entrant.contestant, heat.workers),
        micro_batch_size=heat.workload.samples_each // 2 if entrant.micro_batches else None,
        options={"deterministic": entrant.deterministic},
    )
    arguments = (entrant.contestant, heat.workload, device)
    return [
        arena.spawn(f"{entrant.name} {number}", _work, *arguments, replace(seat, number=number))
        for number in range(heat.workers)
    ]


class Turn(NamedTuple):
    step: float
    peak: int


def _work(pipe: Connection, contestant: str, workload: Workload, device: torch.device, seat: Seat) -> None:
    commits = contestants.module(contestant).train(Rig(workload, device), seat)
    for _ in range(_FEWEST_STEPS):
        next(commits)
    if workload.replica_size:
        reset_peak(device)  # the model was built whole
    pipe.send("ready")
    while count := pipe.recv():
        next(commits)  # untimed: it brings the workers into step, and the weights back into the caches
        began = now(device)
        sizes = {next(commits).workers for _ in range(count)}
        seconds = now(device) - began
        if sizes != {seat.terms.workers}:
            raise TrialFailed(f"steps were made by {sizes} workers")
        pipe.send(Turn(seconds / count, peak_bytes(device)))


def _show(heat: Heat, steps: dict[str, list[float]], peaks: dict[str, int], report: Report) -> None:
    for entrant in [entrant for entrant in heat.entrants if heat.limit or entrant.micro_batches]:
        own, ratio, target = steps[entrant.name], "", ""
        if entrant.name != entrant.against and entrant.against in steps:
            ratios = np.divide(own, steps[entrant.against])
            low, high = median_interval(ratios)
            overall = np.mean(own) / np.mean(steps[entrant.against])
            ratio = f"{np.median(ratios):.3f} ({low:.3f} to {high:.3f}; means {overall:.3f}) of {entrant.against}"
            if entrant.name == ELF.name and heat.limit:
                target = judged(f"≤ {heat.limit:.2f} of {entrant.against}", np.median(ratios) <= heat.limit)
        if entrant == TORCHFT and ELF.name in steps:
            target = judged("elf below this", np.median(np.divide(steps[ELF.name], own)) < 1)
        report.row(f"Step: {heat.name}", entrant.name, own, "ms", ratio=ratio, target=target)
    for entrant in heat.entrants if heat.memory_limit else ():
        ratio = target = ""
        if entrant.name != entrant.against and entrant.against in peaks:
            share = peaks[entrant.name] / peaks[entrant.against]
            ratio = f"{share:.3f} of {entrant.against}"
            if entrant.name == ELF.name and heat.memory_limit:
                target = judged(f"≤ {heat.memory_limit:.2f} of {entrant.against}", share <= heat.memory_limit)
        report.row(f"Peak memory: {heat.name}", entrant.name, [peaks[entrant.name]], "MiB", ratio=ratio, target=target)
