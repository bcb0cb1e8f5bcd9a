"""Prometheus metrics. Each scrape is built afresh, so a worker or job that is gone leaves no series behind."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from elf_controller._server.charges import KINDS
from elf_controller._server.history import PAUSE_BUCKETS
from elf_controller._server.runtime import JobRuntime
from elf_controller._server.views import describe
from elf_proto import elf_pb2 as pb

_STATES = ("waiting", "running", "recovering", "interrupted", "finished", "failed")

_GAUGES = {
    "elf_job_state": "1 for the state that the job is in, and 0 for the others.",
    "elf_members": "Workers that are training in the job.",
    "elf_step": "Committed steps.",
    "elf_planned_steps": "The step at which the job ends, if it has a set end.",
    "elf_phase": "The phase that the job is in, from 0, if it has several.",
    "elf_generation": "The number of the current member list.",
    "elf_samples_per_second": "The whole job's recent rate.",
    "elf_loss": "The loss of a recent step.",
    "elf_checkpoint_age_seconds": "Time since the newest checkpoint was written.",
    "elf_goodput_ratio": "The share of the job's time that went into steps that stand.",
    "elf_step_age_seconds": "Time since the newest step was committed.",
    "elf_worker_step_seconds": "A recent step, from commit to commit.",
    "elf_worker_data_seconds": "The part of that step that this worker spent on getting its samples.",
    "elf_worker_compute_seconds": "The part of that step that this worker spent computing.",
    "elf_worker_wait_seconds": "The part of that step that this worker spent waiting for the other members.",
    "elf_gpu_info": "The model and UUID of a worker's GPU.",
    "elf_gpu_memory_used_bytes": "Memory in use on a worker's GPU, by any process.",
    "elf_gpu_memory_total_bytes": "All memory of a worker's GPU.",
    "elf_gpu_load_percent": "The share of recent time in which a worker's GPU ran a kernel.",
    "elf_gpu_temperature_celsius": "The temperature of a worker's GPU.",
}
# By kind of event. A reason that is listed starts at 0, since a query sees no increase in a new series.
_COUNTERS = {
    "join": ("elf_joins", "Workers that joined.", ["start", "resume", "arrived"]),
    "leave": ("elf_leaves", "Workers that left in good order.", ["asked", "removed", "closed"]),
    "failure": (
        "elf_failures",
        "Workers that were lost.",
        [
            "disconnected",
            "lease_expired",
            "exception",
            "stalled",
            "breaks_group",
            "gpu",
            "no_state",
            "replica",
            "unknown_generation",
        ],
    ),
    "refusal": ("elf_refusals", "Workers that were not let in.", ["mismatch", "unreachable", "job_failed"]),
}

Reading = tuple[str, dict[str, str], float]


class MetricsSnapshot(Collector):
    """Take it on the event loop. It may then be collected, which is most of the work, on any thread."""

    def __init__(self, runtimes: Iterable[JobRuntime]) -> None:
        self._jobs = [(describe(runtime), runtime.history.totals()) for runtime in runtimes]

    def collect(self) -> list[Metric]:
        return [*self._gauges(), *self._counters(), *self._costs(), self._pauses()]

    def _gauges(self) -> Iterable[Metric]:
        gauges = {name: GaugeMetricFamily(name, text) for name, text in _GAUGES.items()}
        for job, _ in self._jobs:
            for name, labels, value in itertools.chain(_job_readings(job), _worker_readings(job)):
                # `job` is a label that Prometheus sets itself.
                gauges[name].add_sample(name, {"job_name": job.name, **labels}, value)
        return gauges.values()

    def _counters(self) -> Iterator[Metric]:
        for kind, (name, text, reasons) in _COUNTERS.items():
            counter = CounterMetricFamily(name, text, labels=["job_name", "reason"])
            for job, totals in self._jobs:
                counts = {reason: count for (its_kind, reason), count in totals.events.items() if its_kind == kind}
                for reason, count in (dict.fromkeys(reasons, 0) | counts).items():
                    counter.add_metric([job.name, reason], count)
            yield counter

    def _costs(self) -> list[Metric]:
        seconds = CounterMetricFamily(
            "elf_lost_seconds", "Time lost in pauses and outages that have ended.", labels=["job_name", "kind"]
        )
        steps = CounterMetricFamily("elf_steps_redone", "Steps that were begun and run again.", labels=["job_name"])
        for job, totals in self._jobs:
            steps.add_metric([job.name], job.steps_redone)
            for kind in KINDS:
                seconds.add_metric([job.name, kind], totals.lost_seconds.get(kind, 0))
        return [seconds, steps]

    def _pauses(self) -> Metric:
        histogram = HistogramMetricFamily(
            "elf_pause_seconds", "Time between the two commits around a change of members.", labels=["job_name"]
        )
        for job, totals in self._jobs:
            buckets = zip(map(floatToGoString, PAUSE_BUCKETS), itertools.accumulate(totals.pauses), strict=True)
            histogram.add_metric([job.name], list(buckets), totals.paused_seconds)
        return histogram


def _job_readings(job: pb.JobInfo) -> Iterator[Reading]:
    for state in _STATES:
        yield "elf_job_state", {"state": state}, state == job.state
    yield "elf_members", {}, job.members
    yield "elf_step", {}, job.step
    yield "elf_generation", {}, job.generation
    yield "elf_samples_per_second", {}, job.samples_per_second
    if job.total_steps:
        yield "elf_planned_steps", {}, job.total_steps
    for field, value in job.ListFields():
        if field.name in ("phase", "loss", "checkpoint_age_seconds", "step_age_seconds"):
            yield f"elf_{field.name}", {}, value
    if job.HasField("goodput"):
        yield "elf_goodput_ratio", {}, job.goodput


def _worker_readings(job: pb.JobInfo) -> Iterator[Reading]:
    seen: Counter[str] = Counter()
    for worker in job.workers:
        name = worker.name
        while seen[name]:  # names need not be unique, but series must
            seen[name] += 1
            name = f"{name}#{seen[name]}"
        seen[name] = 1
        labels, telemetry = {"worker": name}, worker.telemetry
        if telemetry.step_seconds:
            yield "elf_worker_step_seconds", labels, telemetry.step_seconds
            yield "elf_worker_compute_seconds", labels, worker.compute_seconds or telemetry.compute_seconds
        if worker.HasField("wait_seconds"):
            yield "elf_worker_data_seconds", labels, worker.data_seconds
            yield "elf_worker_wait_seconds", labels, worker.wait_seconds
        if telemetry.HasField("gpu"):
            yield "elf_gpu_info", labels | {"model": telemetry.gpu.model, "uuid": telemetry.gpu.uuid}, 1
        for field, value in telemetry.gpu.ListFields():
            if f"elf_gpu_{field.name}" in _GAUGES:
                yield f"elf_gpu_{field.name}", labels, value
