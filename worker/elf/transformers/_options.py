"""What an elastic Trainer cannot honour. Each error names the alternative."""

import inspect
import os
import warnings
from typing import Any

import transformers
from packaging.version import Version

from elf import UsageError

OLDEST = "5.17"

_REFUSED = {
    "deepspeed": "its process group is fixed: shard with fsdp=True, and start the script with `elf run --replica-size`",
    "parallelism_config": "elf has no tensor or context parallelism: shard with fsdp=True",
    "auto_find_batch_size": "all workers must cut a batch alike: lower per_device_train_batch_size",
    "enable_jit_checkpoint": 'SIGTERM makes a worker leave, and the last saves to elf_options["checkpoint_dir"]',
    "save_on_each_node": "the leader saves, and any worker may become it: put output_dir on shared storage",
    "ignore_data_skip": "a step's batch follows from its number, and elf finds that place without loading the rest",
    "num_generations": "a trainer that generates its own batches cannot redo a part of one: use elf.Trainer",
}
_FOR_DDP = "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"
_LOOP = "_inner_training_loop", "_run_epoch"


def check_arguments(args: Any) -> None:
    if Version(transformers.__version__) < Version(OLDEST):
        raise UsageError(f"elf needs transformers {OLDEST} or newer, and this is {transformers.__version__}")
    given = vars(args) | {"deepspeed": args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"}
    for name, advice in _REFUSED.items():
        if given.get(name):
            raise UsageError(f"{name} is not supported, since {advice}")
    if any(kind in args.optim for kind in ("lomo", "layerwise")):
        raise UsageError(f"optim={args.optim.value!r} updates during the backward pass, before the sum: use another")
    if args.train_sampling_strategy == "batch_rebalance":
        raise UsageError("train_sampling_strategy='batch_rebalance' assumes fixed ranks: use 'group_by_length'")
    if args.accelerator_config.split_batches:
        raise UsageError("split_batches is not supported: pass global_batch_size to the Trainer")
    if args.fsdp and (args.fsdp_config.get("xla") or int(args.fsdp_config.get("version", 2)) != 2):
        raise UsageError("fsdp_config asks for FSDP1 or XLA, whose process groups are fixed: use version 2")
    for name in _FOR_DDP:
        if given.get(name) is not None:
            warnings.warn(f"{name} has no effect, since elf takes the place of DDP", stacklevel=1)


def check_trainer(trainer: Any, elastic: type, trial: object) -> None:
    """Before training. `elastic` is the class that has the loop."""
    if trial is not None:
        raise UsageError("hyperparameter_search is not supported, since workers would draw other trials: run one a job")
    for name in _LOOP:
        if getattr(type(trainer), name) is not getattr(elastic, name):
            raise UsageError(
                f"{type(trainer).__name__} overrides {name}, which elf replaces: move that into a callback"
            )
    if "grad" in inspect.unwrap(type(trainer).training_step).__code__.co_names:
        raise UsageError(
            f"{type(trainer).__name__}.training_step uses .grad, which is empty until the step is summed: move that "
            "into a callback's on_pre_optimizer_step"
        )
    if getattr(trainer.model, "is_distributed_loading_by_transformers", False):
        raise UsageError("the model was loaded with a distributed_config: load it whole, and pass fsdp=True")
    if trainer.args.world_size > 1 and not trainer.is_fsdp_enabled:
        raise UsageError(
            f"this process is one of a fixed group of {trainer.args.world_size}, as under torchrun or accelerate "
            "launch: start the script with `elf run`, or pass fsdp=True to shard the model over that group"
        )
