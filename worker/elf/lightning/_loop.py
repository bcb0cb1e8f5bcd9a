"""The fit loop, in the place of the stock one. Hooks see whole batches, and no attempt that was dropped."""

import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.trainer import call
from torch.utils._pytree import tree_leaves

import elf
from elf._frameworks.attributes import Attributes, snapshot
from elf._frameworks.late_hooks import settings_undone, updates_undone
from elf._frameworks.member import Member, merged, refuse_second_run, replaced, require_same
from elf.lightning import _options
from elf.lightning._callbacks import Callbacks
from elf.lightning._data import SharedLoader
from elf.lightning._parts import Parts, stock_attributes
from elf.lightning._progress import Progress

_SETTINGS = {"gradient_clip_val", "check_val_every_n_epoch", "val_check_batch", "log_every_n_steps"}  # hooks may edit


class Loop:
    """For one call of `fit()`. It is also the holder of Lightning's own state, for elf's `state=`."""

    def __init__(self, trainer: Any, member: Member, options: Mapping[str, Any], unplaced: Sequence[object]) -> None:
        self._trainer, self._member, self._options = trainer, member, options
        self._fit, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._module = trainer.lightning_module
        self.callbacks, self.is_in_part = Callbacks(trainer, member, unplaced), False
        self._received: Mapping[str, Any] | None = None  # until this worker has begun

    # What joiners and elf's checkpoints get

    def _holders(self) -> dict[str, Any]:
        holders = {"progress": self._progress, "callbacks": self.callbacks, "attributes": self._attributes}
        holders |= {
            "hparams": self._hparams,
            "settings": self._settings,
            "metrics": self._parts.metrics,
            "results": self._parts.results,
        }
        return holders | ({"datamodule": self._trainer.datamodule} if self._trainer.datamodule else {})

    def state_dict(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self._holders().items()} | {
            "should_stop": self._trainer.should_stop and not self._fit._can_stop_early
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._received = None if self._member.job else state
        with self._member.by_itself():
            for name, holder in self._holders().items():
                if state.get(name):
                    holder.load_state_dict(snapshot(state[name]))
        self._trainer.should_stop = state["should_stop"]

    # The run

    def run(self) -> None:
        trainer, fit = self._trainer, self._fit
        fit.setup_data()
        if fit.skip:
            return
        arguments = self._prepare()
        refuse_second_run(self._options)
        self._updaters = [*trainer.optimizers, *self._schedulers()]
        state = {f"lr_scheduler {n}": each for n, each in enumerate(self._schedulers())}
        options = merged(self._options, state=state | {"lightning": self}, config=self._batching._asdict())
        scaler, validation = getattr(trainer.precision_plugin, "scaler", None), self._epoch_loop.val_loop
        with (
            elf.Trainer(self._module, trainer.optimizers[0], scaler=scaler, **options) as job,
            replaced(validation, _on_evaluation_end=self._end_validation),
        ):
            for step in job.steps(self._loader.loading.dataset, **arguments):
                if self._member.job is None:
                    with self._loader.loading.left_unchanged():
                        self._begin(job, step)
                self._train(step)
                if fit.done and not step.is_last:
                    break
        if self._member.job is None:  # the checkpoint was that of the last step
            self._begin(job, None)
        self.callbacks.follow_leader()
        fit.on_run_end()

    def _schedulers(self) -> list[Any]:
        return [each.scheduler for each in self._trainer.lr_scheduler_configs]

    def _prepare(self) -> dict[str, Any]:
        """Returns the arguments for `steps`."""
        trainer, fit = self._trainer, self._fit
        if not isinstance(loader := fit._combined_loader.iterables, SharedLoader):
            raise elf.UsageError("several training DataLoaders are not supported: combine their datasets into one")
        _options.check_optimizer(trainer.optimizers[0])
        self._loader, self._batching, loader.is_set_up = loader, loader.batching, True
        self._parts, self._progress = Parts(trainer, loader), Progress(trainer, loader.batching.accumulation)
        self._attributes = Attributes(self._module, self._module, stock_attributes())
        (view := Namespace()).__dict__ = self._module.hparams
        self._hparams = Attributes(view, None)
        self._settings = Attributes(trainer, None, vars(trainer).keys() - _SETTINGS)
        self._progress.check_resume(self._batching.global_batch_size)
        self.callbacks.before_joining()
        for loop in (fit, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()  # `Progress` takes the place of their ways to restart
        torch.set_grad_enabled(True)
        size, limit = self._batching.batch_size, trainer.num_training_batches
        is_limited = limit < (math.inf if loader.samples is None else len(loader))
        if is_limited and loader.loading.is_stream:
            raise elf.UsageError(
                "limit_train_batches is not supported on a stream: use max_steps and val_check_interval"
            )
        return loader.loading.for_steps(size, limit * size if is_limited else None) | {
            "batch_size": self._batching.global_batch_size,
            "epochs": trainer.max_epochs if trainer.max_epochs > 0 else None,
            "max_steps": trainer.max_steps if trainer.max_steps > 0 else None,
            "start": trainer.global_step,
            "warm_up": lambda part: setattr(self._parts, "newest", part),  # in case its first steps have none for it
        }

    def _begin(self, job: elf.Trainer, step: elf.Step | None) -> None:
        """As on a resume, `on_train_start` sees the job's weights and step."""
        member, received, self._received = self._member, self._received, None
        member.job, member.is_in_step = job, True
        if self._progress.epoch is None and step:
            self.callbacks.begin_run()
            with self.callbacks.starting(is_late=False):
                self._fit.on_run_start()
            return
        with (
            member.catching_up(),
            self.callbacks.starting(is_late=True),
            settings_undone(self._module),
            self._updates_undone(),
        ):
            self._fit.on_run_start()
            if step and step.epoch == self._progress.epoch:
                self._begin_epoch(step)
        if received:
            self.load_state_dict(received)
            self._attributes.warn_of_missing(received["attributes"])

    def _updates_undone(self) -> AbstractContextManager[None]:
        has_hooks = self.callbacks.has_late_hooks
        return updates_undone(self._module, self._trainer.optimizers, self._schedulers(), to_tensors=has_hooks)

    def _begin_epoch(self, step: elf.Step) -> None:
        is_first = self._progress.epoch is None
        self._progress.before_epoch(step)
        if is_first and self._progress.first_batch(step):  # within an epoch, from Lightning's checkpoint
            with self._member.catching_up(), self._updates_undone():
                self._fit.on_advance_start()
        else:
            self._fit.on_advance_start()
        self._epoch_loop.reset()

    def _train(self, step: elf.Step) -> None:
        trainer, loop, parts, loading = self._trainer, self._epoch_loop, self._parts, self._loader.loading
        self.callbacks.follow_leader()
        if step.epoch != self._progress.epoch:
            with loading.left_unchanged():
                self._begin_epoch(step)
        parts.newest = parts.newest if (first := step.peek()) is None else first
        with loading.left_unchanged():
            self._begin_batch(step, 0)
        require_same(self._updaters, [*trainer.optimizers, *self._schedulers()])
        loop.automatic_optimization._on_before_zero_grad(trainer.optimizers[0])
        loop.automatic_optimization._optimizer_zero_grad(loop.batch_idx, trainer.optimizers[0])
        self.callbacks.loggers.flush()
        self._compute(step)
        self.callbacks.follow_leader()
        records, count = step.totals["parts"], self._batching.batches_in(step.batch_size)
        self._scale_gradients(records)
        for number in range(count):
            with loading.left_unchanged():
                self._begin_batch(step, number, with_hooks=number > 0)  # an eviction may have moved the step on
                self._end_batch([each for each in records if each["batch"] == number], updates=number == count - 1)
            loop.on_advance_end(SimpleNamespace())  # which validates, perhaps on the same dataset
            if loop.done:
                break
        parts.metrics.forget_batch()
        if loop.done:
            with loading.left_unchanged():
                self._fit.on_advance_end()

    def _compute(self, step: elf.Step) -> None:
        self.is_in_part = True
        try:
            with self._member.by_itself(), self._trainer.profiler.profile("run_training_batch"):
                for part in step:
                    self._parts.compute(step, part, self._progress.first_batch(step))
        finally:
            self.is_in_part = False

    def _scale_gradients(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Lightning divides by the accumulation even where a step has fewer batches with a loss."""
        whole = self._batching.accumulation
        is_short = self._batching.batches_in(sum(each["size"] for each in records)) < whole
        if is_short or any(each["loss"] is None for each in records):
            share = len({each["batch"] for each in records if each["loss"] is not None}) / whole
            for group in self._trainer.optimizers[0].param_groups:
                for parameter in group["params"]:
                    parameter.grad = None if parameter.grad is None else parameter.grad * share

    def _begin_batch(self, step: elf.Step, number: int, *, with_hooks: bool = True) -> None:
        trainer, loop, batch = self._trainer, self._epoch_loop, self._parts.newest
        if trainer.accumulate_grad_batches != self._batching.accumulation:
            raise elf.UsageError("accumulate_grad_batches has changed, but a job keeps its global batch")
        self._progress.before_batch(
            step, number, is_last_in_step=number == self._batching.batches_in(step.batch_size) - 1
        )
        if with_hooks:
            trainer._logger_connector.on_batch_start(batch)
            before = _marks(batch)
            call._call_callback_hooks(trainer, "on_train_batch_start", batch, loop.batch_idx)
            if call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, loop.batch_idx) == -1:
                raise elf.UsageError("returning -1 from on_train_batch_start is not supported: use limit_train_batches")
            if _marks(batch) != before:
                raise elf.UsageError(
                    "on_train_batch_start has changed the batch, but sees only a part: use on_after_batch_transfer"
                )
        elif trainer._logger_connector._first_loop_iter is None:
            trainer._logger_connector.on_batch_start(batch)
        loop.batch_progress.increment_started()

    def _end_batch(self, records: Sequence[Mapping[str, Any]], *, updates: bool) -> None:
        trainer, loop, batch = self._trainer, self._epoch_loop, self._parts.newest
        if outputs := self._parts.apply(records):
            self._call("on_before_backward", outputs["loss"])
            self._call("on_after_backward")
        if updates:
            loop.automatic_optimization._optimizer_step(loop.batch_idx, lambda: outputs.get("loss"))
        loop.batch_progress.increment_processed()
        loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if loop._num_ready_batches_reached():
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        self._call("on_train_batch_end", outputs, batch, loop.batch_idx)
        trainer._logger_connector.on_batch_end()
        loop.batch_progress.increment_completed()
        trainer._logger_connector.update_train_step_metrics()

    def _end_validation(self) -> None:
        """Each member has run all of it. Its results decide when to stop and what is best, so all take the leader's."""
        validation, metrics = self._epoch_loop.val_loop, self._trainer.callback_metrics
        computed = {name: each._computed for name, each in validation._results.items()}
        computed, leaders = self._member.leaders([computed, metrics])
        for name in computed.keys() & validation._results.keys():
            validation._results[name]._computed = computed[name]
        metrics.update(leaders)
        self.callbacks.follow_leader()
        type(validation)._on_evaluation_end(validation)

    def _call(self, hook: str, *arguments: Any) -> None:
        call._call_callback_hooks(self._trainer, hook, *arguments)
        call._call_lightning_module_hook(self._trainer, hook, *arguments)


def _marks(batch: Any) -> list[tuple[int, int]]:
    return [(id(each), each._version) for each in tree_leaves(batch) if isinstance(each, torch.Tensor)]
