"""The two loops of a `Trainer`: from step to step, and through the attempts at one step until it is committed."""

import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from elf._base.seeding import derive, seed_generators
from elf._base.signals import Signals
from elf._client.session import Round, Session
from elf._comm.group import Group, Mismatch
from elf._data.indexed import Feed
from elf._data.schedule import Plan
from elf._data.shares import Shares
from elf._protocol.member import Position
from elf._state.manager import Keeper
from elf._sync.attempt import Attempt, Workbench
from elf._train.ending import Ending
from elf._train.progress import Reporter
from elf._train.step import Stage, Step
from elf_proto._errors import CollectiveError, Evicted, UsageError

_ROLL_CALL = struct.Struct("<dq")  # a member's pace, and a digest of its weights


class LoopOver(BaseException):
    """Leaves the `with` block from inside an inner loop, when there is no step left that could be committed."""


@dataclass(frozen=True)
class Habits:
    checkpoint_every: int | None
    drift_every: int | None
    balance: bool


class Loop:
    def __init__(
        self,
        session: Session,
        bench: Workbench,
        keeper: Keeper,
        plan: Plan,
        feed: Feed,
        signals: Signals,
        reporter: Reporter,
        ending: Ending,
        habits: Habits,
    ) -> None:
        self._session, self._bench, self._keeper, self._plan = session, bench, keeper, plan
        self._feed, self._signals, self._reporter, self._habits = feed, signals, reporter, habits
        self.ending = ending
        self.group: Group | None = None  # of the newest batch
        self.step: Step | None = None
        self.broken_out = False

    # From step to step

    def steps(self) -> Iterator[Step]:
        keeper = self._keeper
        while round_ := self._next_round() or self._end():
            step = self.step = Step(self._plan, keeper.cursor, functools.partial(self._parts, round_))
            self._seed("before", keeper.cursor.step)
            try:
                yield step
            except GeneratorExit:  # a `break`, or an exception: only the `with` block can tell which
                self.broken_out = True
                raise
            if step._stage is not Stage.COMMITTED:
                step._refuse_unfinished()
            self.step, keeper.whole = None, True
            every = self._habits.checkpoint_every
            due = every and keeper.cursor.step % every == 0 and not self._at_end()
            if due and self.leads and self._session.check_gpu():
                keeper.save_in_background()

    @property
    def leads(self) -> bool:
        if self.ending.over:
            return self._session.is_leader
        return self.group is not None and self.group.rank == 0 and not self._session.evicted

    @property
    def alone(self) -> bool:
        return self.group is not None and self.group.size == 1

    def _next_round(self) -> Round | None:
        """A batch in which every member has the state and is about to train on it. None if there will be none."""
        session, keeper = self._session, self._keeper
        while not (keeper.whole and session.member.holder and not session.evicted and self._at_end()):
            round_ = session.begin(training=True)
            if round_ is None:
                break
            group = self._enter(round_.group)
            try:
                if round_.has_joiners:
                    keeper.whole |= group.rank < group.holders
                    keeper.hand_over(group, {rank: rank % group.holders for rank in range(group.holders, group.size)})
                    session.commit(round_)
                    continue
                keeper.whole = True
                if not self._at_end():
                    self._call_roll(group)
                    return round_
            except Mismatch as error:
                raise _disagreement(error) from None
            except (CollectiveError, Evicted):
                continue
        return None

    def _end(self) -> Round | None:
        """There is no next step for this worker. Returns one after all if it turns out to have been evicted."""
        session, keeper = self._session, self._keeper
        while keeper.whole and self._at_end() and not session.member.over:
            self.ending.finish()
            if session.evicted and (round_ := self._next_round()):
                return round_
        self.ending.conclude(trained=keeper.whole and self._at_end(), alone=self.alone)
        return None

    def _at_end(self) -> bool:
        return self._plan.is_over(self._keeper.cursor)

    def _enter(self, group: Group) -> Group:
        if group is not self.group:
            self.group = group
            self._shares = Shares(group.rank, group.size, self._plan.micro_batch_size, balance=self._habits.balance)
        return group

    def _call_roll(self, group: Group) -> None:
        """Before a step is yielded: after this it is certain that no member has ended the job at the step before."""
        if group.size == 1:
            return
        keeper, every = self._keeper, self._habits.drift_every
        digest = hash(tuple(keeper.fingerprints())) if every and keeper.cursor.step % every == 0 else 0
        answers = group.exchange(f"step {keeper.cursor.step}", _ROLL_CALL.pack(self._shares.pace(), digest))
        paces, digests = zip(*map(_ROLL_CALL.unpack, answers), strict=True)
        if len(set(digests)) > 1:
            keeper.repair(group)
        if self._shares.compare(paces, self._plan.batch_size):
            samples = sum(map(len, self._shares.of(self._plan.batch_size).parts))
            self._session.log.info("new share", reason="the members' speeds differ", samples=samples)

    # Through the attempts at one step

    def _parts(self, round_: Round, step: Step) -> Iterator[Any]:
        keeper, signals = self._keeper, self._signals
        restored, losses = keeper.times_restored, 0
        while True:
            cursor = step._cursor = keeper.cursor
            group, size = round_.group, self._plan.size(cursor)
            share = self._shares.of(size)
            attempt = Attempt(self._bench, group, share, size)
            for place, part in enumerate(share.parts):
                if group.error:
                    break
                signals.interruptible = not self.ending.left_by_choice
                try:
                    batch = self._feed.load(cursor, self._shares, place, part)
                    attempt.begin_part()
                    self._seed("forward", cursor.step, part.start)
                    step._attempt = attempt
                    yield batch
                finally:
                    step._attempt, signals.interruptible = None, False
                del batch
                attempt.end_part()
            if self._settle(step, round_, attempt, wants_settings=keeper.times_restored != restored):
                return
            self._bench.drop()
            round_ = self._next_round() or self._end() or _leave_inner_loop()
            if round_.group.size < group.size and keeper.cursor == cursor:
                losses += 1
                if losses > 1 or round_.group.size == 1:
                    self._suspect_step(step)

    def _settle(self, step: Step, round_: Round, attempt: Attempt, *, wants_settings: bool) -> bool:
        """Sums the attempt's results and holds the ballot. If that commits the step, moves on to the next."""
        session, keeper, group = self._session, self._keeper, round_.group
        cursor, after = keeper.cursor, self._plan.after(keeper.cursor)
        try:
            attempt.start_sum()
            if group.device.type == "cuda" and group.size > 1 and after.epoch == cursor.epoch:
                self._feed.preload(after, self._shares)  # while the GPU finishes the backward pass
            tally = attempt.finish_sum(wants_settings=wants_settings)
            if not session.commit(round_, Position(after.step, after.samples)):
                return False
        except Mismatch as error:
            raise _disagreement(error) from None
        except (CollectiveError, Evicted):
            return False
        keeper.whole, keeper.cursor = False, after
        attempt.commit()
        step._stage, step._tally = Stage.COMMITTED, tally
        self._seed("after", cursor.step)
        self._shares.measured(attempt.seconds)
        meter = session.meter
        meter.samples, meter.batch_size = after.samples, self._plan.batch_size
        meter.computed(attempt.seconds)
        self._reporter.committed(after.step, tally, workers=group.size, leader=group.rank == 0)
        return True

    def _seed(self, purpose: str, *place: int) -> None:
        seed_generators(derive(self._plan.seed, purpose, *place), self._bench.replica.device)

    def _suspect_step(self, step: Step) -> None:
        """A sample that kills a process outright would kill the survivors next, with no chance to save or say."""
        if self.leads:
            where = {"step": step.index, "indices": step._shown_indices()}
            self._session.log.warning("retrying a step that has cost workers", **where)
            self.ending.save_if_possible()

    # After a step's inner loop

    def together(self, work: Callable[[Group], None]) -> bool:
        """Repeats `work` until it is committed. False if this worker is no longer a member of a running job."""
        while not self.ending.over and (round_ := self._session.begin(training=False)):
            try:
                work(self._enter(round_.group))
                if self._session.commit(round_):
                    return True
            except Mismatch as error:
                raise _disagreement(error) from None
            except (CollectiveError, Evicted):
                continue
        return False


def _leave_inner_loop() -> NoReturn:
    raise LoopOver


def _disagreement(error: Mismatch) -> UsageError:
    return UsageError(
        f"{error}. Every member must call trainer.evaluate() and trainer.save() after the same steps: "
        "decide by step.index or step.loss, and put only what follows under `if trainer.is_leader`"
    )
