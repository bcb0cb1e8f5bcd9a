"""The owner of the job's state on this worker: it moves that on at each commit, sends it, saves it and resumes it."""

import uuid
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import torch
from structlog.typing import FilteringBoundLogger

from elf._base import codec
from elf._base.codec import Encoded
from elf._comm.group import Group
from elf._comm.transfer import send_value
from elf._data.source import BatchSource
from elf._protocol.member import Position
from elf._state.checkpoints import Checkpointer
from elf._state.training_state import TrainingState
from elf._sync.context import StepResult
from elf_proto._description import difference
from elf_proto._errors import ElfError, JobFailed, Refused


class _Condition(Enum):
    """What is in this worker's memory."""

    FRESH = auto()  # the script's own weights, which the job has not taken for its own
    CURRENT = auto()  # exactly the job's state at the source's position
    UPDATING = auto()  # a step is committed, and the user's code for it has not ended
    PARTIAL = auto()  # a transfer or a checkpoint is being written over it, or has failed


class StateManager:
    """The job's state is the `TrainingState`, the position in the data, `run_id` and `sample_weight`."""

    def __init__(
        self, training: TrainingState, source: BatchSource, checkpointer: Checkpointer | None, log: FilteringBoundLogger
    ) -> None:
        self.training = training
        self.description = training.describe() | source.describe()
        self.run_id = ""
        self.sample_weight: float | None = None
        self.times_restored = 0
        self._source, self._checkpointer, self._log = source, checkpointer, log
        self._condition = _Condition.FRESH

    @property
    def step(self) -> int:
        return self._source.step

    @property
    def is_final(self) -> bool:
        """Whether this worker has the state after the job's last step."""
        return self._is_current and self._source.exhausted

    @property
    def _is_current(self) -> bool:
        return self._condition is _Condition.CURRENT

    # From step to step

    def commit(self, result: StepResult) -> None:
        self._condition = _Condition.UPDATING
        self._source.advance()
        self.sample_weight = result.sample_weight
        self.training.mark_trained(result.gradients)
        if result.hyperparameters:
            self.training.load_hyperparameters(result.hyperparameters)

    def confirm(self) -> None:
        """What is in memory is the job's state: the user's update has ended, or a round has begun from it."""
        if self._condition is _Condition.PARTIAL:
            raise ElfError("a failed repair has overwritten part of this worker's state: start it again")
        self._condition = _Condition.CURRENT

    # Getting it

    def bootstrap(self, _held: Position | None) -> Position | None:
        """Sets the job up from memory or the newest checkpoint, whichever is further. None if there is neither."""
        checkpointer, source = self._checkpointer, self._source
        if checkpointer and (saved := checkpointer.read(after=source.step if self._is_current else -1)):
            if found := difference(self.description, codec.decode(saved)["description"], "the checkpoint"):
                raise Refused(f"the checkpoint in {checkpointer.folder} is another job's (one job a folder): {found}")
            self._restore(codec.fill(saved, self.training.device, self._overwrite()))
            self._log.info("resumed from a checkpoint", step=source.step, folder=str(checkpointer.folder))
        elif self._condition is _Condition.PARTIAL:
            raise JobFailed(
                "no worker that has the job's state is left, and a failed transfer has overwritten part of this "
                "worker's own weights: start it again"
            )
        elif self._condition is _Condition.FRESH:
            self.run_id = uuid.uuid4().hex[:12]
            return None
        return Position(source.step, source.samples)

    def transfer(self, group: Group, senders: Mapping[int, int]) -> None:
        """Each rank in `senders` gets the state from the rank that it maps to. No other member's state is touched."""
        if received := send_value(group, senders, self._capture, self._overwrite):
            self._restore(codec.decode(received))

    def _overwrite(self) -> Mapping[str, torch.Tensor]:
        """The tensors that are about to be written into."""
        self._condition = _Condition.PARTIAL
        return self.training.reusable()

    def _restore(self, values: Mapping[str, Any]) -> None:
        self.training.load_state_dict(values)
        self._source.load_state_dict(values)
        self.run_id, self.sample_weight = values["run_id"], values["sample_weight"]
        self.times_restored += 1
        self._condition = _Condition.CURRENT

    # Saving it

    def save_in_background(self) -> None:
        if self._checkpointer:
            self._checkpointer.write_in_background(self._source.step, self.run_id, self._capture())

    def ensure_saved(self) -> None:
        if self._checkpointer and self._is_current and self._source.step:
            self._checkpointer.ensure(self._source.step, self.run_id, self._capture)

    def _capture(self) -> Encoded:
        run = {"run_id": self.run_id, "sample_weight": self.sample_weight, "description": self.description}
        return codec.encode(self.training.state_dict() | self._source.state_dict() | run, "the job's state")
