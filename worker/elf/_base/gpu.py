"""Choosing a GPU and watching its health, through NVML, which creates no CUDA context."""

import functools
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import pynvml
import torch

from elf_proto import elf_pb2 as pb
from elf_proto._errors import UsageError
from elf_proto._log import get_logger

# Those after which the GPU's results cannot be trusted. Any other Xid is a program's own fault, perhaps another
# program's (13, 31, 43, 45), or a notice; if it does break this process, the next CUDA call raises.
_FATAL_XIDS = {
    48: "a double-bit ECC error",
    62: "its micro-controller halted",
    64: "it could not retire bad memory",
    74: "an NVLink error",
    79: "it fell off the bus",
    95: "an uncontained memory error",
    119: "its system processor does not answer",
    120: "an error in its system processor",
    140: "an unrecovered ECC error",
}
_EVENTS_PER_POLL = 100


def device() -> torch.device:
    """The GPU for this process, made torch's current device, or the CPU if there is none.

    `LOCAL_RANK` or `SLURM_LOCALID` chooses among the visible GPUs, modulo their number. With neither, it is the
    one with the most free memory. Every call gives the same answer.
    """
    chosen = _choose()
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    return chosen


@functools.cache
def _choose() -> torch.device:
    if not _cuda_works():
        return torch.device("cpu")
    count = torch.cuda.device_count()
    for name in ("LOCAL_RANK", "SLURM_LOCALID"):
        if value := os.environ.get(name, "").strip():
            if not value.isdecimal():
                raise UsageError(f"{name} is {value!r}, which is not a number from 0 up")
            return torch.device("cuda", int(value) % count)
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return torch.device("cuda", 0)
    try:
        return torch.device("cuda", max(range(count), key=_free_bytes))
    finally:
        pynvml.nvmlShutdown()


def _cuda_works() -> bool:
    """Logs why not, unless there simply is no GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if reason := "; ".join(str(warning.message) for warning in caught) or _why_cuda_fails():
        get_logger().warning("using the CPU, since torch cannot use the GPU", reason=reason)
    return False


def _why_cuda_fails() -> str | None:
    """Torch warns only the first caller of `is_available`. It counts GPUs through NVML, which takes any driver."""
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except Exception as error:
        return str(error)
    return None


def _free_bytes(index: int) -> int:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(_handle(index)).free)
    except pynvml.NVMLError:
        return 0


def _handle(index: int) -> Any:
    """By UUID, because CUDA and NVML number the GPUs differently."""
    uuid = torch.cuda.get_device_properties(index).uuid
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


class GpuMonitor:
    """Readings and faults of one device, for one thread. For the CPU, or with no driver, there are none."""

    def __init__(self, device: torch.device) -> None:
        self._handle: Any = None
        self._events: Any = None
        self._fault: str | None = None
        self._cleanup = ExitStack()
        if device.type == "cuda":
            with suppress(pynvml.NVMLError):
                self._open(torch.cuda.current_device() if device.index is None else device.index)
        self._uuid = self._ask(pynvml.nvmlDeviceGetUUID)
        self._known_ecc_errors = self._ecc_errors()

    def _open(self, index: int) -> None:
        pynvml.nvmlInit()
        self._cleanup.callback(pynvml.nvmlShutdown)
        self._handle = _handle(index)
        events = pynvml.nvmlEventSetCreate()
        self._cleanup.callback(pynvml.nvmlEventSetFree, events)
        pynvml.nvmlDeviceRegisterEvents(self._handle, pynvml.nvmlEventTypeXidCriticalError, events)
        self._events = events

    def read(self) -> pb.Gpu | None:
        if self._handle is None:
            return None
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        load = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
        return pb.Gpu(
            model=self._ask(pynvml.nvmlDeviceGetName),
            uuid=self._uuid,
            memory_used_bytes=memory and memory.used,
            memory_total_bytes=memory and memory.total,
            load_percent=load and load.gpu,
            temperature_celsius=self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
        )

    def fault(self) -> str | None:
        """Why the GPU can no longer be trusted, if that has come about since this monitor began. Never waits."""
        self._fault = self._fault or self._fatal_xid() or self._new_ecc_error() or self._lost()
        return self._fault and f"{self._uuid or 'its GPU'} {self._fault}"

    def close(self) -> None:
        self._handle = self._events = None
        with suppress(pynvml.NVMLError):
            self._cleanup.close()

    def _fatal_xid(self) -> str | None:
        with suppress(pynvml.NVMLError):  # a timeout, once no event is left
            for _ in range(_EVENTS_PER_POLL if self._events is not None else 0):
                xid = pynvml.nvmlEventSetWait_v2(self._events, 0).eventData
                if xid in _FATAL_XIDS:
                    return f"reported Xid {xid}: {_FATAL_XIDS[xid]}"
        return None

    def _new_ecc_error(self) -> str | None:
        count, known = self._ecc_errors(), self._known_ecc_errors
        if count is None:
            return None
        self._known_ecc_errors = count
        return "reported an uncorrectable ECC error" if known is not None and count > known else None

    def _lost(self) -> str | None:
        try:
            if self._handle is not None:
                pynvml.nvmlDeviceGetMemoryInfo(self._handle)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                return "can no longer be reached by its driver"
        return None

    def _ecc_errors(self) -> int | None:
        kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        count: int | None = self._ask(pynvml.nvmlDeviceGetTotalEccErrors, *kind)
        return count

    def _ask(self, query: Callable[..., Any], *args: int) -> Any:
        """None where the driver does not support the query."""
        with suppress(pynvml.NVMLError):
            return None if self._handle is None else query(self._handle, *args)
        return None
