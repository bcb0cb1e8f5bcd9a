"""How a worker's loop ends: the job finishes, the user breaks out, the worker leaves, or its code raises.

Code after the loop must never take half-trained weights for final ones, so the loop ends quietly only if the job has
finished or the user called `leave()`. Every other ending raises.
"""

from elf._base.signals import Signals
from elf._client.session import Session
from elf._state.manager import Keeper
from elf._sync.attempt import Workbench
from elf._train.progress import Reporter
from elf._train.step import Stage, Step
from elf_proto._errors import CheckpointError, Evicted, JobFailed

_LINE_CHARS = 150  # leaves room for the indices in what the controller is told
_NOT_FINAL = "the job went on without this worker, so its `break` did not end the job and its weights are not final"


class Ending:
    def __init__(
        self, session: Session, bench: Workbench, keeper: Keeper, signals: Signals, reporter: Reporter
    ) -> None:
        self._session, self._bench, self._keeper = session, bench, keeper
        self._signals, self._reporter = signals, reporter
        self.over = False
        self.left_by_choice = False

    def finish(self) -> None:
        """Saves the final state and ends the job for all, unless it has gone on without this worker."""
        self.save_if_possible(final=True)
        self._session.finish()

    def conclude(self, *, trained: bool, alone: bool) -> None:
        """There is no next step for this worker. `trained` says that it has the state of the plan's end."""
        session = self._session
        if session.member.finished or trained:
            self._close()
        elif session.came_too_late:
            self._close()
            session.log.info("nothing to do", reason="the job has already finished")
            raise SystemExit(0)
        else:
            self.abandon(None, None, alone=alone)
            if self._signals.received or not self.left_by_choice:
                raise self._signals.exit()

    def break_out(self, step: Step | None) -> None:
        """The user has left the loop at `step`, which ends the job for all."""
        if self.over:
            return
        if step:
            if step._stage is Stage.RUNNING:
                step._refuse_unfinished()
            self._keeper.whole = True
            self.finish()
        self._close()
        if step and not self._session.member.finished:
            raise self._signals.exit() if self._session.leaving else Evicted(_NOT_FINAL)

    def abandon(self, error: BaseException | None, step: Step | None, *, alone: bool) -> None:
        """Leaves a job that is not finished, with a checkpoint unless the others are known to have the state."""
        if self.over:
            return
        session, crash = self._session, None
        if isinstance(error, Exception):
            crash = _summary(error)
            if step and step._stage is Stage.RUNNING:
                error.add_note(f"elf: this was in step {step.index}, whose dataset indices are {step._shown_indices()}")
                crash += f" (in step {step.index}, with the indices {step._shown_indices()})"
        # A failing GPU often shows first as an exception, which is then not the step's fault.
        worth_saving = session.check_gpu() and not session.released
        if worth_saving and alone:
            self.save_if_possible()  # first, so that whoever takes over finds it
        session.quit(None if isinstance(error, JobFailed) else crash)
        if worth_saving:
            self.save_if_possible()
        self._close()

    def save_if_possible(self, *, final: bool = False) -> None:
        try:
            self._bench.drop()
            self._keeper.ensure_saved()
        except (CheckpointError, RuntimeError) as error:  # the latter from a GPU that has failed
            self._session.log.error("the final checkpoint failed" if final else "checkpoint failed", reason=str(error))

    def _close(self) -> None:
        self.over, self._signals.deferring = True, False
        self._reporter.close()


def _summary(error: Exception) -> str:
    """Its first and last lines. An error from a loader process has a traceback between them."""
    first, *others = f"{type(error).__name__}: {error}".strip().splitlines()
    return " ... ".join(line[:_LINE_CHARS] for line in [first, *others[-1:]])
