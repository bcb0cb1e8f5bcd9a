"""A progress bar on a terminal, and a log line now and then elsewhere."""

import math
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from structlog.typing import FilteringBoundLogger

from elf._client.telemetry import Meter
from elf._sync.metrics import Tally

_UPDATE_SECONDS = 0.5  # reading the loss may wait for the GPU, so it is not done at every step
_LINE_SECONDS = 10.0


class Reporter:
    def __init__(self, meter: Meter, log: FilteringBoundLogger, total_steps: int, *, visible: bool) -> None:
        self._meter, self._log, self._total, self._visible = meter, log, total_steps or None, visible
        self._updated = self._logged = -math.inf
        self._bar: Progress | None = None

    def committed(self, steps: int, tally: Tally, *, workers: int, leader: bool) -> None:
        now, last = time.monotonic(), steps == self._total
        if now - self._updated < _UPDATE_SECONDS and not last:
            return
        self._updated, self._meter.loss = now, tally.loss
        step = f"{steps}/{self._total}" if self._total else str(steps)
        rate = self._meter.samples_per_second
        rate = round(rate) if rate >= 10 else round(rate, 2)
        if not (self._visible and leader):
            self.close()
        elif sys.stderr.isatty():
            plural = "s" * (workers > 1)
            self._draw(steps, f"step {step}  loss {tally.loss:.4g}  {rate:,} samples/s  {workers} worker{plural}")
        elif last or now - self._logged >= _LINE_SECONDS:
            self._logged = now
            self._log.info(
                "progress", step=step, loss=float(f"{tally.loss:.4g}"), samples_per_second=rate, workers=workers
            )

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
