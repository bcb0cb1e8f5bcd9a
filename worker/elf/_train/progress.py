"""Reports each step: to the controller, and as a progress bar on a terminal or a log line now and then elsewhere."""

import math
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from structlog.typing import FilteringBoundLogger

from elf._client.participant import Round
from elf._client.telemetry import Telemetry
from elf._data.source import BatchSource
from elf._sync.context import StepResult
from elf._train.step_times import StepTimes

_UPDATE_SECONDS = 0.5  # reading the loss may wait for the GPU, so it is not done at every step
_LINE_SECONDS = 10.0


class ProgressReporter:
    """For one phase, which is None if the job has no other."""

    def __init__(self, telemetry: Telemetry, log: FilteringBoundLogger, phase: int | None, *, visible: bool) -> None:
        self._telemetry, self._log, self._visible = telemetry, log, visible
        self._phase = {} if phase is None else {"phase": phase}
        self._total: int | None = None
        self._updated = self._logged = -math.inf
        self._bar: Progress | None = None

    def report(self, source: BatchSource, batch_size: int, round_: Round, result: StepResult, times: StepTimes) -> None:
        """After each commit."""
        self._telemetry.record_step(
            samples_so_far=source.samples, batch_size=batch_size, compute_seconds=result.compute_seconds
        )
        if seconds := times.take(round_.group):
            on_gpu = round_.group.device.type == "cuda"
            self._telemetry.record_times(*seconds, gpu_seconds=result.compute_seconds if on_gpu else 0)
        steps, metrics, workers = source.step, result.metrics, round_.world_size
        now, last = time.monotonic(), steps == source.total_steps
        if now - self._updated < _UPDATE_SECONDS and not last:
            return
        self._updated, self._total = now, source.total_steps or None
        self._telemetry.record_phase_end(source.total_steps)
        self._telemetry.record_loss(metrics.loss)
        step = f"{steps}/{self._total}" if self._total else str(steps)
        rate = self._telemetry.samples_per_second
        rate = round(rate) if rate >= 10 else round(rate, 2)
        if not (self._visible and round_.rank == 0):
            self.close()
        elif sys.stderr.isatty():
            plural = "s" * (workers > 1)
            where = "".join(f"{name} {value}  " for name, value in (self._phase | {"step": step}).items())
            self._draw(steps, f"{where}loss {metrics.loss:.4g}  {rate:,} samples/s  {workers} worker{plural}")
        elif last or now - self._logged >= _LINE_SECONDS:
            self._logged = now
            loss = float(f"{metrics.loss:.4g}")
            self._log.info("progress", **self._phase, step=step, loss=loss, samples_per_second=rate, workers=workers)

    def report_dropped_step(self) -> None:
        self._telemetry.pauses.on_dropped_step()

    def report_kept_work(self, seconds: float) -> None:
        self._telemetry.pauses.on_kept_work(seconds)

    def _draw(self, steps: int, text: str) -> None:
        if self._bar is None:
            columns = (BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn())
            self._bar = Progress(
                *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
            )
            self._task = self._bar.add_task(text, total=self._total, completed=steps)
            self._bar.start()
        self._bar.update(self._task, description=text, completed=steps, refresh=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
