"""Options that several commands have."""

import math
import os
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class LogFormat(StrEnum):
    text = "text"
    json = "json"


ControllerOption = Annotated[
    str, Option("--controller", envvar="ELF_CONTROLLER", metavar="HOST:PORT", help="The controller to ask.")
]
JobOption = Annotated[str, Option("--job", envvar="ELF_JOB", metavar="NAME", help="Only this job.", show_default=False)]
StateOption = Annotated[
    Path | None, Option(metavar="FILE", help="Keep jobs in this SQLite file, so that they outlive the controller.")
]
HttpOption = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Serve the dashboard at / and Prometheus metrics at /metrics.")
]
InsecureOption = Annotated[bool, Option("--insecure", help="Allow listening beyond loopback with no ELF_TOKEN.")]
LogFormatOption = Annotated[
    LogFormat | None, Option(case_sensitive=False, help="Overrides ELF_LOG_FORMAT; text if neither is set.")
]
LEASE_HELP = "How long a worker may be silent before it counts as lost."


def duration(value: str | float) -> float:
    """In seconds, from a number with or without a unit."""
    text = str(value).strip()
    unit = next((unit for unit in _UNITS if text.endswith(unit)), "")
    with suppress(ValueError):
        if 0 <= (seconds := float(text.removesuffix(unit)) * _UNITS.get(unit, 1)) < math.inf:
            return seconds
    raise BadParameter(f"{value!r} is not a time such as 10, 10s, 500ms, 2m or 1h")


def use_log_format(log_format: LogFormat | None) -> None:
    if log_format:
        os.environ["ELF_LOG_FORMAT"] = log_format.value  # workers inherit it
