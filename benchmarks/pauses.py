"""How much longer than usual a survivor waits for a commit when a worker joins, leaves, is killed or freezes."""

import random
import signal
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from benchmarks import workloads
from benchmarks.arena import Arena
from benchmarks.job import LEASE, WORKERS, Job, gaps
from benchmarks.report import Options, Report, judged
from benchmarks.workloads import SLEEPING_STEP, Workload

_SIGNALS = {"leave": signal.SIGTERM, "kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
_SHARES_OF_TORCHFT = {"leave": 0.5, "kill": 0.5, "join": 1.0}
_TRIALS_FOR_ONE_OF_TORCHRUN = 5


@dataclass(frozen=True)
class Course:
    """A trial is a fresh job that goes through `events`. "nothing" shows how much steps vary by themselves."""

    workload: Workload
    events: Sequence[str]
    limits: dict[str, float]
    lease: float
    calm_steps: int  # after each event


class Pause(NamedTuple):
    wait: float
    usual_step: float


def sleeping(options: Options, report: Report) -> None:
    limits = {"leave": SLEEPING_STEP, "join": SLEEPING_STEP, "kill": 2 * SLEEPING_STEP, "freeze": LEASE + 0.2}
    course = Course(workloads.SLEEPER, ["nothing", "leave", "join", "kill", "join", "freeze"], limits, LEASE, 10)
    _run(course, options.among("elf", "torchft", "torchrun"), options.trials or 10, options, report)


def sharded(options: Options, report: Report) -> None:
    workload = replace(workloads.SLEEPER, name="50 ms steps, replicas of 2", replica_size=2)
    course = Course(workload, ["nothing", "kill"], {"kill": 2 * SLEEPING_STEP}, LEASE, 10)
    _run(course, options.among("elf", "torchft"), options.trials or 10, options, report)


def _run(course: Course, contestants: list[str], trials: int, options: Options, report: Report) -> None:
    if options.only:
        if options.only not in course.events:
            raise ValueError(f"--only must be one of {', '.join(dict.fromkeys(course.events))}")
        course = replace(course, events=["leave", "join"] if options.only == "join" else [options.only])
    pauses: dict[str, dict[str, list[Pause]]] = defaultdict(lambda: defaultdict(list))
    for trial in range(trials):
        for contestant in contestants:
            if contestant != "torchrun" or trial % _TRIALS_FOR_ONE_OF_TORCHRUN == 0:
                with report.attempt(f"{contestant}, trial {trial}"), Arena() as arena:
                    _trial(arena, contestant, course, trial, options.device, pauses, report)
    for event, by_contestant in pauses.items():
        _show(course, event, by_contestant, report)


def _trial(
    arena: Arena,
    contestant: str,
    course: Course,
    trial: int,
    device: torch.device,
    pauses: dict[str, dict[str, list[Pause]]],
    report: Report,
) -> None:
    job = Job(arena, contestant, course.workload, device, course.lease)
    job.prepare(WORKERS + course.events.count("join"))
    job.add(WORKERS)
    usual = {len(job.members): job.settle(course.calm_steps)}
    chance, moments = random.Random(trial), []  # the same victims and phases for every contestant
    for event in course.events:
        time.sleep(chance.random() * usual[len(job.members)])
        before, began = set(job.members), time.monotonic()
        victim = job.remove(chance.randrange(len(job.members)), _SIGNALS[event]) if event in _SIGNALS else None
        if event == "join":
            job.add()
        usual[len(job.members)] = job.settle(course.calm_steps)
        pauses[event][contestant].append(_pause(job, before & job.members.keys(), began, usual))
        moments.append((event, began))
        if victim:
            victim.signal(signal.SIGKILL)
    report.raw[f"{contestant}, trial {trial}"] = {"events": moments, "journal": job.journal.read()}


def _pause(job: Job, survivors: set[int], began: float, usual: dict[int, float]) -> Pause:
    """The longest gap between two commits of any survivor, less a usual step with as many workers."""
    entries, waits = job.journal.read(), []
    for survivor in survivors:
        own = [entry for entry in entries if entry.worker == survivor]
        for entry, gap in zip(own[1:], gaps(own), strict=True):
            if entry.time > began:
                waits.append(gap - usual.get(entry.workers, min(usual.values())))
    return Pause(max(waits), usual[len(job.members)])


def _show(course: Course, event: str, pauses: dict[str, list[Pause]], report: Report) -> None:
    name, waits = course.workload.name, {who: [pause.wait for pause in each] for who, each in pauses.items()}
    medians = {who: statistics.median(each) for who, each in waits.items()}
    for who, each in pauses.items():
        ratio = target = ""
        if who == "elf" and event in course.limits:
            target = judged(f"≤ {course.limits[event] * 1000:.0f} ms", medians[who] <= course.limits[event])
            if "torchft" in medians:
                ratio = f"{medians[who] / medians['torchft']:.2f} of torchft"
                if share := _SHARES_OF_TORCHFT.get(event):
                    target += "; " + judged(f"≤ {share:g} of torchft", medians[who] <= share * medians["torchft"])
        if event == "nothing":
            report.row(f"Usual step: {name}", who, [pause.usual_step for pause in each], "ms")
        report.row(f"Extra wait, {event}: {name}", who, waits[who], "ms", ratio=ratio, target=target)
