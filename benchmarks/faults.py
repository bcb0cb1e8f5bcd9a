"""One job that trains a transformer through hundreds of faults: how long each holds it up, and what it leaks."""

import math
import random
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.arena import Arena, TrialFailed, ask
from benchmarks.devices import Usage
from benchmarks.job import WORKERS, Job, gaps
from benchmarks.journal import Entry
from benchmarks.report import Options, Report, judged

_LEASE = 2.0
_LOSSES = ["kill"] * 5 + ["leave", "leave", "freeze", "kill in a join"]
_SIGNALS = {"leave": signal.SIGTERM, "freeze": signal.SIGSTOP}
_WITNESS = WORKERS - 1  # it is never a victim, so whatever leaks adds up in it
_SPARES = 15  # started together, while nothing is measured
_CALM_STEPS = 2
_LEVEL_BYTES = 48 << 20


class Fault(NamedTuple):
    kind: str
    began: float
    ended: float


def run(options: Options, report: Report) -> None:
    faults: list[Fault] = []
    usages: list[list[Usage]] = []
    chance, began = random.Random(0), time.monotonic()
    wanted, end = options.trials or 200, began + (options.seconds or math.inf)

    def tell(news: str) -> None:
        print(f"{time.monotonic() - began:.1f} s, {len(faults)} of {wanted} faults: {news}", file=sys.stderr)

    def inflict(kind: str) -> None:
        last_join = next((each.ended - each.began for each in reversed(faults) if each.kind == "join"), 0)
        faults.append(_inflict(job, kind, chance, last_join))
        tell(f"{kind}, settled in {faults[-1].ended - faults[-1].began:.2f} s")

    with Arena() as arena:
        job = Job(arena, "elf", workloads.small_gpt2(tiny=options.tiny), options.device, _LEASE, checksums=True)
        job.prepare(WORKERS)
        job.add(WORKERS)
        tell(f"a step takes {job.settle(_CALM_STEPS):.3f} s")
        report.raw |= {"faults": faults, "usages": usages, "journal": job.journal.read()}
        while not faults or (len(faults) < wanted and time.monotonic() < end):
            job.prepare(spares := min(_SPARES, math.ceil((wanted - len(faults)) / 2)))
            tell(f"{spares} spares are ready")
            for _ in range(spares):
                inflict(chance.choice(_LOSSES))
                if len(job.members) < WORKERS:
                    inflict("join")
                if time.monotonic() > end:
                    break
            else:  # no spare is left to hold memory
                others = [process for number, process in job.members.items() if number != _WITNESS]
                usages.append(ask([job.members[_WITNESS], *others]))
                tell(f"{usages[-1][0]}")
        _require_agreement(job.journal.read())
        _show_waits(faults, job.journal.read(), report)
        if len(usages) > 1:
            _show_growth(usages[0], usages[-1], report)


def _inflict(job: Job, kind: str, chance: random.Random, join_seconds: float) -> Fault:
    time.sleep(chance.random() * 0.1)  # to any phase of a step
    began, victim = time.monotonic(), None
    if "join" in kind:
        job.add()
    if kind == "kill in a join":
        time.sleep(chance.random() * join_seconds)
    if kind != "join":
        place = chance.choice([place for place, number in enumerate(job.members) if number != _WITNESS])
        victim = job.remove(place, _SIGNALS.get(kind, signal.SIGKILL))
    job.settle(_CALM_STEPS)
    fault = Fault(kind, began, time.monotonic())
    if victim:
        victim.signal(signal.SIGKILL)
        victim.join()
    return fault


def _require_agreement(journal: Sequence[Entry]) -> None:
    checksums: dict[int, float] = {}
    for entry in journal:
        if checksums.setdefault(entry.step, entry.checksum) != entry.checksum:
            raise TrialFailed(f"the members' weights differ after step {entry.step}")
    if (steps := [entry.step for entry in journal if entry.worker == _WITNESS]) != list(range(len(steps))):
        raise TrialFailed("a member that had no fault skipped or repeated a step")


def _show_waits(faults: Sequence[Fault], journal: Sequence[Entry], report: Report) -> None:
    witnessed = [entry for entry in journal if entry.worker == _WITNESS]
    commits = list(zip(witnessed[1:], gaps(witnessed), strict=True))
    sizes = {entry.workers for entry in witnessed[1:]}
    usual = {size: statistics.median(gap for entry, gap in commits if entry.workers == size) for size in sizes}
    waits, transfers, pauses = defaultdict(list), [], []
    for kind, began, ended in faults:
        during = [(entry, gap) for entry, gap in commits if began < entry.time <= ended]
        pauses.append(max(gap for _, gap in during))
        waits[kind].append(max(gap - usual[entry.workers] for entry, gap in during))
        if kind == "join":
            transfers.append(max(entry.transfer for entry in journal if began < entry.time <= ended))
    limits = {"kill": 0.3 + usual[WORKERS], "leave": 0.1, "join": 0.1 + statistics.median(transfers)}
    report.row("Usual step", "elf", [usual[WORKERS]], "ms")
    for kind, values in sorted(waits.items()):
        limit = limits.get(kind)
        target = judged(f"≤ {limit * 1000:.0f} ms", statistics.median(values) <= limit) if limit else ""
        report.row(f"Extra wait, {kind}", "elf", values, "ms", target=target)
    report.row("Transfer in a join", "elf", transfers, "ms")
    report.row("Pause, any fault", "elf", pauses, "ms")
    longest = max(gap for _, gap in commits)  # between the faults too
    report.row("Longest pause", "elf", [longest], "ms", target=judged("≤ the lease + 1 s", longest <= _LEASE + 1))


def _show_growth(first: Sequence[Usage], last: Sequence[Usage], report: Report) -> None:
    """Each has all members' usage, the witness's first."""

    def outside_the_allocator(usages: Sequence[Usage]) -> int:
        return usages[0].device - sum(usage.reserved for usage in usages)

    growth = {
        "host memory": last[0].resident - first[0].resident,
        "reserved GPU memory": last[0].reserved - first[0].reserved,
        "other GPU memory, all members": outside_the_allocator(last) - outside_the_allocator(first),
    }
    for name, grown in growth.items():
        target = judged(f"≤ {_LEVEL_BYTES >> 20} MiB", grown <= _LEVEL_BYTES)
        report.row(f"Growth after the first spares: {name}", "elf", [grown], "MiB", target=target)
