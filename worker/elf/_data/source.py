"""What the training loop needs of its data."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from elf._base.warnings import Warnings
from elf._data.shares import LoadBalancer
from elf_proto import elf_pb2 as pb


class GlobalBatch(NamedTuple):
    """One step's samples, over all members."""

    step: int
    epoch: int
    size: int
    ends_epoch: bool
    is_last: bool
    indices: Callable[[], list[int]]


class BatchSource(Protocol):
    """A job's global batches, in an order that never depends on the members.

    It owns its position. The loop only advances it, and transfers and checkpoints only carry its `state_dict`.
    """

    @property
    def step(self) -> int:
        """How many batches are behind it."""

    @property
    def samples(self) -> int:
        """How many samples were in those."""

    @property
    def exhausted(self) -> bool: ...

    @property
    def total_steps(self) -> int:
        """0 if it has no known end."""

    @property
    def batch_size(self) -> int:
        """Of a batch that is not cut short."""

    def describe(self) -> dict[str, str]:
        """What every member, and a checkpoint too, must agree with."""

    def describe_live(self) -> dict[str, str]:
        """What only live members must agree on."""

    def fingerprint(self, warnings: Warnings) -> list[pb.Trait]:
        """Loads a few samples, the same on every worker, before this one joins."""

    def load_for_trial(self, size: int) -> Any:
        """A part of at most that size, before this worker joins. It changes no later batch."""

    def batch(self) -> GlobalBatch:
        """The one at its position."""

    def load(self, balancer: LoadBalancer, number: int, part: range) -> Any:
        """Those places in that batch, collated and on the device. They are part `number` of this member's share."""

    def prefetch(self, balancer: LoadBalancer) -> None:
        """This process is about to wait for its GPU, and may use the time to load from the next batch."""

    def advance(self) -> None:
        """The batch at its position is committed."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, values: Mapping[str, Any]) -> None: ...

    def close(self) -> None: ...
