"""Elastic training for PyTorch: workers join, leave and crash, and the weights come out as from one process."""

import importlib
from types import ModuleType

from elf import testing
from elf._base.gpu import device
from elf._data.streams.stream import Stream
from elf._replica import State
from elf._state.reading import checkpoints, load_checkpoint
from elf._train.job_config import job_config
from elf._train.step import Step
from elf._train.trainer import Trainer
from elf._worker import Batch, Variable, Worker
from elf_controller import Controller, create_controller
from elf_proto._errors import (
    CheckpointError,
    CollectiveError,
    ControllerError,
    DataError,
    ElfError,
    Evicted,
    JobFailed,
    Refused,
    UsageError,
)

__all__ = [
    "Batch",
    "CheckpointError",
    "CollectiveError",
    "Controller",
    "ControllerError",
    "DataError",
    "ElfError",
    "Evicted",
    "JobFailed",
    "Refused",
    "State",
    "Step",
    "Stream",
    "Trainer",
    "UsageError",
    "Variable",
    "Worker",
    "checkpoints",
    "create_controller",
    "device",
    "job_config",
    "load_checkpoint",
    "testing",
]


def __getattr__(name: str) -> ModuleType:
    """The adapters import their frameworks, so they are loaded only when they are named."""
    if name not in ("lightning", "transformers"):
        raise AttributeError(f"module 'elf' has no attribute {name!r}")
    return importlib.import_module(f"elf.{name}")
