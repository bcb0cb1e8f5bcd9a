"""A storage in memory whose decisions are in the mirror before they can be sent."""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from elf_controller._core.record import JobRecord
from elf_controller._server.kubernetes.api import ApiError, Conflict, Unavailable
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.stored_job import StoredJob, description_problem
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger

_REFUSAL_SECONDS = 2  # for which one stands: a worker asks again at once, and each answer holds up the event loop


@dataclass
class _Job:
    newest: StoredJob
    mirrored: StoredJob | None = None
    decided: str = ""  # the mirrored record, without its position
    is_forgotten: bool = False
    writing: threading.Lock = field(default_factory=threading.Lock)


class MirroredStorage(Storage):
    """Positions and history decide nothing, so they wait for `catch_up`, and the event loop does not wait for them."""

    def __init__(self, mirror: Mirror) -> None:
        found = mirror.claim_all()
        super().__init__(None)
        self._mirror = mirror
        self._jobs: dict[str, _Job] = {}
        self._unreadable: dict[str, str] = {}  # why, by the object's name
        self._refusals: dict[str, tuple[float, str]] = {}  # until when, and why, by the job's name
        jobs = []
        for each in found:
            try:
                jobs.append(StoredJob.from_object(each))
            except ControllerError as error:
                get_logger().error(str(error))
                self._unreadable[each["metadata"]["name"]] = str(error)
                mirror.disown(each["metadata"]["name"])
        for stored, newest in zip(jobs, _with_distinct_event_ids(jobs), strict=True):
            record = JobRecord.from_json(stored.record)
            super().store(record, newest.events, stored.history)
            self._jobs[stored.name] = _Job(newest, stored, _decided(record))

    def store(self, record: JobRecord, events: Sequence[pb.Event], history: Mapping[str, str] = {}) -> None:
        super().store(record, events, history)
        text = record.to_json()
        job = self._jobs.setdefault(record.name, _Job(StoredJob(record.name, text)))
        job.newest = job.newest.updated(text, events, history)
        if (decided := _decided(record)) != job.decided or events:
            self._write(job)
            job.decided = decided

    def store_history(self, job: str, history: Mapping[str, str]) -> None:
        super().store_history(job, history)
        if known := self._jobs.get(job):
            known.newest = known.newest.updated(known.newest.record, (), history)

    def forget(self, job: str) -> None:
        if known := self._jobs.get(job):
            with known.writing:
                self._mirror.delete(job)
                known.is_forgotten = True
            del self._jobs[job]
        super().forget(job)

    def refusal(self, job: str, description: Mapping[str, str]) -> str | None:
        """A write that fails ends the term for all jobs, so this looks for what would make it fail every time."""
        self._refusals = {name: each for name, each in self._refusals.items() if each[0] > time.monotonic()}
        if job not in self._refusals and (problem := self._creation_problem(job)):
            self._refusals[job] = time.monotonic() + _REFUSAL_SECONDS, problem
        return self._refusals[job][1] if job in self._refusals else description_problem(dict(description))

    def catch_up(self) -> None:
        """For another thread than the event loop's."""
        for job in list(self._jobs.values()):
            self._write(job)

    def _creation_problem(self, job: str) -> str | None:
        try:
            self._mirror.try_creating(job)
        except (Conflict, Unavailable):
            return self._unreadable.get(self._mirror.name(job))
        except ApiError as error:
            return f"the controller cannot store another job: {error}"
        return None

    def _write(self, job: _Job) -> None:
        with job.writing:
            if (newest := job.newest) is not job.mirrored and not job.is_forgotten:
                self._mirror.write(newest.name, newest.to_content())
                job.mirrored = newest


def _with_distinct_event_ids(jobs: Sequence[StoredJob]) -> Iterator[StoredJob]:
    """A job that was imported, or that an earlier term made late, had its events numbered apart from the others'."""
    unused = itertools.count(1 + max((event.id for job in jobs for event in job.events), default=0))
    taken: set[int] = set()
    for job in jobs:
        ids = {event.id for event in job.events}
        yield job if taken.isdisjoint(ids) else job.renumbered(unused)
        taken |= ids


def _decided(record: JobRecord) -> str:
    return replace(record, ballots=0, step=0, shard=0, first_shard=0).to_json()
