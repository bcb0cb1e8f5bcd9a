"""What cannot wait for a busy training thread: the deadline of a leave, and the GPU's health."""

import math
import threading
import time
from collections.abc import Callable

import torch

from elf._base.gpu import GpuMonitor
from elf._client.telemetry import Telemetry

_TICK_SECONDS = 0.1
_GPU_SECONDS = 2.0
_STOP_SECONDS = 5.0


class Watchdog:
    """Calls `tick` often, on a thread of its own."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(tick,), name="elf-watchdog", daemon=True)
        self._thread.start()

    def _run(self, tick: Callable[[], None]) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            tick()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_STOP_SECONDS)


class LeaveRequest:
    """Outlasts a membership, so that an evicted leaver does not come back."""

    def __init__(self, timeout: float) -> None:
        self.reason = ""
        self._timeout = timeout
        self._since = math.inf

    def make(self, reason: str, timeout: float | None) -> None:
        """Safe in a signal handler."""
        self.reason, self._timeout = self.reason or reason, timeout or self._timeout

    def is_overdue(self) -> bool:
        """Call at each tick while the worker is leaving, whoever has asked for that. The first call starts the time."""
        now = time.monotonic()
        self._since = min(self._since, now)
        return now + 2 * _TICK_SECONDS > self._since + self._timeout


class GpuHealth:
    def __init__(self, device: torch.device, telemetry: Telemetry) -> None:
        self.fault: str | None = None
        self._monitor, self._telemetry = GpuMonitor(device), telemetry
        self._lock = threading.Lock()
        self._checked_at = -math.inf

    def is_due(self) -> bool:
        return time.monotonic() >= self._checked_at + _GPU_SECONDS

    def check(self) -> str | None:
        """From any thread: asks the driver, and returns why the GPU cannot be trusted, if it cannot."""
        self._checked_at = time.monotonic()
        if self._lock.acquire(timeout=_GPU_SECONDS):  # a driver call can hang
            try:
                self._telemetry.record_gpu(self._monitor.read())
                self.fault = self.fault or self._monitor.fault()
            finally:
                self._lock.release()
        return self.fault

    def close(self) -> None:
        self._monitor.close()
