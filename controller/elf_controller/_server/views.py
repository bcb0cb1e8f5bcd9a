"""A job as operators see it."""

import math
import time
from typing import Any

from google.protobuf.message import Message

from elf_controller._core.job import Job
from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.runtime import JobRuntime
from elf_proto import elf_pb2 as pb
from elf_proto._description import config_in


def describe(runtime: JobRuntime) -> pb.JobInfo:
    job, record, history = runtime.job, runtime.job.record, runtime.history
    workers = [
        pb.WorkerInfo(
            name=name,
            host=job.workers[worker].hello.host if worker in job.workers else "",
            rank=record.current.ranks.get(worker),
            state=_worker_state(job, worker),
            telemetry=runtime.telemetry(worker),
            replica=job.workers[worker].hello.replica.name if worker in job.workers else "",
        )
        for worker, name in job.names().items()
    ]
    running = record.stage is Stage.RUNNING
    members = [worker for worker in workers if running and worker.HasField("rank") and worker.state != "silent"]
    if len(timed := [worker for worker in members if worker.telemetry.compute_seconds]) > 1:
        max(timed, key=lambda worker: worker.telemetry.compute_seconds).slowest = True
    return pb.JobInfo(
        name=record.name,
        state=job_state(record),
        reason=record.fence or ("" if running else record.reason),
        generation=record.current.number,
        step=record.step,
        total_steps=record.total_steps,
        phase=job.phase if job.has_phases else None,
        phase_end=history.phase_end if job.has_phases else 0,
        config={} if job.is_blank else config_in(record.description),
        shard=record.shard,
        first_shard=record.first_shard,
        workers=workers,
        members=len(members),
        samples_per_second=history.samples_per_second if running and not record.fence else 0,
        loss=history.loss,
        checkpoint_age_seconds=history.checkpoint_time and max(time.time() - history.checkpoint_time, 0),
    )


def to_jsonable(value: Any) -> Any:
    """Messages as JSON data. Unlike protobuf's own mapping, it has every field, and numbers stay numbers."""
    if isinstance(value, Message):
        return {
            name: None if field.has_presence and not value.HasField(name) else to_jsonable(getattr(value, name))
            for name, field in value.DESCRIPTOR.fields_by_name.items()
        }
    if isinstance(value, dict):
        return {name: to_jsonable(item) for name, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else [to_jsonable(item) for item in value]


def job_state(record: JobRecord) -> str:
    return "recovering" if record.fence else record.stage.value


def _worker_state(job: Job, worker: str) -> str:
    if job.record.stage is Stage.FINISHED:
        return "leader" if worker == job.record.leader else "finished"
    if job.is_silent(worker):
        return "silent"
    if job.is_leaving(worker):
        return "leaving"
    return "training" if worker in job.record.current else "joining"
