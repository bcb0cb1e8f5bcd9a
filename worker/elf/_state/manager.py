"""The owner of the job's state on this worker: it moves that on at each commit, sends it, saves it and resumes it."""

import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import torch
from structlog.typing import FilteringBoundLogger

from elf._base import codec
from elf._base.checksums import digest
from elf._base.codec import Encoded
from elf._base.seeding import derive_seed, seed_generators
from elf._base.warnings import Warnings
from elf._client.participant import PhaseIsOver
from elf._comm.group import Group
from elf._comm.transfer import send_value
from elf._data.source import BatchSource
from elf._protocol.member import Position
from elf._state.attributes import Values, changed_names, keys_in
from elf._state.checkpoint_files import list_files
from elf._state.checkpoints import Checkpointer
from elf._state.fit import Phase, change_in_data, check_fit, goes_further, is_over, saved_fingerprints
from elf._state.history import PhaseHistory
from elf._state.resharding import for_this_process
from elf._state.resume import Resume, Saved, Summary
from elf._state.sharded_files import unsharded_digests, unshared_tensor
from elf._state.spot_check import SpotCheck
from elf._state.training_state import Settings, TrainingState
from elf._sync.context import StepResult
from elf_proto import elf_pb2 as pb
from elf_proto._errors import CheckpointError, JobFailed, Refused, UsageError

_FIRST_STEPS = 3  # in which a worker's forward passes may still be setting the model up


class _Condition(Enum):
    """What is in this worker's memory."""

    FRESH = auto()  # the script's own weights, which the job has not taken for its own
    CURRENT = auto()  # exactly the job's state at the source's position
    READ = auto()  # the same, from a checkpoint, but the job may turn out to have gone on from another worker's
    UPDATING = auto()  # a step is committed, and the user's code for it has not ended
    PARTIAL = auto()  # found damaged; or a transfer or a checkpoint is being written over it, or has failed
    UNFIT = auto()  # the job's state, but changed so that no other process could load it


