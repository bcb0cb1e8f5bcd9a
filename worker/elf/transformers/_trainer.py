"""The subclass of `transformers.Trainer`. It sends training to elf's loop, and files to the leader."""

import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any
from unittest import mock

import transformers
from transformers.trainer_utils import rotate_checkpoints

import elf
from elf._frameworks.member import Member, is_running_elsewhere, replaced
from elf.transformers import _options
from elf.transformers._accelerator import Accelerator, shard_on_the_cpu_too, use_one_device
from elf.transformers._evaluation import evaluate_together
from elf.transformers._loop import Loop


class Trainer(transformers.Trainer):
    """Takes the arguments of `transformers.Trainer`. `elf_options` go to `elf.Trainer`.

    `global_batch_size` is by default the per-device size, times the accumulation, times the job's first workers.
    """

    _global_batch_size: int | None = None
    _elf_options: Mapping[str, Any] = {}
    _loop: Loop | None = None

    def __init__(
        self,
        *arguments: Any,
        global_batch_size: int | None = None,
        elf_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._keep(global_batch_size, elf_options)
        super().__init__(*arguments, **options)

    def _keep(self, global_batch_size: int | None, elf_options: Mapping[str, Any] | None) -> None:
        if not (elf_options is None or isinstance(elf_options, Mapping)):
            raise elf.UsageError(f"elf_options must be a dict of elf.Trainer's options, not {elf_options!r}")
        self._member, self._elf_options = Member(), elf_options or self._elf_options
        self._global_batch_size = self._global_batch_size if global_batch_size is None else global_batch_size

    def create_accelerator_and_postprocess(self) -> None:
        _options.check_arguments(self.args)
        use_one_device(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = Accelerator
        shard_on_the_cpu_too(self.accelerator, self.args)
        self.is_fsdp_enabled = getattr(self.accelerator.state, "fsdp_plugin", None) is not None

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        _options.check_trainer(self, Trainer, trial)
        self._member = Member()
        self._loop = Loop(self, self._member, self._global_batch_size, self._elf_options, resume_from_checkpoint)
        return self._loop.run(ignore_keys_for_eval)

    def hyperparameter_search(self, *arguments: Any, **options: Any) -> Any:
        _options.check_trainer(self, Trainer, trial=True)

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        if self._loop or self.is_fsdp_enabled or not is_running_elsewhere(self._elf_options):
            return super().evaluate(*arguments, **options)
        warnings.warn("the job has begun, so this evaluation before train() logs and saves nothing", stacklevel=2)
        handler, trackers = self.callback_handler, "transformers.integrations"  # which would never begin their runs
        with (
            self._member.catching_up(),
            replaced(self.state, is_world_process_zero=False, is_local_process_zero=False),
            replaced(handler, callbacks=[each for each in handler.callbacks if trackers not in type(each).__module__]),
        ):
            return super().evaluate(*arguments, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        stock = functools.partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        if not (self._loop and self.is_in_train and self._member.is_in_step):
            return stock(dataloader)
        output = evaluate_together(self, self._member, stock, dataloader, loss_only, ignore_keys)
        self._loop.callbacks.follow_leader()
        return output

    def is_world_process_zero(self) -> bool:
        return super().is_world_process_zero() and self._member.is_leader

    def is_local_process_zero(self) -> bool:
        return self.is_world_process_zero()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._member.on_leader(functools.partial(super().save_model, output_dir, _internal_call))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        stock, loop = super()._save_checkpoint, self._loop

        def save() -> str | None:
            if loop and self.args.should_save:
                loop.record.write(os.path.join(str(self.args.output_dir), f"checkpoint-{self.state.global_step}"))
            with mock.patch.object(transformers.trainer, "rotate_checkpoints"):
                stock(model, trial)
            return self.state.best_model_checkpoint

        self.state.best_model_checkpoint = self._member.on_leader(save) or self.state.best_model_checkpoint
        self._member.on_leader(self._remove_old_checkpoints)  # not by a leader that was evicted while it saved
        if loop:
            loop.callbacks.follow_leader()

    def _remove_old_checkpoints(self) -> None:
        if self.args.should_save:
            folder, best = str(self.args.output_dir), self.state.best_model_checkpoint
            rotate_checkpoints(folder, self.args.save_total_limit, best, use_mtime=True)

    def _load_best_model(self) -> None:
        if not os.path.isdir(path := str(self.state.best_model_checkpoint)):
            raise elf.CheckpointError(f"the best model, {path}, is not on this host: put output_dir on shared storage")
        super()._load_best_model()


@functools.cache
def elastic(cls: type[transformers.Trainer]) -> type[Any]:
    """That subclass of `transformers.Trainer`, with `elf.transformers.Trainer` in the place of its base."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise elf.UsageError(f"elastic takes a subclass of transformers.Trainer, as in elastic(cls)(...), not {cls!r}")
    if issubclass(cls, Trainer) or cls is transformers.Trainer:
        return cls if issubclass(cls, Trainer) else Trainer

    def __init__(
        self: Trainer,
        *arguments: Any,
        global_batch_size: int | None = None,
        elf_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._keep(global_batch_size, elf_options)
        cls.__init__(self, *arguments, **options)

    return type(cls.__name__, (cls, Trainer), {"__init__": __init__, "__doc__": cls.__doc__, "__module__": __name__})
