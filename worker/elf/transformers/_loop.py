"""The training loop, in the place of the stock one. It calls the same methods and callbacks in the same order."""

import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import optimization

import elf
from elf._frameworks.attributes import Attributes, is_plain, snapshot
from elf._frameworks.batching import Batching
from elf._frameworks.late_hooks import settings_undone, updates_undone
from elf._frameworks.loaders import Loading
from elf._frameworks.member import Member, merged, refuse_second_run, replaced, require_same
from elf.transformers import _subclass, _trl
from elf.transformers._accelerator import unprepared
from elf.transformers._callbacks import Callbacks
from elf.transformers._parts import Parts
from elf.transformers._record import Record

_OF_STATE = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_INTERVALS = {"logging_steps", "eval_steps", "save_steps"}
_OF_TRAINER = "_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"


class Loop:
    """For one call of `train()`. It is also the holder of the Trainer's own state, for elf's `state=`."""

    def __init__(
        self, trainer: Any, member: Member, global_batch_size: object, options: Mapping[str, Any], resume: str | None
    ) -> None:
        self._trainer, self._args, self._member, self._options = trainer, trainer.args, member, options
        refuse_second_run(options)
        trainer.accelerator.free_memory()
        args, loader, self.record = self._args, trainer.get_train_dataloader(), Record.read(resume)
        self._loading = Loading(unprepared(loader), args.seed if args.data_seed is None else args.data_seed)
        self._batching = self.record.batching = Batching.of_job(
            global_batch_size, self._loading.part_size, args.gradient_accumulation_steps, options, self.record.batching
        )
        self._plan()
        trainer._init_training_state(self._max_steps, self._steps_an_epoch, self._epochs, resume, None)
        self._check_resume()
        self._model, _ = trainer._prepare_for_training(self._max_steps, loader, resume)
        self._optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        self._parts = Parts(trainer, self._batching, self._loading.part_size, self._optimizer)
        self._updaters = trainer.optimizer, trainer.lr_scheduler
        settings = args, getattr(trainer.model, "config", None), trainer.label_smoother
        self._attributes = [
            Attributes(trainer, None, _subclass.stock_attributes()),
            Attributes(trainer.state, None, vars(trainer.state).keys() - _INTERVALS),
            *(Attributes(each, None) for each in settings if hasattr(each, "__dict__")),
        ]
        self.callbacks = Callbacks(trainer, member, self.record.runs)
        trainer._tr_loss, trainer._total_loss_scalar = torch.tensor(0.0, device=args.device), 0.0
        trainer._globalstep_last_logged = trainer._initial_global_step = trainer.state.global_step
        self._epoch: int | None = None  # that the job has begun
        self._first_step_of_epoch = 0
        self._norm = self._rate = None
        self._received: Sequence[Mapping[str, Any]] = ()  # until this worker's late hooks have run

    def _plan(self) -> None:
        args, batching = self._args, self._batching
        samples = self._loading.samples(batching.batch_size)
        if samples == 0:
            raise elf.UsageError("train_dataset has no samples, or fewer than dataloader_drop_last leaves a batch of")
        self._batches_an_epoch = batching.batches_in(samples) if samples else args.max_steps * batching.accumulation
        self._steps_an_epoch = math.ceil(self._batches_an_epoch / batching.accumulation)
        if args.max_steps > 0 or not samples:
            self._max_steps, self._samples = args.max_steps, args.max_steps * batching.global_batch_size
        else:
            self._max_steps = math.ceil(args.num_train_epochs * self._steps_an_epoch)
            self._samples = samples * args.num_train_epochs
        self._epochs = math.ceil(self._max_steps / self._steps_an_epoch) if samples else sys.maxsize

    def _check_resume(self) -> None:
        state = self._trainer.state
        if self._epochs < sys.maxsize and abs(state.epoch * self._steps_an_epoch - state.global_step) > 1:
            raise elf.UsageError(
                f"the checkpoint's step {state.global_step} is at epoch {state.epoch:.3g}, but an epoch here has "
                f"{self._steps_an_epoch} steps of {self._batching.global_batch_size}: pass that run's global_batch_size"
            )

    # What joiners and elf's checkpoints get

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        return {
            "state": {name: getattr(state, name) for name in _OF_STATE},
            "log_history": [{k: v for k, v in logs.items() if is_plain(v)} for logs in state.log_history],
            "trainer": {name: getattr(trainer, name) for name in _OF_TRAINER},
            "epoch": [self._epoch, self._first_step_of_epoch],
            "runs": self.record.runs,
            "callbacks": self.callbacks.state_dict(),
            "metrics": _trl.metrics_state(trainer),
            "attributes": [each.state_dict() for each in self._attributes],
        }

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(values["state"], log_history=values["log_history"])
        vars(trainer).update(values["trainer"], _tr_loss=values["trainer"]["_tr_loss"].to(self._args.device))
        self._epoch, self._first_step_of_epoch = values["epoch"]
        self.record.runs.update(values["runs"])
        self.callbacks.load_state_dict(values["callbacks"])
        _trl.load_metrics_state(trainer, values["metrics"])
        self._load_attributes(values["attributes"])

    def _load_attributes(self, states: Sequence[Mapping[str, Any]]) -> None:
        self._received = () if self._member.job else snapshot(states)
        for attributes, state in zip(self._attributes, states, strict=False):
            attributes.load_state_dict(state)

    # The run

    def run(self, ignore_keys_for_eval: list[str] | None) -> Any:
        trainer, member, self._ignore_keys = self._trainer, self._member, ignore_keys_for_eval
        state = {"transformers": self, "lr_scheduler": trainer.lr_scheduler, **_trl.changing_models(trainer)}
        options = merged(self._options, state=state, config=self._batching._asdict())
        arguments = self._loading.for_steps(self._batching.batch_size) | {"seed": self._args.seed}
        arguments["shuffle"] &= self._args.train_sampling_strategy != "sequential"
        arguments |= {"batch_size": self._batching.global_batch_size, "max_steps": self._max_steps}
        with elf.Trainer(trainer.model, self._optimizer, scaler=trainer.accelerator.scaler, **options) as job:
            for step in job.steps(self._loading.dataset, start=trainer.state.global_step, **arguments):
                if member.job is None:
                    self._begin(job, step)
                self._train(step)
                if trainer.control.should_training_stop and not step.is_last:
                    break
        if member.job is None:  # the checkpoint was that of the last step
            self._begin(job, None)
        self.callbacks.follow_leader()
        # Only the leader removes old checkpoints.
        with nullcontext() if member.is_leader else replaced(self._args, save_total_limit=None):
            return trainer._finalize_training(None, self._samples, self._start_time)

    def _begin(self, job: elf.Trainer, step: elf.Step | None) -> None:
        """As on a resume, `on_train_begin` sees the job's weights and step."""
        trainer, member, runs = self._trainer, self._member, self.record.runs
        member.job, member.is_in_step, self._start_time = job, True, time.time()
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        runs.setdefault("elf", job.run_id if step else "finished")
        if self._epoch is None and step:
            with self._loading.left_unchanged():
                self.callbacks.begin()
            self.callbacks.settle(is_late=False)
            runs.update(member.leaders(self.callbacks.mlflow_run()))
            if self._args.eval_on_start:
                trainer._evaluate(None, self._ignore_keys, skip_scheduler=True)
            return
        state = snapshot(self.callbacks.state_dict()["exported"])
        model, has_hooks = trainer.model, self.callbacks.has_users_own
        with (
            member.catching_up(),
            settings_undone(model),
            updates_undone(model, [self._optimizer], [trainer.lr_scheduler], to_tensors=has_hooks),
            replaced(trainer.state, log_history=list(trainer.state.log_history)),
        ):
            self.callbacks.begin()
            if step and step.epoch == self._epoch:
                self._call("on_epoch_begin")
        self.callbacks.settle(is_late=True)
        self.callbacks.load_state_dict({"attributes": {}, "exported": state})
        self._load_attributes(self._received)

    def _train(self, step: elf.Step) -> None:
        trainer = self._trainer
        self.callbacks.follow_leader()
        if step.epoch != self._epoch:
            is_resumed = self._epoch is None
            self._first_step_of_epoch = min(step.epoch * self._steps_an_epoch, step.index) if is_resumed else step.index
            self._epoch = step.epoch
            self._call("on_epoch_begin")
        self._call("on_step_begin")
        require_same(self._updaters, (trainer.optimizer, trainer.lr_scheduler))
        if not self._model.training:  # `training_step` does both, but a member may have no part
            self._model.train()
        if callable(swap_weights := getattr(trainer.optimizer, "train", None)):
            swap_weights()
        for part in step:
            self._parts.compute(step, self._model, part)
        self.callbacks.follow_leader()
        self._count(step)
        self._update(step)
        self._log_evaluate_and_save(step)
        if trainer.control.should_epoch_stop and not (step.ends_epoch or trainer.control.should_training_stop):
            raise elf.UsageError(
                "should_epoch_stop is not supported, since each sample counts once an epoch: use max_steps"
            )
        if step.ends_epoch or trainer.control.should_training_stop:
            self._call("on_epoch_end")
            self._log_evaluate_and_save(step)

    def _count(self, step: elf.Step) -> None:
        trainer, state = self._trainer, self._trainer.state
        state.num_input_tokens_seen += step.totals["tokens"]
        state.total_flos += step.totals["flos"]
        _subclass.apply_effects(trainer, step.totals.get("effects", ()))
        if math.isfinite(step.loss) or not self._args.logging_nan_inf_filter:
            trainer._tr_loss += step.loss
        else:
            trainer._tr_loss += trainer._tr_loss / (1 + state.global_step - trainer._globalstep_last_logged)

    def _update(self, step: elf.Step) -> None:
        trainer, model, batches = self._trainer, self._model, self._batching.batches_in(step.batch_size)
        for _ in range(batches - 1):
            self._call("on_substep_end")
        norm = trainer._clip_grad_norm(model) if self._args.max_grad_norm > 0 else None
        self._norm = trainer._get_grad_norm(model, grad_norm=norm)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        self._rate = trainer._get_learning_rate()
        follows_metric = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | optimization.GreedyLR)
        if not (follows_metric or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()
        model.zero_grad()
        batches += (step.index - self._first_step_of_epoch) * self._batching.accumulation
        trainer.state.global_step, trainer.state.epoch = step.index + 1, step.epoch + batches / self._batches_an_epoch
        self._call("on_step_end")

    def _log_evaluate_and_save(self, step: elf.Step) -> None:
        trainer = self._trainer
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, self._norm, self._model, None, step.epoch, self._ignore_keys, self._start_time, self._rate
        )

    def _call(self, event: str) -> None:
        trainer = self._trainer
        with self._loading.left_unchanged():
            trainer.control = getattr(trainer.callback_handler, event)(self._args, trainer.state, trainer.control)
