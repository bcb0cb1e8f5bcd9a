"""What `ElasticStrategy` cannot honour. Each error names the alternative."""

import inspect
from typing import Any

import lightning
from lightning.pytorch import callbacks
from lightning.pytorch.utilities.model_helpers import is_overridden
from packaging.version import Version

from elf import UsageError

OLDEST = "2.6"

_OWN_LOOP = "write the loop with elf.Trainer"
_CALLBACKS = {
    callbacks.GradientAccumulationScheduler: f"a job keeps its global batch: for a ramp, {_OWN_LOOP}",
    callbacks.BatchSizeFinder: "it trains apart from the job: run it beforehand, without this strategy",
    callbacks.LearningRateFinder: "it trains apart from the job: run it beforehand, without this strategy",
    callbacks.ModelPruning: "a joiner could not follow its changes to the model: prune before or after training",
    callbacks.StochasticWeightAveraging: "it changes the schedule on the way: use WeightAveraging",
}


def check_trainer(trainer: Any) -> None:
    if Version(lightning.__version__) < Version(OLDEST):
        raise UsageError(f"elf needs lightning {OLDEST} or newer, and this is {lightning.__version__}")
    module, connector = trainer.lightning_module, trainer._accelerator_connector
    start = "a worker has one device: leave that out, and start the workers with `elf run -n`"
    refused = {
        "devices": (len(connector._parallel_devices) not in (1, trainer.accelerator.auto_device_count()), start),
        "num_nodes": (connector._num_nodes_flag != 1, start),
        "sync_batchnorm": (
            connector._layer_sync is not None,
            f"each forward pass has one DataLoader's batch: leave it out, or {_OWN_LOOP}, where SyncBatchNorm works",
        ),
        "reload_dataloaders_every_n_epochs": (
            trainer.reload_dataloaders_every_n_epochs,
            "a joiner must find the data from the step alone: use a sampler with set_epoch",
        ),
        "a val_check_interval of time": (
            getattr(trainer, "_val_check_time_interval", None),
            "the members' clocks differ: give it in batches",
        ),
        "automatic_optimization=False": (
            not module.automatic_optimization,
            f"an update must wait until the step is committed: {_OWN_LOOP}, as for the GAN in docs/recipes.md",
        ),
        "overriding LightningModule.backward": (
            is_overridden("backward", module),
            "elf runs the backward pass: use on_after_backward",
        ),
        "training_step(dataloader_iter)": (
            "dataloader_iter" in inspect.signature(module.training_step).parameters,
            "elf shares each batch out: take a batch",
        ),
    }
    for kind, advice in _CALLBACKS.items():
        refused[kind.__name__] = any(isinstance(each, kind) for each in trainer.callbacks), advice
    for name, (is_given, advice) in refused.items():
        if is_given:
            raise UsageError(f"{name} is not supported, since {advice}")


def check_optimizer(optimizer: Any) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{type(optimizer).__name__} is not supported, since its closure would compute gradients on one worker "
            "alone: use elf.Worker, with an allreduce in the closure"
        )
