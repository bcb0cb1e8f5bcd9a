"""How long a member has computed in an attempt."""

import time

import torch


class ComputeTimer:
    """On a GPU it reads the GPU's own clock, since the host may be waiting for a slower member when the GPU is done.

    With no `device` it times the host, and never waits.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._gpu = device if device and device.type == "cuda" else None
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if self._gpu else []
        self._seconds = self._began = 0.0

    def start(self) -> None:
        self._began = time.monotonic()
        if self._gpu:
            self._events[0].record(torch.cuda.current_stream(self._gpu))

    def stop(self) -> None:
        """Once all of the work is queued."""
        self._seconds = time.monotonic() - self._began
        if self._gpu:
            self._events[1].record(torch.cuda.current_stream(self._gpu))

    def wait(self) -> float:
        """Returns the seconds, once the device has done that work."""
        if not self._gpu:
            return self._seconds
        began, ended = self._events
        ended.synchronize()
        return max(self._seconds, float(began.elapsed_time(ended)) / 1000)
