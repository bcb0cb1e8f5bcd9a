"""A storage in memory whose decisions are in the mirror before they can be sent."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from elf_controller._core.record import JobRecord
from elf_controller._server.kubernetes.api import ApiError, Conflict, Unavailable
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.stored_job import StoredJob, description_problem
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger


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
        for each in found:
            try:
                stored = StoredJob.from_object(each)
            except ControllerError as error:
                get_logger().error(str(error))
                self._unreadable[each["metadata"]["name"]] = str(error)
                mirror.disown(each["metadata"]["name"])
                continue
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

    def refusal(self, job: str, description: Mapping[str, str]) -> str | None:
        """A write that fails ends the term for all jobs, so this looks for what would make it fail every time."""
        try:
            self._mirror.try_creating(job)
        except (Conflict, Unavailable):
            if problem := self._unreadable.get(self._mirror.name(job)):
                return problem
        except ApiError as error:
            return f"the controller cannot store another job: {error}"
        return description_problem(dict(description))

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
