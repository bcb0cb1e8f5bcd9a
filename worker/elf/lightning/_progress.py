"""Lightning's counters, set from elf's step. So they are right on a joiner, and after any kind of resume."""

import math
from collections.abc import Mapping
from typing import Any

import elf


class Progress:
    def __init__(self, trainer: Any, accumulation: int) -> None:
        self._fit, self._loop, self._accumulation = trainer.fit_loop, trainer.fit_loop.epoch_loop, accumulation
        self._batches_an_epoch: Any = trainer.num_training_batches
        self.epoch: int | None = None  # that the job has begun
        self._first_step = self._earlier_batches = 0  # of that epoch, and before it

    def state_dict(self) -> dict[str, Any]:
        loop = self._loop
        return {
            "own": [self.epoch, self._first_step, self._earlier_batches],
            "epochs": self._fit.epoch_progress.state_dict(),
            "batches": loop.batch_progress.state_dict(),
            "updates": loop.automatic_optimization.optim_progress.state_dict(),
            "validations": [loop.val_loop._has_run, dict(loop.val_loop._seen_batches_per_dataloader)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loop = self._loop
        self.epoch, self._first_step, self._earlier_batches = state["own"]
        self._fit.epoch_progress.load_state_dict(state["epochs"])
        loop.batch_progress.load_state_dict(state["batches"])
        loop.automatic_optimization.optim_progress.load_state_dict(state["updates"])
        loop.val_loop._has_run, seen = state["validations"]
        loop.val_loop._seen_batches_per_dataloader.update(seen)

    def check_resume(self, global_batch_size: int) -> None:
        """From a checkpoint of Lightning's."""
        step, epoch = self._loop.global_step, self._fit.epoch_progress.current.processed
        if self._batches_an_epoch < math.inf and not epoch <= step // self._steps_an_epoch() <= epoch + 1:
            raise elf.UsageError(
                f"the checkpoint's step {step} is in epoch {epoch}, but an epoch here has {self._steps_an_epoch()} "
                f"steps of {global_batch_size}: pass that run's global_batch_size"
            )

    def _steps_an_epoch(self) -> int:
        return math.ceil(float(self._batches_an_epoch) / self._accumulation)

    def before_epoch(self, step: elf.Step) -> None:
        batches = self._loop.batch_progress
        if self._batches_an_epoch < math.inf:
            self._first_step = step.epoch * self._steps_an_epoch()
            self._earlier_batches = step.epoch * self._batches_an_epoch
        elif step.epoch != self.epoch:
            is_within = self.epoch is None and step.epoch == self._fit.epoch_progress.current.processed
            done = batches.current.ready if is_within and not batches.is_last_batch else 0
            self._first_step = step.index - done // self._accumulation
            self._earlier_batches = batches.total.ready - done
        self.epoch = step.epoch
        self._set(self._fit.epoch_progress, step.epoch, step.epoch)
        self._loop._batches_that_stepped = step.index

    def first_batch(self, step: elf.Step) -> int:
        return (step.index - self._first_step) * self._accumulation

    def before_batch(self, step: elf.Step, number: int, *, is_last_in_step: bool) -> None:
        if step.epoch != self.epoch:  # it was evicted, and has come back in another
            self.before_epoch(step)
        loop, done = self._loop, self.first_batch(step) + number
        self._set(self._fit.epoch_progress, step.epoch, step.epoch, "ready", "started")
        self._set(loop.batch_progress, done, self._earlier_batches + done, "ready")
        self._set(loop.automatic_optimization.optim_progress.optimizer.step, step.index - self._first_step, step.index)
        loop.batch_progress.is_last_batch, loop._batches_that_stepped = step.ends_epoch and is_last_in_step, step.index

    @staticmethod
    def _set(progress: Any, current: int, total: int, *begun: str) -> None:
        """Those that are `begun` count one more."""
        for tracker, count in ((progress.current, current), (progress.total, total)):
            vars(tracker).update({name: count + (name in begun) for name in vars(tracker)})
