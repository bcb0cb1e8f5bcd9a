"""What a failed job's events say about starting it again."""

import itertools
from collections.abc import Sequence

from elf_proto import elf_pb2 as pb


def is_for_good(events: Sequence[pb.Event]) -> bool:
    """After a hang, say, the next worker resumes it if there is a checkpoint, and is turned away if not."""
    causes = [event.cause for event in events if event.kind == "stop" or event.cause == "job_failed"]
    return bool(causes) and causes[-1] in ("crash_loop", "no_state", "job_failed")


def holder_may_return(events: Sequence[pb.Event]) -> bool:
    """Whether it lacks only its state, and the last worker to have that was not seen to end."""
    stops = [event.cause for event in events if event.kind == "stop"]
    losses = [before.cause for before, event in itertools.pairwise(events) if event.kind == "interruption"]
    return stops[-1:] == ["no_state"] and bool(losses) and losses[-1] in ("disconnected", "lease_expired")
