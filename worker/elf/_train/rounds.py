"""Gets the members ready for a round: joiners have the state, all are at one step, and the batch is divided.

It also holds a phase's last round, in which they compare their weights. A member whose loop has ended asks for that,
and the others take part when they reach the next barrier or their own end.
"""

import json
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from structlog.typing import FilteringBoundLogger

from elf._client.participant import Participant, Round
from elf._comm.group import ENDED, RAISED, Group, LoopEnded
from elf._data.shares import LoadBalancer, siblings
from elf._protocol.member import Outcome, Position
from elf._state.drift import DriftCheck, differ
from elf._state.manager import StateManager
from elf._sync.lost import CALL_ALIKE, until_lost
from elf._train.agreement import Agreement
from elf._train.config import LoopConfig
from elf._train.step_times import StepTimes
from elf_proto._errors import CollectiveError, Refused, UsageError

SPOILED = "a repair of this worker's state has failed"

_BARRIER = struct.Struct("<dq")  # a member's pace, and a digest of its weights
_BARRIER_CALL = "step "
_BROKE, _TOO_LATE = b"broke", b"too late"  # what a member may say at the end of a phase


class _Standing(IntEnum):
    """An evicted worker comes back inside its inner loop, so the user's code before that has run for another step."""

    SOUND = 0
    BEHIND = 1  # in that step: it gets no share
    STALE = 2  # afterwards: its update may have gone wrong, so it gets the state again


class _News(NamedTuple):
    """The rest of what a member says at a barrier, as JSON. In a steady step it is left out."""

    standing: int = _Standing.SOUND
    has_begun: bool = False  # the user's code for this step, which may have swapped other weights in
    is_inside: bool = False  # its inner loop
    marks: list[int] = [0, 0, 0]  # noqa: RUF012


