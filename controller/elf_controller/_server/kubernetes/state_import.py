"""Moves the jobs of a controller that ran alone from its state file to the mirror."""

from contextlib import closing
from pathlib import Path

from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.kubernetes.api import Conflict, Object, Unavailable
from elf_controller._server.kubernetes.mirror import Mirror, Superseded
from elf_controller._server.kubernetes.stored_job import StoredJob
from elf_controller._server.storage import Storage
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger


def import_state(path: Path, mirror: Mirror) -> None:
    """Can be cut short and done again. The file is then renamed, so that its jobs never come back as they were."""
    mirrored = {each["metadata"]["name"]: each for each in mirror.claim_all()}
    with closing(Storage(path)) as storage:
        for record in sorted(storage.records(), key=_place_under_a_quota):
            events = tuple(storage.all_events(record.name))
            job = StoredJob(record.name, record.to_json(), events, storage.history(record.name))
            try:
                if _is_newer(job, mirrored.get(mirror.name(job.name))):
                    mirror.write(job.name, job.to_content())
            except (Unavailable, Conflict, Superseded):
                raise
            except ControllerError as error:
                get_logger().error("a job is not imported", job=job.name, reason=str(error))
    kept = path.rename(f"{path}.imported")
    get_logger().info("imported the state file", kept_as=str(kept))


def _place_under_a_quota(record: JobRecord) -> int:
    return {Stage.RUNNING: 0, Stage.FINISHED: 2}.get(record.stage, 1)


def _is_newer(job: StoredJob, mirrored: Object | None) -> bool:
    """It is after a rollback, and is not on a volume that lay unused for a while."""
    return mirrored is None or job.last_event_time > StoredJob.from_object(mirrored).last_event_time