class StateManager:
    """The job's state is the `TrainingState`, the position in the data, its phases, `run_id` and `sample_weight`.

    It is `portable` if some other process may ever have to load it. Call `begin_phase` first.
    """

    def __init__(
        self,
        training: TrainingState,
        checkpointer: Checkpointer | None,
        resume: Resume,
        log: FilteringBoundLogger,
        *,
        portable: bool,
        override_settings: bool = False,
    ) -> None:
        self.training, self.portable = training, portable
        self.run_id = ""
        self.config: Mapping[str, str] = {}  # the user's part of the description
        self.start = 0  # the step that the script's own weights are at
        self._lineage = ""  # of a sharded state: new at each start or resume, after which steps may be done again
        self.sample_weight: float | None = None  # None until a step of this phase is committed
        self.samples: Sequence[pb.Trait] = ()  # fingerprints of this worker's data
        self.times_restored = 0
        self.is_between_phases = False
        self._checkpointer, self._resume, self._log = checkpointer, resume, log
        self._history = PhaseHistory(training, log, override=override_settings) if portable else None
        self._next_phase, self._next_start = 0, (0, 0)
        self._condition = _Condition.FRESH
        self._at_step_start: Settings | None = None
        self._spot_check: SpotCheck | None = None  # from a step's start to its inner loop
        self._at_break: dict[str, Any] = {}
        self._has_broken_out = False
        self._before_forward: Values | None = None
        self._resumed_within_step = False
        self._as_resumed: tuple[Values, int] | None = None
        self._warnings = Warnings(log)

    @property
    def step(self) -> int:
        return self._source.step

    @property
    def is_at_end(self) -> bool:
        """Whether this worker has the state after the phase's last step."""
        return self._is_current and self._source.exhausted

    @property
    def is_final(self) -> bool:
        """The same for the job's."""
        return self.phase.final and self.is_at_end

    @property
    def is_spoiled(self) -> bool:
        return self._condition is _Condition.PARTIAL

    @property
    def is_held(self) -> bool:
        """Whether this worker has been a part of the job, and still has its state."""
        return self._condition is _Condition.CURRENT

    @property
    def has_checkpoints(self) -> bool:
        return self._checkpointer is not None

    @property
    def _is_current(self) -> bool:
        return self.is_held and not self.is_between_phases

    # From phase to phase

    def begin_phase(self, source: BatchSource, seed: int, *, final: bool) -> None:
        if self._next_phase:
            self.training.begin_phase()
            self.check_portable()
        else:
            self.training.begin()
            self.description = {**self.training.describe(), **source.describe(), **self.config}
        source.begin_at(*self._next_start)
        self.phase, self._source = Phase(self._next_phase, source, final, seed), source
        if self._history:
            self._history.begin(self.phase.number, source, final=final)
        self.is_between_phases = self._has_broken_out = False
        self.sample_weight, self._commits = None, 0
        self._checked_structure = self.training.structure.scans

    def end_phase(self, next_start: tuple[int, int] | None = None) -> None:
        """The script's code follows, on a state that nobody else could load."""
        self._next_phase, self._next_start = self.phase.number + 1, next_start or self._source.end()
        self.is_between_phases, self._at_step_start, self._before_forward = True, None, None
        self.training.end_phase()
        if self._history:
            self._history.end(self._next_start[0])
        seed_generators(derive_seed(self.phase.seed, "between phases", self.phase.number), self.training.device)

    def is_over_in_checkpoint(self) -> bool:
        """Whether a worker that has not been a member can tell, without joining, that this phase is behind the job."""
        if self.phase.final or self.is_held or not (saved := self._resume.summary()):
            return False
        check_fit(self.phase, self.description, saved)
        return is_over(self.phase, saved)

    def pass_phase(self) -> None:
        """The job has ended this phase without this worker.

        A checkpoint from its very end is loaded, since only here can the code between the phases be run on that.
        """
        if self.phase.final:
            raise Refused(f"the job is in a later phase, but phase {self.phase.number} is final=True in this script")
        self._condition, number = _Condition.FRESH, self.phase.number
        if self.is_over_in_checkpoint() and self._history and (summary := self._resume.summary()):
            if summary.values["phase"] == number and (saved := self._resume.read(-1)):
                summary = Summary.of(saved)
                if summary.values["phase"] == number and is_over(self.phase, summary):
                    self._load(saved, summary)
                    self._condition = _Condition.READ
                    return self.end_phase()
            if summary.values["phase"] > number:
                self._history.pass_over(entry := summary.values["phases"][number])
                return self.end_phase((entry["end"], 0))
        return self.end_phase((self._source.total_steps or self._source.step, 0))  # a guess, for `warm_up`

    def goes_further(self) -> bool:
        """Than the script that has finished the job."""
        if (saved := self._resume.summary()) and saved.is_fork:
            return self._checkpointer is not None  # without one, nothing shows that this fork is the finished job
        is_open_ended = not (self.phase.is_only and self._source.total_steps)
        return bool(saved and is_open_ended and goes_further(self.phase, saved))

    # From step to step

    def begin_step(self) -> None:
        """A resume runs the code before the inner loop again, so a checkpoint from within the step must not have it."""
        if self._checkpointer:
            self._at_step_start, self._spot_check = self.training.settings(), SpotCheck(self.training.parameters)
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
        """Before each attempt."""
        self._spot_check = None
        self.check_structure()
        if self._as_resumed:
            self._warn_if_repeated(*self._as_resumed)
        if self.portable and self._commits < _FIRST_STEPS and self._before_forward is None:
            self._before_forward = self.training.modules.attributes()

    def check_structure(self) -> None:
        """Raises if the user has changed the model in a way that no joiner or resume could."""
        structure = self.training.structure
        structure.refresh()
        if self.portable and structure.scans != self._checked_structure:
            if obstacle := structure.obstacle():
                self._condition = _Condition.UNFIT
                raise UsageError(f"a worker that joins or resumes could not follow this: {obstacle}")
            if doubt := structure.doubt():
                self._warnings.once("a worker that joins or resumes will lack a part of the model", doubt)
            self._checked_structure = structure.scans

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

    def note_break(self) -> None:
        """Out of a phase that is not the last. A resume would not run that line again, so a checkpoint must say so."""
        self.confirm()
        self._has_broken_out, self._at_step_start = True, None

    def hold_modes(self, *, held: bool) -> None:
        """From a `break` on, so that a `model.eval()` behind the loop does not reach a run that trains further."""
        extras = self.training.modules.extras(live=False)[0] if held and self._checkpointer else {}
        self._at_break = {key: extras[key] for key in ("training", "attributes") if extras}

    def check_portable(self) -> None:
        if self.portable:
            self.training.check_encodable()

    def check_savable(self) -> None:
        """A collective, so only where siblings have met."""
        if not (self._checkpointer and (sharding := self.training.sharding)):
            return
        if obstacle := unshared_tensor(sharding.exchange(unsharded_digests(self.training.encoded()))):
            raise UsageError(obstacle)

    # Getting it

    def bootstrap(self, _held: Position | None) -> Position | None:
        """Sets the job up from memory or the newest checkpoint, whichever is further. None if there is neither."""
        source, phase = self._source, self.phase
        if sharding := self.training.sharding:
            self._lineage = self._new_name()[:8]
            if len(set(sharding.exchange(f"{self._condition.name} at {source.step}"))) > 1:
                self.distrust()  # a transfer has reached only some shards
        if saved := self._resume.read(source.step if self._condition in (_Condition.CURRENT, _Condition.READ) else -1):
            check_fit(phase, self.description, summary := Summary.of(saved))
            if is_over(phase, summary):
                raise PhaseIsOver
            if summary.values["phase"] < phase.number:
                raise JobFailed(
                    f"the job has to go on from its checkpoint in phase {summary.values['phase']}, and this worker's "
                    f"script is in phase {phase.number} already: start it again"
                )
            self._load(saved, summary)
        elif self.is_spoiled:
            raise JobFailed(
                "no worker that has the job's state is left, and a failed transfer has overwritten part of this "
                "worker's own weights: start it again"
            )
        elif self._condition is _Condition.FRESH:
            self.training.require_same_on_siblings()
            self.run_id = self._new_name()
            if not self.start:
                return None
            source.start_at(self.start)
        return Position(source.step, source.samples)

    def _load(self, saved: Saved, summary: Summary) -> None:
        assert self._history
        state = for_this_process(saved.state, self.training)
        values = self._decode(codec.copy_into(state, self.training.device, self._overwrite()))
        self._restore(self._history.loadable(values), live=False)
        self._condition = _Condition.PARTIAL  # in case the script's settings cannot be applied
        self._history.resume(values)
        self._condition = _Condition.CURRENT
        if saved.is_fork:
            self.run_id = self._new_name()
            self._log.info("a new run starts from a checkpoint", step=self.step, resume_from=str(saved.where))
        else:
            self._log.info("resumed from a checkpoint", step=self.step, folder=str(saved.where))
        self._source.note_resume(saved_fingerprints(summary))
        if found := change_in_data(self.samples, self._source, summary):
            self._log.warning("resuming on data that has changed", reason=found)
        if 0 < (end := self._source.total_steps) < self.step:
            advice = "the weights are those of its step: for earlier ones, pass an older checkpoint as resume_from="
            self._log.warning("the checkpoint is beyond the end of these steps", step=self.step, end=end, advice=advice)

    def transfer(self, group: Group, senders: Mapping[int, int]) -> None:
        """Each rank in `senders` gets the state from the rank that it maps to. No other member's state is touched."""
        if received := send_value(group, senders, lambda: self._capture(live=True), self._overwrite):
            self._restore(values := self._decode(received), live=True)
            self._lineage = values.get("lineage", "")
            if self._history and values.get("phases"):
                self._history.entries = values["phases"]

    def distrust(self) -> None:
        """Until the state has been replaced."""
        self._condition = _Condition.PARTIAL

    def _overwrite(self) -> Mapping[str, torch.Tensor]:
        """The tensors that are about to be written into."""
        self._condition = _Condition.PARTIAL
        return self.training.reusable()

    def _decode(self, state: Encoded) -> dict[str, Any]:
        sharding = self.training.sharding
        values: dict[str, Any] = codec.decode(state, self.training.own_objects(), sharding and sharding.mesh)
        return values

    def _restore(self, values: Mapping[str, Any], *, live: bool) -> None:
        self.training.load_state_dict(values, live=live)
        self._source.load_state_dict(values)
        self._source.start_at(values.get("start", 0))
        self.run_id, self.sample_weight = values["run_id"], values["sample_weight"]
        self.times_restored += 1
        self._before_forward, self._resumed_within_step = None, values.get("within_step", False)
        self._condition, self._at_step_start = _Condition.CURRENT, None

    # Saving it

    def save_in_background(self) -> None:
        if self._checkpointer:
            self._checkpointer.write_in_background(self._source.step, self.run_id, self._capture(), self._lineage)

    def ensure_saved(self, *, final: bool) -> None:
        """`final` is for the end of the job, or of a phase."""
        if self._checkpointer and self._is_current and self._source.step:
            settings = None if final else self._at_step_start
            if settings and self._spot_check and self._spot_check.finds_a_change():
                reason = "the code before the inner loop was cut short, and has left other weights in the model"
                self._warnings.once("no checkpoint is written", "undo such a swap in a `finally`", reason=reason)
                return
            capture = partial(self._capture, settings=settings, is_end=final)
            # Within a step the user may have swapped other weights in, so such shards must not complete another's.
            lineage = self._lineage and self._lineage + "w" * bool(settings)
            at_break = (final or self._has_broken_out) and not (self.phase.final or self._source.exhausted)
            self._checkpointer.ensure(self._source.step, self.run_id, capture, at_break=at_break, lineage=lineage)

    def rescue(self, await_siblings: Callable[[], object]) -> Path | None:
        """Writes a checkpoint to the working or the temporary directory, and returns its folder if it is whole."""
        folder = self._save_elsewhere()
        await_siblings()
        return folder if folder and list_files(folder) else None

    def _save_elsewhere(self) -> Path | None:
        for parent in (Path.cwd, tempfile.gettempdir):
            with suppress(CheckpointError, UsageError, OSError, RuntimeError):
                folder = Path(parent(), f"elf-rescue-{self.run_id}")
                elsewhere = Checkpointer(folder, self._log, lambda: None, sharding=self.training.sharding)
                elsewhere.ensure(self._source.step, self.run_id, self._capture, lineage=self._lineage)
                return elsewhere.folder
        return None

    def _capture(self, *, live: bool = False, settings: Settings | None = None, is_end: bool = False) -> Encoded:
        training, source = self.training, self._source
        training.structure.refresh()
        with training.groups_as_in(settings) if settings else nullcontext():
            values = training.state_dict()
            values["extras"], left = training.extras(live=live)
        values["extras"]["model"] |= self._at_break
        if settings:
            values["state"], values["within_step"] = values["state"] | settings.holders(), True
        in_state = keys_in(values["state"]) if left else set()
        for name in (each for each in left if each.rpartition(".")[2] not in in_state):
            advice = "if it is more than a cache, make it a buffer or put it in state=, under its name"
            self._warnings.once("an attribute has changed, and is neither sent nor saved", advice, attribute=name)
        run: dict[str, Any] = {
            "run_id": self.run_id,
            "sample_weight": self.sample_weight,
            "description": self.description,
        }
        run |= {"phase": self.phase.number, "phases": self._history.entries if self._history else []}
        values["fingerprints"] = [[each.name, each.value, *each.numbers] for each in self.samples]
        if not (live or source.exhausted):
            is_end |= self._has_broken_out
            values |= {"ended_early": True} if is_end else {"next_batch": source.upcoming().description}
        run |= {"lineage": self._lineage} if live and self._lineage else {}
        run |= {"start": source.start} if source.step < source.start else {}
        values |= source.state_dict() | run
        return codec.encode(values, "the job's state", with_classes=True, with_shards=bool(training.sharding))

    def _new_name(self) -> str:
        own, sharding = uuid.uuid4().hex[:12], self.training.sharding
        return str(sharding.exchange(own)[0]) if sharding else own
