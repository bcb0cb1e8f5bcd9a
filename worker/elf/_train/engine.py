"""The step engine: what a training loop calls, whether it is the user's two `for` loops or a framework's.

while step := engine.begin_step():
    step.start()
    while True:
        while (part := engine.next_part()) is not NO_PART:
            engine.attempt_in(step).backward(...)
        if engine.commit():
            break
    optimizer.step()
    engine.end_step()
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from structlog.typing import FilteringBoundLogger

from elf._base.seeding import derive_seed, seed_generators
from elf._base.signals import LeaveHandler
from elf._client.participant import Participant, PhaseIsOver, Round
from elf._comm.group import Group
from elf._protocol.member import Outcome, Position
from elf._state.manager import StateManager
from elf._sync.attempt import Attempt
from elf._sync.compile_overlap import split_compiled_graphs
from elf._sync.context import StepContext, StepResult
from elf._sync.gather import Workload
from elf._sync.lost import until_lost
from elf._train.advice import Advice
from elf._train.agreement import Agreement
from elf._train.config import LoopConfig
from elf._train.ending import Ending
from elf._train.progress import ProgressReporter
from elf._train.record import Stage, StepRecord
from elf._train.rounds import Rounds
from elf._train.step_times import KeptWork
from elf_proto._errors import CollectiveError, Evicted, UsageError

NO_PART: Final = object()  # None is a part, if that is what the user's collate_fn returns


class NoStepLeft(BaseException):
    """Leaves the `with` block from inside an inner loop, when there is no step left that could be committed."""


@dataclass
class _Work:
    """An attempt, and how far this member is through its parts."""

    attempt: Attempt
    parts: Iterator[tuple[int, range]]
    in_part: bool = False


class StepEngine:
    """For the phase that `state` is in. `earlier` is the engine of the one before."""

    def __init__(
        self,
        participant: Participant,
        context: StepContext,
        state: StateManager,
        leave_handler: LeaveHandler,
        progress: ProgressReporter,
        agreement: Agreement,
        config: LoopConfig,
        log: FilteringBoundLogger,
        earlier: "StepEngine | None" = None,
    ) -> None:
        self._participant, self._context, self._state = participant, context, state
        self.phase, self._source = state.phase, state.phase.source
        self._leave_handler, self._progress, self._config, self._log = leave_handler, progress, config, log
        earlier_rounds = earlier._rounds if earlier else None  # noqa: SLF001
        self._rounds: Rounds = Rounds(participant, state, agreement, config, log, earlier_rounds)
        self._ending = Ending(participant, self._rounds, context, state, leave_handler, progress, log)
        self.advice = Advice(
            state.training, participant, log, micro_batches=context.micro_batches, portable=state.portable
        )
        self._kept_work = KeptWork(progress.report_kept_work)
        self._model_scans = state.training.structure.scans
        self._steps_done = 0
        self._checkpoint_due: int | None = None
        self._position_before = 0  # the source's, at the start of this step
        self._round_is_spent = False  # on work before the inner loop
        self._step: StepRecord | None = None
        self._work: _Work | None = None
        self._peeked: dict[tuple[int, range], Any] = {}  # a part, by its step and its places in the batch
        self._times_restored = self._members_lost = 0  # at the start of this step, and during it

    @property
    def ended(self) -> bool:
        return self._ending.over

    @property
    def stage(self) -> Stage | None:
        """Of the step that is under way, if there is one."""
        return self._step.stage if self._step and not (self.ended or self._ending.phase_is_over) else None

    @property
    def round(self) -> Round | None:
        """The newest."""
        return self._rounds.newest

    @property
    def is_leader(self) -> bool:
        if self.ended:
            return self._participant.is_leader
        return self.round is not None and self.round.rank == 0 and self._participant.outcome is not Outcome.EVICTED

    @property
    def _is_in_leading_replica(self) -> bool:
        return self.round is not None and self.round.rank < self.round.group.replica_size

    # From step to step

    def begin_step(self) -> StepRecord | None:
        """None at the phase's end, or after the user's own `leave()`. Any other ending raises."""
        if not self._begin_round():
            self.advice.on_end()
            return None
        if self._steps_done.bit_count() == 1:
            self._state.check_savable()
        # Only after the barrier: a comparison there, or the end of the job at this step, may have mended the weights.
        if self._checkpoint_due == self._source.step and self._is_in_leading_replica and self._participant.check_gpu():
            self._state.save_in_background()
        self._state.begin_step()
        self._step, self._position_before = StepRecord(self._source.batch()), self._source.step
        self.seed("before", self._step.batch.step)
        self._times_restored, self._members_lost = self._state.times_restored, 0
        self._kept_work.begin()
        return self._step

    def end_step(self) -> None:
        """The user's update is done."""
        assert self._step
        self._step.require_committed()
        self._step = None
        self._leave_handler.take_back_from_pdb()
        if not self._state.is_spoiled:
            self._state.confirm()
        self._steps_done += 1
        if self._steps_done.bit_count() == 1:  # state grows, an optimizer's in its first step
            self._state.check_portable()
        if (every := self._config.checkpoint_every) and self._source.step // every > self._position_before // every:
            self._checkpoint_due = self._source.step  # past the multiple, if that was skipped

    def _begin_round(self) -> bool:
        inside, is_member = self._step.batch.step if self._step else None, True
        try:
            if self._await_round(inside):
                return True
        except PhaseIsOver:
            is_member = False
        if is_member and not self._rounds.phase_is_over:
            self._ending.conclude(alone=self._alone)
        elif inside is not None:
            raise Evicted(
                f"the job has ended phase {self.phase.number} while this worker was in the inner loop of step "
                f"{inside}, from where its script cannot follow: start it again"
            )
        elif is_member:
            self._ending.end_phase()
        else:
            self._ending.pass_phase()
        return False

    def _await_round(self, inside: int | None) -> bool:
        participant, rounds, state = self._participant, self._rounds, self._state
        while not rounds.begin_step(inside):
            if rounds.phase_is_over or participant.outcome or not (state.is_at_end or participant.must_finish):
                return False
            if self.phase.final or participant.must_finish:
                self._ending.finish()
            else:
                rounds.end_phase(by_break=False)
            # Or else the job has gone on without this worker, or its repair has failed.
            if rounds.phase_is_over or participant.outcome not in (None, Outcome.EVICTED):
                return False
        return True

    # Through the attempts at one step

    def next_part(self) -> Any:
        """This member's next part of the batch, or `NO_PART` when it is time to `commit`."""
        assert self._step
        self._kept_work.end()
        if self._round_is_spent:
            self._round_is_spent = False
            if not self._rounds.renew(is_inside=True):
                self._begin_again(self._step)
        assert self.round
        work = self._work = self._work or self._begin_attempt(self._step, self.round.group)
        if work.in_part:
            self.leave_part()
            work.attempt.end_part()
        if self.round.group.error or (upcoming := next(work.parts, None)) is None:
            return NO_PART
        try:
            self._participant.meet_siblings(self.round.group, "a part")
        except CollectiveError:
            return NO_PART
        number, places = upcoming
        self._participant.note_progress()
        self._leave_handler.allow_interrupts(True)
        part = self._load(number, places)
        self._peeked.clear()
        work.attempt.begin_part()
        self.seed("forward", self._step.batch.step, places.start)
        split_compiled_graphs(self._config.split_compiled_graphs)
        work.in_part = True
        return part

    def peek(self, step: StepRecord) -> Any:
        """The part that `next_part` will give first if the members stay the same. None if there is none."""
        if step is not self._step or self.stage is not Stage.NEW:
            raise UsageError("step.peek() belongs before the inner loop")
        share = self._rounds.balancer.share(step.batch.size)
        if not (parts := [*share.parts, *share.fillers]):
            return None
        self._peeked = {(step.batch.step, parts[0]): (part := self._load(0, parts[0]))}
        return part

    def _load(self, number: int, places: range) -> Any:
        assert self._step and self.round
        if (key := (self._step.batch.step, places)) in self._peeked:
            return self._peeked[key]
        return self._rounds.times.on_data(self.round.group, self._source.load, self._rounds.balancer, number, places)

    def attempt_in(self, step: StepRecord) -> Attempt | None:
        """What takes the losses and sums, while the user's code has a part of that step."""
        return self._work.attempt if self._work and self._work.in_part and step is self._step else None

    def leave_part(self) -> None:
        """`next_part` does this itself. Call it when the user's code leaves the inner loop in any other way."""
        self._leave_handler.allow_interrupts(False)
        split_compiled_graphs(False)
        if self._work:
            self._work.in_part = False
            self._work.attempt.leave_part()

    def commit(self) -> bool:
        """Sums the members' results and holds the ballot. If false, `next_part` goes on with a new attempt."""
        step, round_, work, self._work = self._step, self.round, self._work, None
        assert step and round_ and work
        rates = self._state.training.learning_rates()
        if result := self._reduce_and_vote(step, round_, work.attempt, rates):
            self._apply(step, round_, result, rates)
            return True
        self._context.drop()
        self._progress.report_dropped_step()
        if self._begin_again(step) and self.round and self.round.group.size < round_.group.size:
            self._members_lost += 1
            if self._members_lost > 1 or self._alone:
                self._suspect(step)
        return False

    def _begin_again(self, step: StepRecord) -> bool:
        """False if this worker was evicted, and has come back at another step."""
        if not self._begin_round():
            raise NoStepLeft
        index, self._position_before = step.batch.step, self._source.step
        step.move_to(self._source.batch())
        return step.batch.step == index

    def _begin_attempt(self, step: StepRecord, group: Group) -> _Work:
        self._state.follow_changes()
        if (scans := self._state.training.structure.scans) != self._model_scans:
            self._model_scans = scans
            self._context.on_model_changed()
        self.advice.on_attempt()
        share = self._rounds.balancer.share(step.batch.size)
        offset, sizes = share.parts[0].start if share.parts else 0, [len(part) for part in share.parts]
        workload = Workload(step.batch.size, offset, sizes, share.first, share.total)
        attempt = Attempt(self._context, group, workload, self._state.sample_weight, len(share.fillers))
        return _Work(attempt, enumerate([*share.parts, *share.fillers]))

    def _reduce_and_vote(
        self, step: StepRecord, round_: Round, attempt: Attempt, rates: list[float]
    ) -> StepResult | None:
        source, state, group = self._source, self._state, round_.group
        with until_lost(group):
            attempt.start_reduce()
            if group.device.type == "cuda" and group.size > 1:
                # While the GPU finishes the backward pass.
                self._rounds.times.on_data(group, source.prefetch, self._rounds.balancer)
            # What the user's code set before the inner loop, such as a learning rate, was lost in a restore.
            restored = state.times_restored != self._times_restored
            result = attempt.finish_reduce(state.training.hyperparameters, rates, wants_hyperparameters=restored)
            if self._participant.commit(round_, Position(*source.position_after())):
                return result
        return None

    def _apply(self, step: StepRecord, round_: Round, result: StepResult, rates: list[float]) -> None:
        self._state.commit(result)
        self._context.commit(result)
        step.commit(result.metrics)
        self.advice.on_commit(step.batch.step, round_, result, rates)
        self.seed("after", step.batch.step)
        self._rounds.balancer.record(result.compute_seconds)
        self._progress.report(self._source, step.batch.size, round_, result, self._rounds.times)
        if round_.group.size > 1 or round_.group.device.type == "cpu" or result.metrics.is_read:
            self.advice.on_loss(step.batch.step, round_, result.metrics.loss)  # never at the cost of a wait for the GPU

    def _suspect(self, step: StepRecord) -> None:
        """A sample that kills a process outright would kill the survivors next, with no chance to save or say."""
        if self.is_leader:
            where = {"step": step.batch.step, "indices" if step.batch.indices else "batch": step.batch.describe()}
            self._log.warning("retrying a step that has cost workers", **where)
        if self._is_in_leading_replica:
            self._ending.save_if_possible()

    # Between steps

    def run_together(self, work: Callable[[Group], None]) -> bool:
        """Repeats `work` until it is committed. False if this worker is no longer a member of a running job."""
        self._round_is_spent = self.stage is Stage.NEW
        self._kept_work.end()
        timed = partial(self._kept_work.run, work)
        is_done = not self.ended and self._rounds.repeat(timed, before_inner_loop=self._round_is_spent)
        if self._round_is_spent:
            self._kept_work.begin()
        return is_done

    def note_progress_alone(self) -> None:
        """In work for which `run_together` was false."""
        self._participant.note_progress()
        if not self.ended:
            self._rounds.keep_others_waiting()

    def seed(self, purpose: str, *place: int) -> None:
        seed_generators(derive_seed(self._config.seed, purpose, *place), self._state.training.device)

    # Endings other than the last step

    def on_loop_left(self, *, raised: bool) -> None:
        """`stop`, `on_next_step` or `require_next_phase` follows."""
        compare = not raised and self.stage in (Stage.NEW, Stage.COMMITTED)
        self._ending.on_loop_left(compare=compare, alone=self._alone)

    def require_next_phase(self, exception_at: str | None) -> None:
        """Raises unless this phase has ended in such a way that the script may go on."""
        self._ending.require_next_phase(self._step, exception_at)

    def on_next_step(self) -> None:
        self._ending.on_next_step()

    @property
    def left_loop_alone(self) -> bool:
        return self._ending.others_go_on

    def stop(self, exception_at: str | None = None) -> None:
        """The user has left the loop, which ends the job for all. By a caught exception, all must have left it."""
        if not self.ended:
            self.advice.on_end()
        self._ending.stop_at(self._step, exception_at)

    def require_result(self) -> None:
        """Raises if the job has finished without its final checkpoint."""
        self._ending.require_result()

    def abandon(self, error: BaseException | None) -> None:
        """Leaves the job to the others, unless it has ended."""
        self._ending.abandon(error, self._step, alone=self._alone)

    @property
    def _alone(self) -> bool:
        return self.round is not None and self.round.group.replicas == 1
