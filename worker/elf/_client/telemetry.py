"""What a worker measures about its own training, for the progress bar and the controller's status."""

import time

from elf_proto import elf_pb2 as pb

_SMOOTHING = 0.1


class Meter:
    """The training thread writes plain numbers here; other threads read them."""

    def __init__(self) -> None:
        self.samples = 0
        self.batch_size = 0
        self.loss: float | None = None
        self.step_seconds = 0.0
        self.compute_seconds = 0.0
        self.checkpointed_at: float | None = None
        self.gpu: pb.Gpu | None = None
        self._pause = (0.0, 0)
        self._last_commit: tuple[float, int] | None = None

    @property
    def samples_per_second(self) -> float:
        return self.batch_size / self.step_seconds if self.step_seconds else 0.0

    def committed(self, generation: int) -> None:
        now = time.monotonic()
        if self._last_commit:
            then, generation_then = self._last_commit
            if generation == generation_then:
                self.step_seconds = _smooth(self.step_seconds, now - then)
            else:
                self._pause = (now - then, generation)
        self._last_commit = (now, generation)

    def computed(self, seconds: float) -> None:
        self.compute_seconds = _smooth(self.compute_seconds, seconds)

    def rejoined(self) -> None:
        """Its absence was no pause of the job's."""
        self._last_commit = None

    def telemetry(self) -> pb.Telemetry:
        pause_seconds, pause_generation = self._pause
        return pb.Telemetry(
            samples=self.samples,
            samples_per_second=self.samples_per_second,
            loss=self.loss,
            step_seconds=self.step_seconds,
            compute_seconds=self.compute_seconds,
            pause_seconds=pause_seconds,
            pause_generation=pause_generation,
            checkpoint_age_seconds=self.checkpointed_at and time.monotonic() - self.checkpointed_at,
            gpu=self.gpu,
        )


def _smooth(average: float, value: float) -> float:
    return average + _SMOOTHING * (value - average) if average else value
