"""The owner of the job's state on this worker: it moves that on at each commit, sends it, saves it and resumes it."""

import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from structlog.typing import FilteringBoundLogger

from elf._base import codec
from elf._base.checksums import digest
from elf._base.codec import Encoded
from elf._base.warnings import Warnings
from elf._comm.group import Group
from elf._comm.transfer import send_value
from elf._data.source import BatchSource
from elf._protocol.member import Position
from elf._state.attributes import Values, changed_names
from elf._state.checkpoints import Checkpointer
from elf._state.training_state import Settings, TrainingState
from elf._sync.context import StepResult
from elf_proto import elf_pb2 as pb
from elf_proto._description import difference, trait_difference
from elf_proto._errors import CheckpointError, JobFailed, Refused, UsageError

_FIRST_STEPS = 3  # in which a worker's forward passes may still be setting the model up


class _Condition(Enum):
    """What is in this worker's memory."""

    FRESH = auto()  # the script's own weights, which the job has not taken for its own
    CURRENT = auto()  # exactly the job's state at the source's position
    UPDATING = auto()  # a step is committed, and the user's code for it has not ended
    PARTIAL = auto()  # found damaged; or a transfer or a checkpoint is being written over it, or has failed
    UNFIT = auto()  # the job's state, but changed so that no other process could load it


