"""What a worker measures about its own training, for the progress bar and the controller's status."""

import math
import time

from elf._client.pauses import Pauses
from elf_proto import elf_pb2 as pb

_SMOOTHING = 0.1


class Telemetry:
    """Plain numbers, so that any thread can record or read one without a lock."""

    def __init__(self) -> None:
        self.pauses = Pauses()
        self._samples = self._phase_end = 0
        self._loss: float | None = None
        self._batch_size = self._step_seconds = self._compute_seconds = 0.0
        self._last_step_seconds = 0.0
        self._data_seconds: float | None = None
        self._wait_seconds: float | None = None
        self._checkpointed_at: float | None = None
        self._gpu: pb.Gpu | None = None
        self._pause = (0.0, 0)
        self._last_commit: tuple[float, int] | None = None
        self._next_step_asked = math.inf

    @property
    def samples_per_second(self) -> float:
        return self._batch_size / self._step_seconds if self._step_seconds else 0.0

    def record_commit(self, generation: int) -> None:
        now = time.monotonic()
        if self._last_commit:
            then, generation_then = self._last_commit
            if generation == generation_then:
                self._step_seconds, self._last_step_seconds = _smooth(self._step_seconds, now - then), now - then
            else:
                self._pause = (now - then, generation)
        self._last_commit, self._next_step_asked = (now, generation), math.inf

    def record_next_step(self, asked: float) -> None:
        self._next_step_asked = min(self._next_step_asked, asked)

    def record_step(self, *, samples_so_far: int, batch_size: int, compute_seconds: float) -> None:
        self._samples = samples_so_far
        if self._step_seconds:  # so that both averages begin with the same step
            self._batch_size = _smooth(self._batch_size, batch_size)
        self._compute_seconds = _smooth(self._compute_seconds, compute_seconds)

    def record_times(self, data_seconds: float, wait_seconds: float, *, gpu_seconds: float) -> None:
        """The host may have waited for others while its own GPU was still at work, which is not counted."""
        wait_seconds = min(wait_seconds, max(0.0, self._last_step_seconds - gpu_seconds))
        self._data_seconds = _smooth(self._data_seconds, data_seconds)
        self._wait_seconds = _smooth(self._wait_seconds, wait_seconds)

    def record_phase_end(self, step: int) -> None:
        self._phase_end = step

    def record_loss(self, loss: float) -> None:
        self._loss = loss

    def record_checkpoint(self) -> None:
        self._checkpointed_at = time.monotonic()

    def record_gpu(self, gpu: pb.Gpu | None) -> None:
        self._gpu = gpu

    def record_join(self) -> None:
        """An absence of its own was no pause of the job's."""
        self._last_commit, self.pauses = None, Pauses()

    def snapshot(self) -> pb.Telemetry:
        (pause_seconds, pause_generation), last_commit, now = self._pause, self._last_commit, time.monotonic()
        return pb.Telemetry(
            samples=self._samples,
            phase_end=self._phase_end,
            samples_per_second=self.samples_per_second,
            loss=self._loss,
            step_seconds=self._step_seconds,
            compute_seconds=self._compute_seconds,
            data_seconds=self._data_seconds,
            wait_seconds=self._wait_seconds,
            step_age_seconds=now - last_commit[0] if last_commit else None,
            after_step_seconds=min(now, self._next_step_asked) - last_commit[0] if last_commit else 0,
            pauses=self.pauses.report(now),
            pause_seconds=pause_seconds,
            pause_generation=pause_generation,
            checkpoint_age_seconds=self._checkpointed_at and now - self._checkpointed_at,
            gpu=self._gpu,
        )


def _smooth(average: float | None, value: float) -> float:
    return average + _SMOOTHING * (value - average) if average else value
