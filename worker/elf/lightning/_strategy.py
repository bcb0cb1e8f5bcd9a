"""`ElasticStrategy`. Lightning sees one device, whose `is_global_zero` is elf's leader."""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

import elf
from elf._frameworks.batching import Batching
from elf._frameworks.loaders import Loading
from elf._frameworks.member import Member, replaced
from elf.lightning import _options
from elf.lightning._callbacks import unplaced
from elf.lightning._data import SharedLoader
from elf.lightning._loop import Loop

_KEY, _FORMAT_VERSION = "elf", 1  # in Lightning's checkpoints


class ElasticStrategy(SingleDeviceStrategy):
    """`elf_options` go to `elf.Trainer`.

    `global_batch_size` is by default the loader's size, times the gradient accumulation, times the job's first workers.
    """

    strategy_name = "elf"

    def __init__(self, global_batch_size: int | None = None, **elf_options: Any) -> None:
        super().__init__()
        self._global_batch_size, self._elf_options = global_batch_size, elf_options
        self.parallel_devices: list[torch.device] = []  # Lightning puts `devices` here
        self._member = Member()
        self._loop: Loop | None = None
        self._unplaced: list[object] = []
        self._batching: Batching | None = None  # the job's, or before that a checkpoint's

    @functools.cached_property
    def _device(self) -> torch.device:
        """The launcher's choice of GPU goes first. Lightning cannot tell `devices=1` from `devices=[0]`."""
        if isinstance(self.accelerator, CPUAccelerator):
            return torch.device("cpu")
        first, *others = self.parallel_devices
        if "LOCAL_RANK" in os.environ or "SLURM_LOCALID" in os.environ:
            return elf.device()
        if others:
            warnings.warn(
                "devices has several GPUs, and a worker takes one: start more with `elf run -n`", stacklevel=1
            )
        return elf.device() if others or not first.index else first

    @property
    def root_device(self) -> torch.device:
        return self._device

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._unplaced += unplaced(trainer := model.trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            _options.check_trainer(trainer)
            self._member, self._batching = Member(), None
            self._loop = Loop(trainer, self._member, self._elf_options, self._unplaced)
            trainer.fit_loop.run = self._loop.run
        connector = trainer._data_connector
        connector.prepare_data = functools.partial(_in_turn, type(connector).prepare_data, connector)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._loop and self.lightning_module and self.lightning_module.trainer.state.fn == TrainerFn.FITTING:
            self._loop.callbacks.before_setup()

    def process_dataloader(self, dataloader: Any) -> Any:
        assert self.lightning_module
        if not (trainer := self.lightning_module.trainer).training:
            return dataloader
        loading = Loading(dataloader, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        sizes = self._global_batch_size, loading.part_size, trainer.accumulate_grad_batches
        self._batching = Batching.of_job(*sizes, self._elf_options, self._batching)
        trainer.accumulate_grad_batches = self._batching.accumulation
        return SharedLoader(dataloader, loading, self._batching)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **options: Any
    ) -> Any:
        """The gradients are summed already. What is left of the closure, such as clipping, runs before the update."""
        update = optimizer.step

        def step(closure: Callable[[], Any] = lambda: None, **options: Any) -> Any:
            loss = closure()
            update(**options)
            return loss

        with replaced(optimizer, step=step):
            return super().optimizer_step(optimizer, closure, model, **options)

    # The other members

    @property
    def is_global_zero(self) -> bool:
        if self._loop:
            self._loop.callbacks.note_question()
        return self._member.is_leader

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if isinstance(obj, Path):
            return Path(self._member.leaders(str(obj)))
        return self._member.leaders(obj)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self._member.leaders(bool(decision)))

    def reduce(self, tensor: Any, *_: Any, **__: Any) -> Any:
        return self.all_gather(tensor)

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        """Outside `training_step` every member has the whole of everything."""
        if self._loop and self._loop.is_in_part:
            raise elf.UsageError(
                "all_gather and reduce are not supported in training_step, since members have unequal numbers of "
                "batches: use self.log, or for a loss that spans the batch, elf.Trainer and step.all_gather"
            )
        return tensor

    # Checkpoints

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._batching:
            checkpoint[_KEY] = {"format": _FORMAT_VERSION, "batching": self._batching._asdict()}
        save = functools.partial(self.checkpoint_io.save_checkpoint, checkpoint, filepath, storage_options)
        self._member.on_leader(save)
        if self._loop:
            self._loop.callbacks.follow_leader()

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **options: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *arguments, **options)
        if record := checkpoint.get(_KEY):
            if record["format"] > _FORMAT_VERSION:
                raise elf.CheckpointError(
                    f"{checkpoint_path} is of a later release of elf, in format {record['format']}"
                )
            self._batching = Batching(**record["batching"])
        return checkpoint


def _in_turn(prepare_data: Callable[[Any], None], connector: Any) -> None:
    """Any worker may be its host's first, so each prepares the data, and the others find it there."""
    with filelock.FileLock(Path(tempfile.gettempdir(), f"elf-prepare-data-{os.getuid()}.lock"), timeout=24 * 3600):
        prepare_data(connector)
