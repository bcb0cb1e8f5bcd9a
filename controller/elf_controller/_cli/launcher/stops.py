"""What a failed job's events say about starting it again."""

from collections.abc import Sequence

from elf_proto import elf_pb2 as pb


def is_for_good(events: Sequence[pb.Event]) -> bool:
    """After a hang, say, the next worker resumes it if there is a checkpoint, and is turned away if not."""
    causes = [event.cause for event in events if event.kind == "stop" or event.cause == "job_failed"]
    return bool(causes) and causes[-1] in ("crash_loop", "no_state", "job_failed")


def holder_may_return(events: Sequence[pb.Event]) -> bool:
    """Whether it lacks only its state, and some worker that had that was not seen to end."""
    stops = [event.cause for event in events if event.kind == "stop"]
    return stops[-1:] == ["no_state"] and any(event.cause in ("disconnected", "lease_expired") for event in events)
