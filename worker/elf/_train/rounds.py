"""Gets the members ready for a round: joiners have the state, all are at one step, and the batch is divided."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from structlog.typing import FilteringBoundLogger

from elf._client.participant import Participant, Round
from elf._comm.group import CallMismatch, Group
from elf._data.shares import LoadBalancer
from elf._data.source import BatchSource
from elf._protocol.member import Outcome
from elf._state import drift
from elf._state.manager import StateManager
from elf._train.config import LoopConfig
from elf_proto._errors import CollectiveError, Evicted, UsageError

_BARRIER = struct.Struct("<dq")  # a member's pace, and a digest of its weights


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
        self.newest: Round | None = None
        self.balancer: LoadBalancer  # the newest round's generation has its own

    def begin_step(self) -> Round | None:
        """A round in which every member has the state and is about to train on it. None if there will be none."""
        participant, state = self._participant, self._state
        while not (state.is_final and participant.is_holder and participant.outcome is not Outcome.EVICTED):
            round_ = self._begin(training=True)
            if round_ is None:
                break
            group = round_.group
            if not round_.has_joiners or group.rank < group.holders:
                state.confirm()
            with until_lost():
                if round_.has_joiners:
                    state.transfer(group, group.state_senders)
                    participant.commit(round_)
                elif not self._source.exhausted:
                    self._barrier(group)
                    return round_
        return None

    def repeat(self, work: Callable[[Group], None]) -> bool:
        """Between steps: runs `work` until it is committed. False if this worker is no longer a member."""
        while round_ := self._begin(training=False):
            with until_lost():
                work(round_.group)
                if self._participant.commit(round_):
                    return True
        return False

    def _begin(self, *, training: bool) -> Round | None:
        if round_ := self._participant.begin(training=training):
            if self.newest is None or round_.group is not self.newest.group:
                micro_batch_size, balance = self._config.micro_batch_size, self._config.balance
                self.balancer = LoadBalancer(round_.rank, round_.world_size, micro_batch_size, balance=balance)
            self.newest = round_
        return round_

    def _barrier(self, group: Group) -> None:
        """Before the user's code sees a step: after this it is certain that no member ended the job at the last."""
        if group.size == 1:
            return
        step, batch_size, every = self._source.step, self._source.batch_size, self._config.drift_every
        digest = drift.digest(self._state) if every and step % every == 0 else 0
        answers = group.exchange(f"step {step}", _BARRIER.pack(self.balancer.pace(), digest))
        paces, digests = zip(*map(_BARRIER.unpack, answers), strict=True)
        if len(set(digests)) > 1:
            drift.repair(group, self._state, self._log)
        if self.balancer.rebalance(paces, batch_size):
            samples = sum(map(len, self.balancer.share(batch_size).parts))
            self._log.info("new share", reason="the members' speeds differ", samples=samples)


@contextmanager
def until_lost() -> Iterator[None]:
    """Around a round's work. If the round is lost, the block just ends, and the caller begins another."""
    try:
        yield
    except CallMismatch as error:
        raise UsageError(
            f"{error}. Every member must call trainer.evaluate() and trainer.save() after the same steps: "
            "decide by step.index or step.loss, and put only what follows under `if trainer.is_leader`"
        ) from None
    except (CollectiveError, Evicted):
        pass