class Rounds:
    """For one phase. `earlier` is that of the phase before."""

    def __init__(
        self,
        participant: Participant,
        state: StateManager,
        agreement: Agreement,
        config: LoopConfig,
        log: FilteringBoundLogger,
        earlier: "Rounds | None",
    ) -> None:
        self._participant, self._state, self._config, self._log = participant, state, config, log
        self._phase, self._source, self._agreement = state.phase, state.phase.source, agreement
        self._drift = DriftCheck(state.training, participant.alert, state.distrust, log)
        self.newest: Round | None = earlier.newest if earlier else None
        self.times = StepTimes()
        self.phase_is_over = False  # by the members' vote; never of the last
        self.balancer: LoadBalancer  # this step's, which as a rule is the generation's
        self._generations_balancer: LoadBalancer
        self._group: Group | None = None  # that generation's
        self._barriers = 0  # in it
        self._standing: _Standing = earlier._standing if earlier else _Standing.SOUND  # noqa: SLF001
        self._others_are_inside = False  # in this step

    def begin_step(self, inside: int | None) -> Round | None:
        """A round in which every member has the state and is about to train on it. None if there will be none.

        `inside` is the step whose inner loop this worker is in, if this is a retry.
        """
        participant, state = self._participant, self._state
        self._others_are_inside = False
        while not (state.is_at_end and participant.is_holder and participant.outcome is not Outcome.EVICTED):
            if self.phase_is_over or (round_ := self._begin(training=True)) is None:
                break
            group = round_.group
            if not round_.has_joiners or group.rank < group.holders:
                if state.is_spoiled:
                    participant.start_over(SPOILED)
                    continue
                state.confirm()
            with until_lost(group):
                if round_.has_joiners:
                    state.transfer(group, self._drift.senders(group, group.holders))
                    participant.commit(round_)
                elif not self._source.exhausted:
                    self._update_standing(inside)
                    if self._barrier(round_, has_begun=inside is not None, is_inside=inside is not None):
                        participant.meet_siblings(group, "a step")
                        return round_
        return None

    def renew(self, *, is_inside: bool) -> Round | None:
        """A further round in a step that has begun. Nobody joins in it, since the user's code has run in part."""
        while not (self.phase_is_over or self._state.is_spoiled) and (round_ := self._begin(training=False)):
            with until_lost(round_.group):
                # A failure may have kept some from passing the barrier, so each generation holds it again.
                if self._barriers or self._barrier(round_, has_begun=True, is_inside=is_inside):
                    return round_
        return None

    def repeat(self, work: Callable[[Group], None], *, before_inner_loop: bool) -> bool:
        """Runs `work` until it is committed. False if the job has ended, or this membership has.

        Also if a member will not come, because it has come back from an eviction inside its inner loop.
        """
        while not (before_inner_loop and self._others_are_inside):
            if not (round_ := self.renew(is_inside=False) if before_inner_loop else self._begin(training=False)):
                break
            if before_inner_loop and self._others_are_inside:
                if round_.group.replica_size > 1:  # no replica comes back from an eviction
                    raise UsageError(f"another member is in the inner loop already. {CALL_ALIKE}")
                break
            with until_lost(round_.group):
                try:
                    work(round_.group)
                except LoopEnded as mismatch:
                    if ENDED in mismatch.calls:
                        self._require_siblings_alike(round_.group, mismatch.calls)
                        return False
                    raise
                if self._participant.commit(round_):
                    return True
        return False

    def _require_siblings_alike(self, group: Group, calls: Sequence[str]) -> None:
        if any(calls[rank] == ENDED for rank in siblings(group.rank, group.replica_size)):
            raise UsageError("another process of this replica has left the loop: `break` on all of them alike")
        self._participant.meet_siblings(group, "work by itself")

    def compare_final_weights(self, *, raised: bool) -> bool:
        """This member has left its loop. Returns whether all have, and in the same way: by an exception, or not."""
        participant = self._participant
        if self.newest and (self.newest.group.size == 1 or self.newest.group.version == 1):
            return True
        while not self._state.is_spoiled and participant.outcome is not Outcome.FINISHED:
            if (round_ := self._begin(training=False)) is None:
                break
            group, together = round_.group, True
            if group.size == 1:
                return not raised
            with until_lost(group):
                try:
                    group.exchange(RAISED if raised else ENDED)
                except LoopEnded as mismatch:
                    if raised:
                        return False
                    if not self._all_can_compare(mismatch):
                        continue
                    together = False
                if self._repair_final_weights(round_):
                    return together
        return participant.outcome is Outcome.EVICTED and not raised

    def end_phase(self, *, by_break: bool) -> None:
        """This member has left the loop of a phase that is not the last. `phase_is_over` says whether all agree."""
        self._state.check_structure()
        while not (self.phase_is_over or self._state.is_spoiled) and (round_ := self._begin(training=False)):
            with until_lost(round_.group):
                try:
                    round_.group.exchange(ENDED)
                except LoopEnded as mismatch:
                    if not self._all_can_compare(mismatch):
                        continue
                if not self._vote_on_end_of_phase(round_, _BROKE if by_break else b""):
                    self._state.distrust()  # or its checkpoint would say that the phase had ended here
                    return

    def _vote_on_end_of_phase(self, round_: Round, own: bytes) -> bool:
        """False if it is too late, since a member has begun the next step."""
        group = round_.group
        if _TOO_LATE in (answers := group.exchange("the end of a phase", own)):
            return False
        if senders := self._drift.senders(group, group.size):
            self._state.transfer(group, senders)
        if 0 < len(broke := [rank for rank, answer in enumerate(answers) if answer == _BROKE]) < group.size:
            # The others have run the lines behind the `break`, which one process would not have.
            checksums = group.exchange("a checksum of the state", b"%d" % self._state.training.checksum())
            first = siblings(broke[0], group.replica_size)
            counterparts = {rank: first[rank % group.replica_size] for rank in range(group.size)}
            if senders := {rank: other for rank, other in counterparts.items() if checksums[rank] != checksums[other]}:
                self._state.transfer(group, senders)
        self.phase_is_over = self._participant.commit(round_)
        return True

    def keep_others_waiting(self) -> None:
        """Renews the deadline of a member that waits to compare, while the rest do work that `repeat` has given up."""
        if self.newest and not (self._participant.outcome or self._others_are_inside or self.phase_is_over):
            with suppress(CollectiveError):
                self.newest.group.exchange("work that each member does by itself")

    def _all_can_compare(self, mismatch: LoopEnded) -> bool:
        """A member that is in an evaluation, say, may have other weights swapped in. It will come later."""
        return all(call == ENDED or call.startswith(_BARRIER_CALL) for call in mismatch.calls)

    def _repair_final_weights(self, round_: Round) -> bool:
        if senders := self._drift.senders(round_.group, round_.group.size):
            self._state.transfer(round_.group, senders)
            return self._participant.commit(round_)  # or a finish could cut the transfer short
        self._participant.meet_siblings(round_.group, "the end")
        return True

    def _begin(self, *, training: bool) -> Round | None:
        if round_ := self._participant.begin(training=training):
            if round_.group is not self._group:
                micro_batch_size, balance = self._config.micro_batch_size, self._config.balance
                self._generations_balancer = LoadBalancer(
                    round_.rank,
                    range(round_.world_size),
                    micro_batch_size,
                    balance=balance,
                    replica_size=round_.group.replica_size,
                )
                self._group, self._barriers = round_.group, 0
            self.newest = round_
        return round_

    def _update_standing(self, inside: int | None) -> None:
        if inside is None and self._standing:
            self._standing = _Standing.STALE
        elif inside is not None and inside != self._source.upcoming().step:
            self._standing = _Standing.BEHIND

    def _barrier(self, round_: Round, *, has_begun: bool, is_inside: bool) -> bool:
        """Before the user's code sees a step. If true, it is certain that no member ended the job at the last."""
        group, batch, self.balancer = round_.group, self._source.upcoming(), self._generations_balancer
        if self._state.sample_weight is not None:
            self._agreement.forget_model()
        if group.size == 1 or group.version == 1:
            self._go_on_unaided()
        if group.size == 1:
            self._barriers += 1
            return self._prepare_batch(round_)
        digest = self._drift.digest(group) if self._is_comparison_due(group) else 0
        own = _News(self._standing, has_begun, is_inside, self._agreement.marks(batch, in_full=not self._barriers))
        payload = _BARRIER.pack(self.balancer.pace(), digest)
        if group.version > 1 and own != _News():
            payload += json.dumps(own).encode()
        try:
            answers = group.exchange(
                f"{_BARRIER_CALL}{self._source.step if group.version > 1 else batch.step}", payload
            )
        except LoopEnded as mismatch:
            if self._all_can_compare(mismatch) and self._phase.final:
                self._repair_final_weights(round_)
            elif self._all_can_compare(mismatch):
                self._vote_on_end_of_phase(round_, _TOO_LATE if has_begun and not self._standing else b"")
            return False
        news = []
        if any(len(answer) > _BARRIER.size for answer in answers):
            news = [_News(*json.loads(answer[_BARRIER.size :] or b"[]")) for answer in answers]
            if not self._hear(group, news):
                return False
        self._barriers += 1
        paces, digests = zip(*map(_BARRIER.unpack_from, answers), strict=True)
        if differ(digests, group) and not any(each.has_begun for each in news):
            self._state.transfer(group, self._drift.senders_after_difference(group, group.size))
        if self._generations_balancer.rebalance(paces, batch.size):
            samples = sum(map(len, self.balancer.share(batch.size).parts))
            self._log.info("new share", reason="the members' speeds differ", samples=samples)
        return self._prepare_batch(round_)

    def _prepare_batch(self, round_: Round) -> bool:
        source = self._source
        if self.times.on_data(round_.group, source.prepare, round_.group, self.balancer):
            return True
        if self._participant.commit(round_, Position(*source.position_after())):
            source.advance()
        return False

    def _hear(self, group: Group, news: list[_News]) -> bool:
        """False if the barrier has to be held again."""
        if objections := self._agreement.objections(group, self._source.upcoming(), [each.marks for each in news]):
            if reason := objections.get(group.rank):
                self._state.distrust()
                self._participant.quit(reason := f"this worker differs from the other members: {reason}")
                raise Refused(reason)
            return False
        standings = [each.standing for each in news]
        if any(standings) and not self._help_returners(group, standings):
            return False
        self._others_are_inside |= any(each.is_inside for each in news)
        return True

    def _help_returners(self, group: Group, standings: list[int]) -> bool:
        """False if the barrier has to be held again."""
        sound = [rank for rank, standing in enumerate(standings) if not standing]
        if not sound:
            self._go_on_unaided()
        elif stale := [rank for rank, standing in enumerate(standings) if standing == _Standing.STALE]:
            self._state.transfer(group, {rank: sound[rank % len(sound)] for rank in stale})
            self._standing = _Standing.SOUND if group.rank in stale else self._standing
            return False
        else:
            self.balancer = LoadBalancer(group.rank, sound, self._config.micro_batch_size, balance=False)
        return True

    def _go_on_unaided(self) -> None:
        if self._standing:
            self._standing = _Standing.SOUND
            advice = "that step is wrong if it depends on what your code sets before the inner loop"
            self._log.warning("came back in another step than it left, and no member can stand in", advice=advice)

    def _is_comparison_due(self, group: Group) -> bool:
        """Also after a generation's first step, which shows at once what a joiner's script does otherwise."""
        every = self._config.drift_every
        if self._phase.number and self._state.sample_weight is None:  # after the code between two phases
            return True
        return every is not None and (self._source.step % every == 0 or (self._barriers == 1 and group.version > 1))
