"""What the dashboard's page is told."""

from collections.abc import Mapping
from typing import Any

from elf_controller._core.record import Stage
from elf_controller._server.runtime import JobRuntime
from elf_controller._server.views import describe, job_state


def dashboard(runtimes: Mapping[str, JobRuntime], chosen: str) -> dict[str, Any]:
    """A line on every job, and all about one: the one chosen, or else the newest of those that run."""
    records = [runtime.job.record for runtime in runtimes.values()]
    if not records:
        return {"jobs": [], "job": None}
    runtime = runtimes.get(chosen) or runtimes[max(reversed(records), key=lambda r: r.stage is Stage.RUNNING).name]
    return {
        "jobs": [{"name": record.name, "state": job_state(record), "step": record.step} for record in records],
        "job": describe(runtime),
        "points": [point._asdict() for point in runtime.history.points],
        "events": list(runtime.history.events),
        "longest_pause_seconds": runtime.history.longest_pause,
    }
