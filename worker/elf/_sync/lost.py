"""What becomes of an error in a round's collectives."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from elf._comm.group import CallMismatch, Group, LoopEnded
from elf_proto import elf_pb2 as pb
from elf_proto._errors import CollectiveError, Evicted, UsageError

IN_A_PART = "a sum inside a part"  # the call for all that members do together while the user's code has a part

GATHER_ALIKE = (
    "Every part must go through the same calls of step.all_gather() and the same SyncBatchNorm layers, in one order"
)
CALL_ALIKE = (
    "Every member must call trainer.evaluate() and trainer.save() after the same steps: "
    "decide by step.index or step.loss, and put only what follows under `if trainer.is_leader`"
)


@contextmanager
def until_lost(group: Group) -> Iterator[None]:
    """Around a round's work. If the round is lost, the block just ends, and the caller begins another."""
    try:
        yield
    except CallMismatch as error:
        is_in_parts = IN_A_PART in str(error) and "trainer." not in str(error)
        raise UsageError(f"{error}. {GATHER_ALIKE if is_in_parts else CALL_ALIKE}") from None
    except LoopEnded as error:
        with suppress(CollectiveError):  # this member may have begun collectives that can never end
            group.fail(str(error), pb.Failure.PEER)
    except (CollectiveError, Evicted):
        pass
