"""What the job remembers of each phase, so that a resume can pass over it, and find what the script has changed."""

import copy
from collections.abc import Mapping
from typing import Any

from structlog.typing import FilteringBoundLogger

from elf._data.source import BatchSource
from elf._state.bags import load_small_values, small_values
from elf._state.edits import find_edits, other_classes
from elf._state.override import apply_edits
from elf._state.snapshots import Snapshot, guess_start, load_snapshot, take_snapshot
from elf._state.training_state import TrainingState
from elf_proto._errors import CheckpointError

_OVERRIDE = "for the script's, pass Trainer(override_settings=True)"


class PhaseHistory:
    """Each of `entries` is a dict, as a checkpoint stores it. With `override`, the script's settings win."""

    def __init__(self, training: TrainingState, log: FilteringBoundLogger, *, override: bool) -> None:
        self.entries: list[dict[str, Any]] = []
        self._training, self._log, self._override = training, log, override
        self._own: list[dict[str, Any]] = []  # as this script has begun each, whatever the job did

    @property
    def _script(self) -> Snapshot:
        snapshot: Snapshot = self._own[-1]["settings_at_start"]
        return snapshot

    def begin(self, phase: int, source: BatchSource, *, final: bool) -> None:
        entry = {"data": source.describe(), "limits": source.limits, "final": final}
        self._own[phase:] = [entry | {"settings_at_start": take_snapshot(self._training)}]
        self.entries[phase:] = [dict(self._own[phase])]

    def end(self, step: int) -> None:
        values = small_values(self._training.holders)
        self.entries[-1] |= {"end": step, "settings_at_end": take_snapshot(self._training), "values_at_end": values}

    def pass_over(self, saved: Mapping[str, Any]) -> None:
        """Takes the checkpoint's entry for this phase. The code that follows then finds the values that the job did."""
        if saved["limits"] != self._own[-1]["limits"]:
            advice = "to change it, start a new run with resume_from= a checkpoint of that phase"
            self._log.warning(
                "epochs or max_steps has changed for a phase that is over", end=saved["end"], advice=advice
            )
        began, ended = saved["settings_at_start"], saved["settings_at_end"]
        load_snapshot(self._training, ended | {"schedulers": self._loadable(ended["schedulers"], began)})
        load_small_values(self._training.holders, saved["values_at_end"])
        self._settle(began, ended["schedulers"])

    def loadable(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """What to load from it. `resume` follows."""
        if saved := checkpoint.get("phases"):
            return {**checkpoint, "state": self._loadable(checkpoint["state"], saved[-1]["settings_at_start"])}
        return dict(checkpoint)

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint.get("phases", [])  # which format 1 lacks
        began = saved[-1]["settings_at_start"] if saved else guess_start(take_snapshot(self._training))
        self._settle(began, checkpoint["state"])
        own = self._own[-1]
        earlier = self.entries[:-1] if self._override else saved[:-1]
        self.entries = [*earlier, dict(own) if self._override else own | {"settings_at_start": began}]

    def _loadable(self, states: Mapping[str, Any], began: Snapshot) -> dict[str, Any]:
        """A scheduler may not be able to take the state of one of another class."""
        changed = other_classes(self._script, began)
        if self._override:
            return {**states, **{name: copy.deepcopy(self._script["schedulers"][name]) for name in changed}}
        for name, text in changed.items():
            try:
                self._training.holders[name].load_state_dict(copy.deepcopy(states[name]))
            except (LookupError, TypeError):
                raise CheckpointError(f"{text}: {_OVERRIDE}") from None
        return dict(states)

    def _settle(self, began: Snapshot, states: Mapping[str, Any]) -> None:
        training = self._training
        if not (edits := find_edits(training, self._script, began)):
            return
        changed = "; ".join(edit.text for edit in edits if edit.text)
        if self._override:
            before = training.learning_rates()
            apply_edits(training, self._script, began, states, edits)
            rates = {"rates": training.learning_rates(), "rates_before": before}
            self._log.info("the script's settings replace the checkpoint's", changed=changed, **rates)
        else:
            self._log.warning(
                "the script has other settings, and the checkpoint's win", changed=changed, advice=_OVERRIDE
            )
