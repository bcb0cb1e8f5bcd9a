"""A storage in memory whose decisions are in the mirror before they can be sent."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from elf_controller._core.record import JobRecord
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.stored_job import StoredJob, description_problem
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb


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
        found = [StoredJob.from_object(each) for each in mirror.claim_all()]
        super().__init__(None)
        self._mirror = mirror
        self._jobs: dict[str, _Job] = {}
        self._fitting: Mapping[str, str] = {}
        for stored in found:
            record = JobRecord.from_json(stored.record)
            super().store(record, stored.events, stored.history)
            self._jobs[stored.name] = _Job(stored, stored, _decided(record))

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

    def refusal(self, description: Mapping[str, str]) -> str | None:
        # Thousands of workers bring the same one, and comparing costs less than compressing.
        if (description := dict(description)) != self._fitting and (problem := description_problem(description)):
            return problem
        self._fitting = description
        return None

    def catch_up(self) -> None:
        """For another thread than the event loop's."""
        for job in list(self._jobs.values()):
            self._write(job)

    def _write(self, job: _Job) -> None:
        with job.writing:
            if (newest := job.newest) is not job.mirrored and not job.is_forgotten:
                self._mirror.write(newest.name, newest.to_content())
                job.mirrored = newest


def _decided(record: JobRecord) -> str:
    return replace(record, ballots=0, step=0, shard=0, first_shard=0).to_json()
