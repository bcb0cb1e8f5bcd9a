"""What the dashboard's page is told."""

import time
from collections.abc import Mapping
from typing import Any

from elf_controller._core.record import Stage
from elf_controller._server.dashboard_viewers import Viewers
from elf_controller._server.runtime import JobRuntime
from elf_controller._server.views import describe, is_stalled, job_state


def dashboard(runtimes: Mapping[str, JobRuntime], chosen: str, viewers: Viewers) -> dict[str, Any]:
    """A line on every job, and all about one: the one chosen, or else the newest of those that run."""
    records = [runtime.job.record for runtime in runtimes.values()]
    controller = {"now": time.time(), "closing": viewers.closing, "run_error": viewers.run_error}
    if not records:
        return controller | {"jobs": [], "job": None}
    runtime = runtimes.get(chosen) or runtimes[max(reversed(records), key=lambda r: r.stage is Stage.RUNNING).name]
    return controller | {
        "jobs": [_line(each) for each in runtimes.values()],
        "job": describe(runtime),
        "points": [point._asdict() for point in runtime.history.points],
        "events": list(runtime.history.events),
        "longest_pause_seconds": runtime.history.longest_pause,
    }


def _line(runtime: JobRuntime) -> dict[str, Any]:
    record = runtime.job.record
    return {"name": record.name, "state": job_state(record), "step": record.step, "stalled": is_stalled(runtime)}