class StateManager:
    """The job's state is the `TrainingState`, the position in the data, `run_id` and `sample_weight`.

    It is `portable` if some other process may ever have to load it. `samples` are fingerprints of this worker's data.
    """

    def __init__(
        self,
        training: TrainingState,
        source: BatchSource,
        checkpointer: Checkpointer | None,
        log: FilteringBoundLogger,
        *,
        portable: bool,
        samples: Sequence[pb.Trait],
    ) -> None:
        training.begin()
        self.training = training
        self.description = training.describe() | source.describe()
        self.run_id = ""
        self.sample_weight: float | None = None
        self.times_restored = 0
        self._source, self._checkpointer, self._log = source, checkpointer, log
        self.portable, self._samples = portable, samples
        self._condition = _Condition.FRESH
        self._at_step_start: Settings | None = None
        self._at_break: dict[str, Any] = {}
        self._commits = 0
        self._before_forward: Values | None = None
        self._resumed_within_step = False
        self._as_resumed: tuple[Values, int] | None = None
        self._checked_structure = training.structure.scans
        self._warnings = Warnings(log)

    @property
    def step(self) -> int:
        return self._source.step

    @property
    def is_final(self) -> bool:
        """Whether this worker has the state after the job's last step."""
        return self._is_current and self._source.exhausted

    @property
    def is_spoiled(self) -> bool:
        return self._condition is _Condition.PARTIAL

    @property
    def _is_current(self) -> bool:
        return self._condition is _Condition.CURRENT

    # From step to step

    def begin_step(self) -> None:
        """A resume runs the code before the inner loop again, so a checkpoint from within the step must not have it."""
        if self._checkpointer:
            self._at_step_start = self.training.settings()
        if self._resumed_within_step:
            self._resumed_within_step, self._as_resumed = False, self._attributes_and_weights()

    def _attributes_and_weights(self) -> tuple[Values, int]:
        return self.training.modules.attributes(), digest(self.training.weights(with_buffers=True).values())

    def _warn_if_repeated(self, attributes: Values, weights: int) -> None:
        """The model is not rewound to the start of a step, which would take a copy of it in each."""
        self._as_resumed, (attributes_now, weights_now) = None, self._attributes_and_weights()
        if changed := changed_names(attributes, attributes_now) + ["weights"] * (weights_now != weights):
            self._warnings.once(
                "the code before the inner loop has changed the model again, after the checkpoint of a crash in it",
                "if twice is not the same as once, move that checkpoint away, and make such changes after the update",
                changed=changed[0],
            )

    def follow_changes(self) -> None:
        """Before each attempt. Raises if the user has changed the model in a way that no joiner or resume could."""
        structure = self.training.structure
        structure.refresh()
        if self.portable and structure.scans != self._checked_structure:
            if obstacle := structure.obstacle():
                self._condition = _Condition.UNFIT
                raise UsageError(f"a worker that joins or resumes could not follow this: {obstacle}")
            if doubt := structure.doubt():
                self._warnings.once("a worker that joins or resumes will lack a part of the model", doubt)
            self._checked_structure = structure.scans
        if self._as_resumed:
            self._warn_if_repeated(*self._as_resumed)
        if self.portable and self._commits < _FIRST_STEPS and self._before_forward is None:
            self._before_forward = self.training.modules.attributes()

    def commit(self, result: StepResult) -> None:
        self._condition, self._at_step_start = _Condition.UPDATING, None
        self._source.advance()
        self._commits += 1
        if self._before_forward is not None:
            self.training.modules.adopt_flags(self._before_forward)
            self._before_forward = None
        self.sample_weight = result.sample_weight
        self.training.mark_trained(result.gradients)
        if result.hyperparameters:
            self.training.load_hyperparameters(result.hyperparameters)

    def confirm(self) -> None:
        """What is in memory is the job's state: the user's update has ended, or a round has begun from it."""
        assert not self.is_spoiled
        self._condition = _Condition.CURRENT

    def hold_modes(self, *, held: bool) -> None:
        """From a `break` on, so that a `model.eval()` behind the loop does not reach a run that trains further."""
        extras = self.training.modules.extras(live=False)[0] if held and self._checkpointer else {}
        self._at_break = {key: extras[key] for key in ("training", "attributes") if extras}

    def check_portable(self) -> None:
        if self.portable:
            self.training.check_encodable()

    # Getting it

    def bootstrap(self, _held: Position | None) -> Position | None:
        """Sets the job up from memory or the newest checkpoint, whichever is further. None if there is neither."""
        checkpointer, source = self._checkpointer, self._source
        if checkpointer and (saved := checkpointer.read(after=source.step if self._is_current else -1)):
            self._check_fit(codec.decode(saved), checkpointer.folder)
            self._restore(codec.copy_into(saved, self.training.device, self._overwrite()), live=False)
            self._log.info("resumed from a checkpoint", step=source.step, folder=str(checkpointer.folder))
        elif self.is_spoiled:
            raise JobFailed(
                "no worker that has the job's state is left, and a failed transfer has overwritten part of this "
                "worker's own weights: start it again"
            )
        elif self._condition is _Condition.FRESH:
            self.run_id = uuid.uuid4().hex[:12]
            return None
        return Position(source.step, source.samples)

    def _check_fit(self, saved: Mapping[str, Any], folder: Path) -> None:
        if found := difference(self.description, saved["description"], "the checkpoint"):
            raise Refused(f"the checkpoint in {folder} is another job's (one job a folder): {found}")
        samples = [
            pb.Trait(name=name, value=value, numbers=rest) for name, value, *rest in saved.get("fingerprints", ())
        ]
        if found := trait_difference(self._samples, samples, "the checkpoint's run"):
            self._log.warning("resuming on data that has changed", reason=found)

    def transfer(self, group: Group, senders: Mapping[int, int]) -> None:
        """Each rank in `senders` gets the state from the rank that it maps to. No other member's state is touched."""
        if received := send_value(group, senders, lambda: self._capture(live=True), self._overwrite):
            self._restore(received, live=True)

    def distrust(self) -> None:
        """Until the state has been replaced."""
        self._condition = _Condition.PARTIAL

    def _overwrite(self) -> Mapping[str, torch.Tensor]:
        """The tensors that are about to be written into."""
        self._condition = _Condition.PARTIAL
        return self.training.reusable()

    def _restore(self, state: Encoded, *, live: bool) -> None:
        values = codec.decode(state, self.training.own_objects())
        self.training.load_state_dict(values, live=live)
        self._source.load_state_dict(values)
        self.run_id, self.sample_weight = values["run_id"], values["sample_weight"]
        self.times_restored += 1
        self._before_forward, self._resumed_within_step = None, values.get("within_step", False)
        self._condition, self._at_step_start = _Condition.CURRENT, None

    # Saving it

    def save_in_background(self) -> None:
        if self._checkpointer:
            self._checkpointer.write_in_background(self._source.step, self.run_id, self._capture())

    def ensure_saved(self, *, final: bool) -> None:
        if self._checkpointer and self._is_current and self._source.step:
            settings = None if final else self._at_step_start
            self._checkpointer.ensure(self._source.step, self.run_id, lambda: self._capture(settings=settings))

    def rescue(self) -> Path | None:
        """Writes a checkpoint to the working or the temporary directory, and returns its folder."""
        for parent in (Path.cwd, tempfile.gettempdir):
            with suppress(CheckpointError, UsageError, OSError, RuntimeError):
                elsewhere = Checkpointer(Path(parent(), f"elf-rescue-{self.run_id}"), self._log, lambda: None)
                elsewhere.ensure(self._source.step, self.run_id, self._capture)
                return elsewhere.folder
        return None

    def _capture(self, *, live: bool = False, settings: Settings | None = None) -> Encoded:
        training = self.training
        training.structure.refresh()
        with training.groups_as_in(settings) if settings else nullcontext():
            values = training.state_dict()
            values["extras"], left = training.extras(live=live)
        values["extras"]["model"] |= self._at_break
        if settings:
            values["state"], values["within_step"] = values["state"] | settings.holders, True
        for name in left:
            advice = "if it is more than a cache, make it a buffer or put it in state="
            self._warnings.once("an attribute has changed, and is neither sent nor saved", advice, attribute=name)
        run = {"run_id": self.run_id, "sample_weight": self.sample_weight, "description": self.description}
        values["fingerprints"] = [[each.name, each.value, *each.numbers] for each in self._samples]
        return codec.encode(values | self._source.state_dict() | run, "the job's state", with_classes=True)
