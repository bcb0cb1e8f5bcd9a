"""How a worker's loop ends: the phase or the job is over, the user breaks out, the worker leaves, or its code raises.

Code after the loop must never take half-trained weights for final ones, so the loop ends quietly only if the phase
is over or the user called `leave()`. Every other ending raises.
"""

import time

from structlog.typing import FilteringBoundLogger

from elf._base.signals import LeaveHandler
from elf._client.participant import Participant
from elf._protocol.member import Outcome
from elf._state.manager import StateManager
from elf._sync.context import StepContext
from elf._train.progress import ProgressReporter
from elf._train.record import Stage, StepRecord
from elf._train.rounds import SPOILED, Rounds
from elf_proto._errors import CheckpointError, ElfError, Evicted, JobFailed, UsageError

NO_NEXT_PHASE = "steps(final=False) was not followed by another call, so this worker does not have the final weights"

_LINE_CHARS = 150  # leaves room for the indices in what the controller is told
_BREAK_LOST = (
    "the others went on without this worker, so its `break` did not end the phase: start it again. A `break` on only "
    "some members belongs after the inner loop"
)
_NOT_FINAL = "the job went on without this worker, so its `break` did not end the job and its weights are not final"


class Ending:
    def __init__(
        self,
        participant: Participant,
        rounds: Rounds,
        context: StepContext,
        state: StateManager,
        leave_handler: LeaveHandler,
        progress: ProgressReporter,
        log: FilteringBoundLogger,
    ) -> None:
        self._participant, self._rounds, self._context, self._state = participant, rounds, context, state
        self._leave_handler, self._progress, self._log = leave_handler, progress, log
        self.over = False  # for good, and not only for this phase
        self.phase_is_over = False
        self.others_go_on = False  # whether this member has left its loop, and some other has not
        self._is_last_phase = state.phase.final
        self._compared = self._broke_phase = False
        self._interruption: BaseException | None = None
        self._unsaved: CheckpointError | None = None

    def on_loop_left(self, *, compare: bool, alone: bool) -> None:
        """The weights are compared now, since the code that follows a `break` may change them.

        This runs while an iterator is being destroyed, where no exception gets through.
        """
        try:
            if compare and not self.over and not self._is_last_phase:
                self._break_phase(alone=alone)
            elif compare and not self.over:
                self.others_go_on = not self._rounds.compare_final_weights(raised=False)
                self._compared = True
                self._state.hold_modes(held=True)
        except BaseException as error:
            self._interruption = error
        self._participant.end_deadline()

    def on_next_step(self) -> None:
        """An iterator that is kept in a variable may serve another loop."""
        if self._compared:
            self._compared = self.others_go_on = False
            self._state.hold_modes(held=False)
        self._raise_if_interrupted()
        if self._broke_phase:
            raise UsageError("leaving the loop has ended this phase: for more steps, call steps() again")

    # Of a phase that is not the last

    def _break_phase(self, *, alone: bool) -> None:
        """An error cannot be raised before the code between the phases has run, so the worker goes before that."""
        try:
            if not self._state.is_spoiled:
                self._state.note_break()
                self._rounds.end_phase(by_break=True)
            if self._rounds.phase_is_over:
                self.end_phase()
                self._broke_phase = True
            elif self._participant.outcome is Outcome.FINISHED or self._participant.leaving:
                self.conclude(alone=alone)
            else:
                raise Evicted(_BREAK_LOST)
        except BaseException as error:
            try:
                self.abandon(error, None, alone=alone)
            finally:
                self._state.distrust()
            raise

    def end_phase(self) -> None:
        """With a checkpoint, since the code that follows may fail when it has changed the model by half."""
        self._participant.end_deadline()
        if error := self._try_to_save(final=True):
            self._log.error("checkpoint failed", reason=str(error))
        self._state.end_phase()
        self._go_between_phases()

    def pass_phase(self) -> None:
        self._state.pass_phase()
        self._participant.pass_phase()
        self._rounds.newest = None
        self._log.info("passing over a phase that the job has ended", phase=self._state.phase.number)
        self._go_between_phases()

    def _go_between_phases(self) -> None:
        self.phase_is_over = True
        self._progress.close()
        self._leave_handler.allow_interrupts(True)

    def require_next_phase(self, step: StepRecord | None, exception_at: str | None) -> None:
        """`steps()` has been called again."""
        self._leave_handler.allow_interrupts(False)
        self._raise_if_interrupted()
        if self.over or self.phase_is_over:
            return
        self._state.distrust()  # the code between the phases has run on it
        if exception_at:
            raise _caught(exception_at)
        if step and step.stage is Stage.RUNNING:
            step.require_committed()
        raise UsageError(
            "the phase before has not ended: run its `for` loop to the end or `break` out of it, or call close() on "
            "what steps() returned, before the code that prepares the next"
        )

    def _stop_between_phases(self) -> None:
        if not (self._state.is_held and self._state.is_between_phases):
            raise UsageError(NO_NEXT_PHASE)
        self._log.warning("finishing, since no phase has followed", advice="pass final=False only if another does")
        self._leave_handler.allow_interrupts(False)
        self._participant.finish()

    # Of the job

    def _raise_if_interrupted(self) -> None:
        error, self._interruption = self._interruption, None
        if error:
            raise error

    def finish(self, exception_at: str | None = None) -> None:
        """Compares and saves the final state, and ends the job for all, unless it has gone on without this worker."""
        together = self._compared or self._rounds.compare_final_weights(raised=exception_at is not None)
        if exception_at and not together:
            raise _caught(exception_at)
        self._require_unspoiled()
        if exception_at:
            self._log.warning("finishing, since an exception has left the loop of every member", at=exception_at)
        self._state.confirm()
        self._save_final()
        self._participant.finish()

    def conclude(self, *, alone: bool) -> None:
        """There is no next step for this worker."""
        outcome = self._participant.outcome
        if outcome is Outcome.FINISHED or self._state.is_final:
            self._require_unspoiled()
            self._save_final()  # in case the member that ended the job could not
            self._close()
        elif outcome is Outcome.TOO_LATE:
            self._close()
            self._log.info("nothing to do", reason="the job has already finished")
            raise SystemExit(0)
        else:
            self.abandon(None, None, alone=alone)
            if not self._leave_handler.ends_quietly:
                raise self._leave_handler.exception()

    def stop_at(self, step: StepRecord | None, exception_at: str | None) -> None:
        """The user has left the loop at `step`, which ends the job for all."""
        self._raise_if_interrupted()
        if self.over:
            return
        if self.phase_is_over:
            self._stop_between_phases()
        elif step:
            if step.stage is Stage.RUNNING:
                if exception_at:
                    raise _caught(exception_at)
                step.require_committed()
            if not (exception_at or self._state.is_spoiled):
                self._state.confirm()
            self.finish(exception_at)
        self._close()
        if (step or self.phase_is_over) and self._participant.outcome is not Outcome.FINISHED:
            raise self._leave_handler.exception() if self._participant.leaving else Evicted(_NOT_FINAL)

    def abandon(self, error: BaseException | None, step: StepRecord | None, *, alone: bool) -> None:
        """Leaves a job that is not finished, with a checkpoint unless the others are known to have the state."""
        if self.over:
            return
        participant, crash = self._participant, None
        self._leave_handler.allow_interrupts(False)
        participant.end_deadline()
        if isinstance(error, Exception):
            crash = _summary(error)
            if step and step.stage is Stage.RUNNING:
                index, samples, has_indices = step.batch.step, step.batch.describe(), bool(step.batch.indices)
                whose = "whose dataset indices are" if has_indices else "with"
                error.add_note(f"elf: this was in step {index}, {whose} {samples}")
                crash += f" (in step {index}, with {'the indices ' * has_indices}{samples})"
        # A failing GPU often shows first as an exception, which is then not the step's fault.
        worth_saving = participant.check_gpu() and participant.outcome is not Outcome.RELEASED
        if worth_saving and alone:
            began = time.monotonic()
            self.save_if_possible()  # first, so that whoever takes over finds it
            if self._state.has_checkpoints and self._rounds.newest:
                participant.await_siblings_shards(self._rounds.newest.group, time.monotonic() - began)
        participant.quit(None if isinstance(error, JobFailed) else crash)
        if worth_saving:
            self.save_if_possible()
        self._close()

    def save_if_possible(self) -> None:
        if error := self._try_to_save(final=False):
            self._log.error("checkpoint failed", reason=str(error))

    def _save_final(self) -> None:
        self._participant.end_deadline()
        if (error := self._try_to_save(final=True)) is None:
            self._unsaved = None
        if not self._participant.any_sibling(is_news := bool(error and not self._unsaved)):
            return
        folder = self._state.rescue(lambda: self._participant.any_sibling(False))
        if is_news:
            where = f"It is in {folder} instead" if folder else "No other place could be written either"
            self._unsaved = CheckpointError(f"the job has finished, but its final checkpoint failed: {error}. {where}")
            self._log.error("the final checkpoint failed", reason=str(self._unsaved))
            self._participant.alert("checkpoint", str(self._unsaved))

    def _try_to_save(self, *, final: bool) -> Exception | None:
        try:
            self._context.drop()
            if self._participant.check_gpu():
                self._state.ensure_saved(final=final)
        except (CheckpointError, UsageError, RuntimeError) as error:  # the last from a GPU that has failed
            return error
        return None

    def require_result(self) -> None:
        """At the end of the `with` block, so that the user's own saving in it still runs."""
        if self._unsaved and self._try_to_save(final=True):  # another member may have written it since
            raise self._unsaved

    def _require_unspoiled(self) -> None:
        if self._state.is_spoiled:
            raise ElfError(f"{SPOILED}, so its weights are not final")

    def _close(self) -> None:
        self.over = True
        self._participant.end_deadline()
        self._leave_handler.defer_signals(False)
        self._progress.close()


def _caught(place: str | None) -> ElfError:
    return ElfError(
        f"an exception left this worker's loop at {place}, and was caught inside the `with` block. That counts as a "
        "crash, and its weights are not final. To end the job for all, use `break` after the inner loop"
    )


def _summary(error: Exception) -> str:
    """Its first and last lines. An error from a loader process has a traceback between them."""
    first, *others = f"{type(error).__name__}: {error}".strip().splitlines()
    return " ... ".join(line[:_LINE_CHARS] for line in [first, *others[-1:]])
