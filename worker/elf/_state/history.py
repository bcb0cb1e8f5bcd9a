"""What the job remembers of each phase, so that a resume can pass over it, and find what the script has changed."""

from collections.abc import Mapping
from typing import Any

from structlog.typing import FilteringBoundLogger

from elf._data.source import BatchSource
from elf._state.edits import apply_edits, find_edits, guess_start, load_snapshot, take_snapshot
from elf._state.training_state import TrainingState


class PhaseHistory:
    """Each of `entries` is a dict, as a checkpoint stores it. With `override`, the script's settings win."""

    def __init__(self, training: TrainingState, log: FilteringBoundLogger, *, override: bool) -> None:
        self.entries: list[dict[str, Any]] = []
        self._training, self._log, self._override = training, log, override
        self._own: list[dict[str, Any]] = []  # as this script has begun each, whatever the job did

    def begin(self, phase: int, source: BatchSource, *, final: bool) -> None:
        entry = {"data": source.describe(), "limits": source.limits, "final": final}
        self._own[phase:] = [entry | {"settings_at_start": take_snapshot(self._training)}]
        self.entries[phase:] = [dict(self._own[phase])]

    def end(self, step: int) -> None:
        self.entries[-1] |= {"end": step, "settings_at_end": take_snapshot(self._training)}

    def pass_over(self, saved: Mapping[str, Any]) -> None:
        """Takes the checkpoint's entry for this phase. The code that follows then finds the rates that the job did."""
        load_snapshot(self._training, saved["settings_at_end"])
        self._settle(saved["settings_at_start"])

    def resume(self, saved: list[dict[str, Any]] | None) -> None:
        """Once a checkpoint is loaded. `saved` are its entries, which one of format 1 lacks."""
        began = saved[-1]["settings_at_start"] if saved else guess_start(take_snapshot(self._training))
        self._settle(began)
        own = self._own[-1]
        earlier = self.entries[:-1] if self._override else (saved or [])[:-1]
        self.entries = [*earlier, dict(own) if self._override else own | {"settings_at_start": began}]

    def _settle(self, began: dict[str, Any]) -> None:
        training, script = self._training, self._own[-1]["settings_at_start"]
        if not (edits := find_edits(training, script, began)):
            return
        changed = "; ".join(edit.text for edit in edits if edit.text)
        if self._override:
            before = training.learning_rates()
            apply_edits(training, script, began, edits)
            rates = {"rates": training.learning_rates(), "rates_before": before}
            self._log.info("the script's settings replace the checkpoint's", changed=changed, **rates)
        else:
            advice = "for the script's, pass Trainer(override_settings=True)"
            self._log.warning("the script has other settings, and the checkpoint's win", changed=changed, advice=advice)
