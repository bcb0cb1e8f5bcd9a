"""Moves the jobs of a controller that ran alone from its state file to the mirror."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.kubernetes.api import Conflict, Object, Unavailable
from elf_controller._server.kubernetes.fence import Superseded
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.stored_job import StoredJob
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger

# A controller makes events of other kinds even for a job whose workers are long gone.
_SIGNS_OF_LIFE = ("start", "resume", "join", "finish")


def import_state(path: Path, mirror: Mirror, stop_peer: Callable[[], None]) -> None:
    """Can be cut short and done again. The file is then renamed, so that its jobs never come back as they were."""
    jobs = _read(path)  # first, so that a damaged file stops no one else
    stop_peer()
    mirrored = {each["metadata"]["name"]: each for each in mirror.claim_all()}
    if left_out := [job for job in jobs if not _import(job, mirror, mirrored.get(mirror.name(job.name)))]:
        _set_aside(left_out, Path(f"{path}.left-out"))
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    kept = path.rename(next(name for ending in endings if not (name := Path(f"{path}.imported{ending}")).exists()))
    get_logger().info("imported the state file", kept_as=str(kept))


def _set_aside(jobs: Sequence[StoredJob], path: Path) -> None:
    """The file may have jobs from an earlier import, whose events were numbered apart from these."""
    with closing(Storage(path)) as storage:
        for job in jobs:
            storage.forget(job.name)
        taken = {event.id for event in storage.all_events("")}
        is_clash = any(event.id in taken for job in jobs for event in job.events)
        for job in jobs:
            events = job.renumbered(iter(storage.next_event_id, None)).events if is_clash else job.events
            storage.store(JobRecord.from_json(job.record), events, job.history)


def _read(path: Path) -> list[StoredJob]:
    """Running jobs first and finished ones last, since a quota may not hold all."""
    with closing(Storage(path)) as storage:
        records = sorted(storage.records(), key=lambda each: {Stage.RUNNING: 0, Stage.FINISHED: 2}.get(each.stage, 1))
        return [
            StoredJob(each.name, each.to_json(), tuple(storage.all_events(each.name)), storage.history(each.name))
            for each in records
        ]


def _import(job: StoredJob, mirror: Mirror, mirrored: Object | None) -> bool:
    """False if it is refused. The file is the newer after a rollback, and the older if its volume lay unused."""
    try:
        if mirrored and _last_active(StoredJob.from_object(mirrored).events) >= _last_active(job.events):
            get_logger().info("a job's ConfigMap is as new as the state file, and stays", job=job.name)
        else:
            mirror.write(job.name, job.to_content())
    except (Unavailable, Conflict, Superseded):
        raise
    except ControllerError as error:
        get_logger().error("a job is not imported", job=job.name, reason=str(error))
        return False
    return True


def _last_active(events: Sequence[pb.Event]) -> float:
    return max((event.time for event in events if event.kind in _SIGNS_OF_LIFE), default=0.0)
