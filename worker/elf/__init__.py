"""Elastic training for PyTorch: workers join, leave and crash, and the weights come out as from one process."""

from elf import testing
from elf._base.gpu import device
from elf._data.streams.stream import Stream
from elf._replica import State
from elf._state.reading import checkpoints, load_checkpoint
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
    "load_checkpoint",
    "testing",
]
