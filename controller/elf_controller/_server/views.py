"""A job as operators see it."""

import math
import time
from typing import Any

from google.protobuf.message import Message

from elf_controller._core.job import Job
from elf_controller._core.outbox import listed
from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.ledger import Ledger
from elf_controller._server.runtime import JobRuntime
from elf_proto import elf_pb2 as pb
from elf_proto._description import config_in

# A job is stalled once its next step has taken as long as both of these.
_STALL_STEPS = 5
_LEAST_STALL_SECONDS = 10.0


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
    for member in members:
        _split_step(member)
    if len(timed := [worker for worker in members if worker.telemetry.compute_seconds]) > 1:
        max(timed, key=_working_seconds).slowest = True
    info = pb.JobInfo(
        name=record.name,
        state=job_state(record),
        stalled=is_stalled(runtime),
        reason=_reason(job),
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
        loss_is_not_finite=not math.isfinite(history.loss or 0),
        checkpoint_age_seconds=history.checkpoint_time and max(time.time() - history.checkpoint_time, 0),
    )
    if running and history.moved_at:  # the ledger knows better, once the first step is done
        info.step_age_seconds = max(0.0, time.time() - history.moved_at)
    _add_balance(info, history.ledger, is_resuming=running and history.ledger.generation < record.verdict.number)
    return info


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


def is_stalled(runtime: JobRuntime) -> bool:
    history = runtime.history
    if not history.moved_at or job_state(runtime.job.record) != "running":
        return False
    overdue = max(_LEAST_STALL_SECONDS, _STALL_STEPS * history.step_seconds)
    return time.time() - history.moved_at > overdue


def _reason(job: Job) -> str:
    record = job.record
    if names := job.in_debugger():
        return f"stopped in a debugger: {listed(names)}"
    if record.stage is Stage.WAITING and job.workers:
        awaited = next(iter(job.workers.values())).hello.initial_workers
        return f"its first step waits for {awaited} workers, and has {len(job.workers)}"
    return record.fence or ("" if record.stage is Stage.RUNNING else record.reason)


def _split_step(member: pb.WorkerInfo) -> None:
    telemetry = member.telemetry
    if telemetry.step_seconds and telemetry.HasField("wait_seconds"):
        member.data_seconds, member.wait_seconds = telemetry.data_seconds, telemetry.wait_seconds
        member.compute_seconds = max(0.0, telemetry.step_seconds - member.data_seconds - member.wait_seconds)


def _working_seconds(member: pb.WorkerInfo) -> float:
    """A worker of an earlier release times only its inner loop."""
    return member.data_seconds + member.compute_seconds or member.telemetry.compute_seconds


def _add_balance(job: pb.JobInfo, ledger: Ledger, *, is_resuming: bool) -> None:
    if (committed_at := ledger.committed_at) is None:
        return
    job.step_age_seconds, job.steps_redone = max(0.0, time.time() - committed_at), ledger.steps_redone
    is_down = (is_resuming or job.state in ("recovering", "interrupted")) and not ledger.is_finished
    useful, job.lost_seconds = ledger.useful_seconds, ledger.paused_seconds + is_down * job.step_age_seconds
    if useful + job.lost_seconds > 0:
        job.goodput = useful / (useful + job.lost_seconds)


def _worker_state(job: Job, worker: str) -> str:
    if job.record.stage is Stage.FINISHED:
        return "leader" if worker == job.record.leader else "finished"
    if job.is_silent(worker):
        return "silent"
    if job.is_leaving(worker):
        return "leaving"
    return "training" if worker in job.record.current else "joining"
