"""Work that the leader does for all members. If it dies, the next one does it."""

import functools
from collections.abc import Callable
from typing import Any

from elf._base.fsdp import Sharding
from elf._client.participant import Participant
from elf._comm.group import Group
from elf._comm.transfer import broadcast_value
from elf._train.engine import StepEngine


def run_on_leader(
    work: Callable[[], Any],
    call: str,
    engine: StepEngine,
    participant: Participant,
    sharding: Sharding | None,
    *,
    shares_result: bool,
) -> Any:
    """All processes of the leader's replica run it. With no round to be had, only they get a result."""
    once, result = functools.cache(work), None  # another member's failure repeats the round, and not the work

    def run_and_share(group: Group) -> None:
        nonlocal result
        group.exchange(call)
        if group.rank < group.replica_size:
            participant.meet_siblings(group, call)
            result = once()
        if shares_result:
            result = broadcast_value(group, result, 0, f"the result of {call}")

    if engine.run_together(run_and_share):
        return result
    # With no outcome yet, another member has broken out of its loop, and any member may turn out to lead.
    may_lead = participant.is_leader or not participant.outcome
    return once() if (sharding.exchange(may_lead)[0] if sharding else may_lead) else None
