"""Moves the jobs of a controller that ran alone from its state file to the mirror."""

from contextlib import closing
from pathlib import Path

from elf_controller._server.kubernetes.api import ApiError, Conflict, Unavailable
from elf_controller._server.kubernetes.mirror import Mirror, Superseded
from elf_controller._server.kubernetes.stored_job import StoredJob
from elf_controller._server.storage import Storage
from elf_proto._log import get_logger


def import_state(path: Path, mirror: Mirror) -> None:
    """Can be cut short and done again. The file is then renamed, so that its jobs never come back as they were."""
    if not path.exists():
        return
    mirror.claim_all()  # after a rollback there are some, and the file is newer
    with closing(Storage(path)) as storage:
        for record in sorted(storage.records(), key=lambda record: not record.members):  # a quota may not hold all
            events = tuple(storage.all_events(record.name))
            job = StoredJob(record.name, record.to_json(), events, storage.history(record.name))
            try:
                mirror.write(job.name, job.to_content())
            except (Unavailable, Conflict, Superseded):
                raise
            except ApiError as error:
                get_logger().error("a job is not imported", job=job.name, reason=str(error))
    kept = path.rename(f"{path}.imported")
    get_logger().info("imported the state file", kept_as=str(kept))
