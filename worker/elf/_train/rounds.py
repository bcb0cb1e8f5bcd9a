"""Gets the members ready for a round: joiners have the state, all are at one step, and the batch is divided.

It also holds the last round, in which they compare their final weights. A member whose loop has ended asks for that,
and the others take part when they reach the next barrier or their own end.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum

from structlog.typing import FilteringBoundLogger

from elf._client.participant import Participant, Round
from elf._comm.group import ENDED, RAISED, CallMismatch, Group, LoopEnded
from elf._data.shares import LoadBalancer
from elf._data.source import BatchSource
from elf._protocol.member import Outcome
from elf._state.drift import DriftCheck
from elf._state.manager import StateManager
from elf._train.config import LoopConfig
from elf_proto import elf_pb2 as pb
from elf_proto._errors import CollectiveError, Evicted, UsageError

SPOILED = "a repair of this worker's state has failed"

_BARRIER = struct.Struct("<dq")  # a member's pace, and a digest of its weights


class _Standing(IntEnum):
    """An evicted worker comes back inside its inner loop, so the user's code before that has run for another step."""

    SOUND = 0
    BEHIND = 1  # in that step: it gets no share
    STALE = 2  # afterwards: its update may have gone wrong, so it gets the state again


class Rounds:
    def __init__(
        self,
        participant: Participant,
        source: BatchSource,
        state: StateManager,
        config: LoopConfig,
        log: FilteringBoundLogger,
    ) -> None:
        self._participant, self._source, self._state, self._config, self._log = participant, source, state, config, log
        self._drift = DriftCheck(state.training, participant.alert, state.distrust, log)
        self.newest: Round | None = None
        self.balancer: LoadBalancer  # this step's, which as a rule is the generation's
        self._generations_balancer: LoadBalancer
        self._barriers = 0  # in that generation
        self._standing = _Standing.SOUND

    def begin_step(self, inside: int | None) -> Round | None:
        """A round in which every member has the state and is about to train on it. None if there will be none.

        `inside` is the step whose inner loop this worker is in, if this is a retry.
        """
        participant, state = self._participant, self._state
        while not (state.is_final and participant.is_holder and participant.outcome is not Outcome.EVICTED):
            round_ = self._begin(training=True)
            if round_ is None:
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
                    if self._barrier(round_):
                        return round_
        return None

    def repeat(self, work: Callable[[Group], None]) -> bool:
        """Between steps: runs `work` until it is committed. False if the job has ended, or this membership has."""
        while round_ := self._begin(training=False):
            with until_lost(round_.group):
                try:
                    work(round_.group)
                except LoopEnded as mismatch:
                    if ENDED in mismatch.calls:
                        return False
                    raise
                if self._participant.commit(round_):
                    return True
        return False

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

    def keep_others_waiting(self) -> None:
        """Renews the deadline of a member that waits to compare, while the rest do work that `repeat` has given up."""
        if self.newest and not self._participant.outcome:
            with suppress(CollectiveError):
                self.newest.group.exchange("work that each member does by itself")

    def _all_can_compare(self, mismatch: LoopEnded) -> bool:
        """A member that is in an evaluation, say, may have other weights swapped in. It will come later."""
        return set(mismatch.calls) <= {ENDED, self._barrier_call}

    def _repair_final_weights(self, round_: Round) -> bool:
        if senders := self._drift.senders(round_.group, round_.group.size):
            self._state.transfer(round_.group, senders)
            return self._participant.commit(round_)  # or a finish could cut the transfer short
        return True

    def _begin(self, *, training: bool) -> Round | None:
        if round_ := self._participant.begin(training=training):
            if self.newest is None or round_.group is not self.newest.group:
                micro_batch_size, balance = self._config.micro_batch_size, self._config.balance
                self._generations_balancer = LoadBalancer(
                    round_.rank, round_.world_size, micro_batch_size, balance=balance
                )
                self._barriers = 0
            self.newest = round_
        return round_

    @property
    def _barrier_call(self) -> str:
        return f"step {self._source.step}"

    def _update_standing(self, inside: int | None) -> None:
        if inside is None and self._standing:
            self._standing = _Standing.STALE
        elif inside is not None and inside != self._source.step:
            self._standing = _Standing.BEHIND

    def _barrier(self, round_: Round) -> bool:
        """Before the user's code sees a step. If true, it is certain that no member ended the job at the last."""
        group, batch_size, self.balancer = round_.group, self._source.batch_size, self._generations_balancer
        if group.size == 1 or group.version == 1:
            self._go_on_unaided()
        if group.size == 1:
            return True
        digest = self._drift.digest(group) if self._is_comparison_due(group) else 0
        standing = bytes([self._standing]) if self._standing else b""
        try:
            answers = group.exchange(self._barrier_call, _BARRIER.pack(self.balancer.pace(), digest) + standing)
        except LoopEnded as mismatch:
            if self._all_can_compare(mismatch):
                self._repair_final_weights(round_)
            return False
        standings = [int.from_bytes(answer[_BARRIER.size :]) for answer in answers]
        if any(standings) and not self._help_returners(group, standings):
            return False
        self._barriers += 1
        paces, digests = zip(*map(_BARRIER.unpack_from, answers), strict=True)
        if len(set(digests)) > 1:
            self._state.transfer(group, self._drift.senders_after_difference(group, group.size))
        if self._generations_balancer.rebalance(paces, batch_size):
            samples = sum(map(len, self.balancer.share(batch_size).parts))
            self._log.info("new share", reason="the members' speeds differ", samples=samples)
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
            place = sound.index(group.rank) if group.rank in sound else None
            self.balancer = LoadBalancer(place, len(sound), self._config.micro_batch_size, balance=False)
        return True

    def _go_on_unaided(self) -> None:
        if self._standing:
            self._standing = _Standing.SOUND
            advice = "that step is wrong if it depends on what your code sets before the inner loop"
            self._log.warning("came back in another step than it left, and no member can stand in", advice=advice)

    def _is_comparison_due(self, group: Group) -> bool:
        """Also after a generation's first step, which shows at once what a joiner's script does otherwise."""
        every = self._config.drift_every
        return every is not None and (self._source.step % every == 0 or (self._barriers == 1 and group.version > 1))


@contextmanager
def until_lost(group: Group) -> Iterator[None]:
    """Around a round's work. If the round is lost, the block just ends, and the caller begins another."""
    try:
        yield
    except CallMismatch as error:
        raise UsageError(
            f"{error}. Every member must call trainer.evaluate() and trainer.save() after the same steps: "
            "decide by step.index or step.loss, and put only what follows under `if trainer.is_leader`"
        ) from None
    except LoopEnded as error:
        with suppress(CollectiveError):  # this member may have begun collectives that can never end
            group.fail(str(error), pb.Failure.PEER)
    except (CollectiveError, Evicted):
        pass
