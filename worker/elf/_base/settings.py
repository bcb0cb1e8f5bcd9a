"""A worker's options, checked, with their defaults from the environment."""

import math
import numbers
import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch

from elf_controller import Controller
from elf_proto._address import Address
from elf_proto._errors import UsageError
from elf_proto._limits import MAX_WORKERS_PER_JOB, name_problem
from elf_proto._name_socket import tell_launcher
from elf_proto._platform import require_linux


def whole_number(name: str, value: object, least: int = 1) -> int:
    number = _number(value)
    if not (least <= number < math.inf and number == int(number)):
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(number)


def optional_whole_number(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value)


def optional_limit(name: str, value: object) -> int | None:
    """None for no limit, which infinity means too."""
    return None if _number(value) == math.inf else optional_whole_number(name, value)


def seconds(name: str, value: object) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else _number(value)
    if not 0 < number < math.inf:
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(number)


def _number(value: object) -> float:
    """NaN, which is in no range, if it is not one real number. An integer stays exact."""
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    return int(value) if isinstance(value, numbers.Integral) else float(value)


@dataclass(frozen=True)
class Settings:
    controller: str | None  # None: start one in this process
    job: str
    name: str
    device: torch.device
    host: str | None
    initial_workers: int
    connect_timeout: float
    controller_timeout: float
    join_timeout: float
    step_timeout: float
    replica_size: int = 1  # the processes that shard the model


def resolve(
    controller: Controller | str | None = None,
    *,
    job: str | None = None,
    name: str | None = None,
    device: torch.device | str = "cpu",
    host: str | None = None,
    initial_workers: int | None = None,
    connect_timeout: float = 20.0,
    controller_timeout: float = 300.0,
    join_timeout: float = 3600.0,
    step_timeout: float = 1800.0,
    _replica_size: int = 1,
) -> Settings:
    require_linux()
    if initial_workers is None:
        text = _environment("ELF_INITIAL_WORKERS") or "1"
        initial_workers = whole_number("ELF_INITIAL_WORKERS", int(text) if text.isdecimal() else text)
    initial_workers = whole_number("initial_workers", initial_workers)
    if initial_workers > MAX_WORKERS_PER_JOB:
        raise UsageError(f"initial_workers is {initial_workers}; a job has {MAX_WORKERS_PER_JOB} workers at most")
    default_job = _environment("ELF_JOB") or _environment("SLURM_JOB_ID") or "default"
    default_name = _environment("ELF_NAME") or f"{socket.gethostname()}-{os.getpid()}"
    settings = Settings(
        controller=_controller(controller, initial_workers, _replica_size),
        job=checked_name("job's name", default_job if job is None else _trimmed(job)),
        name=checked_name("worker's name", default_name if name is None else _trimmed(name)),
        device=_device(device),
        host=_trimmed(host) or _environment("ELF_HOST"),
        initial_workers=initial_workers,
        connect_timeout=seconds("connect_timeout", connect_timeout),
        controller_timeout=seconds("controller_timeout", controller_timeout),
        join_timeout=seconds("join_timeout", join_timeout),
        step_timeout=seconds("step_timeout", step_timeout),
        replica_size=_replica_size,
    )
    tell_launcher(settings.name)
    return settings


def _trimmed(text: str | None) -> str | None:
    """As the commands and the environment's values are. Other types are for the caller to refuse."""
    return text.strip() if isinstance(text, str) else text


def _environment(variable: str) -> str | None:
    return os.environ.get(variable, "").strip() or None


def checked_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise UsageError(f"the {what} must be a string, not {name!r}")
    if problem := name_problem(what, name):
        raise UsageError(problem)
    return name


def _controller(controller: object, initial_workers: int, replica_size: int) -> str | None:
    if isinstance(controller, Controller):
        return controller.address
    if controller is not None and not isinstance(controller, str):
        raise UsageError(f"controller must be HOST:PORT or come from elf.create_controller(), not {controller!r}")
    address = _environment("ELF_CONTROLLER") if controller is None else controller
    if address is not None:
        return str(Address.parse(address))
    advice = "use `elf run`, or start `elf controller` and set ELF_CONTROLLER to its address"
    slurm = "SLURM_STEP_NUM_TASKS" if _environment("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    for variable in ("WORLD_SIZE", slurm, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if (count := _environment(variable)) not in (None, "1", str(replica_size if variable == "WORLD_SIZE" else 1)):
            raise UsageError(f"{variable} is {count} but no controller is named, so each would train alone: {advice}")
    if initial_workers > replica_size:
        raise UsageError(f"initial_workers is {initial_workers} but no controller is named: {advice}")
    return None


def _device(name: torch.device | str) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise UsageError(f"{name!r} is not a device; elf trains on 'cpu' or 'cuda:N'") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "meta":
        raise UsageError("elf trains on 'cpu' or 'cuda:N', not on meta: call to_empty, and initialise the weights")
    if device.type != "cuda":
        raise UsageError(f"elf trains on 'cpu' or 'cuda:N', not on {device}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
