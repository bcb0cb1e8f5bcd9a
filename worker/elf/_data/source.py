"""What the training loop needs of its data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from elf._base.warnings import Warnings
from elf._comm.group import Group
from elf._data.shares import LoadBalancer
from elf_proto import elf_pb2 as pb


class GlobalBatch(NamedTuple):
    """One step's samples, over all members."""

    step: int
    epoch: int
    size: int
    ends_epoch: bool
    is_last: bool
    indices: Callable[[], list[int]] | None  # a stream has none
    describe: Callable[[], str]  # those, or else where its samples are from


class Upcoming(NamedTuple):
    """What is known of the next batch without reading any data."""

    step: int
    size: int  # at most
    description: dict[str, str]  # what members must compare before they train on it; as a rule nothing


class BatchSource(Protocol):
    """A phase's global batches, in an order that never depends on the members.

    It owns its position. The loop only advances it, and transfers and checkpoints only carry its `state_dict`.
    """

    @property
    def step(self) -> int:
        """How many batches are behind it, in this phase and those before. Its next may be further on, by `skip`."""

    @property
    def samples(self) -> int:
        """How many samples were trained on in those."""

    @property
    def exhausted(self) -> bool: ...

    @property
    def total_steps(self) -> int:
        """The step at which it ends; 0 if that is not known."""

    @property
    def limits(self) -> list[float]:
        """Its `epochs` and `max_steps`."""

    def describe(self) -> dict[str, str]:
        """What every member, and a checkpoint too, must agree with."""

    def describe_live(self) -> dict[str, str]:
        """What only live members must agree on."""

    def describe_plan(self, *, is_first: bool, is_only: bool) -> dict[str, str]:
        """What live members must agree on, and a resume may change. The flags are its place among the phases."""

    def fingerprint(self, warnings: Warnings) -> list[pb.Trait]:
        """Loads a few samples, the same on every worker, before this one joins."""

    def load_for_trial(self, micro_batch_size: int | None, world_size: Callable[[], int]) -> Any:
        """A part of about the size that it will get, before this worker joins. It changes no later batch."""

    def upcoming(self) -> Upcoming: ...

    def prepare(self, peers: Group, balancer: LoadBalancer) -> bool:
        """All members call this before a step. False if the data has turned out to end before it.

        That end is then committed like a batch.
        """

    def batch(self) -> GlobalBatch:
        """The one that is prepared."""

    def load(self, balancer: LoadBalancer, number: int, part: range) -> Any:
        """Those places in that batch, collated and on the device. They are part `number` of this member's share."""

    def prefetch(self, balancer: LoadBalancer) -> None:
        """This process is about to wait for its GPU, and may use the time to load from the next batch."""

    def position_after(self) -> tuple[int, int]:
        """Its `step` and `samples` once that batch is committed."""

    def advance(self) -> None:
        """That batch is committed."""

    def end(self) -> tuple[int, int]:
        """The `step` and `samples` at which the next phase begins, if this one ends now."""

    def begin_at(self, step: int, samples: int) -> None: ...

    @property
    def start(self) -> int: ...

    def start_at(self, step: int) -> None:
        """Passes over the steps before that, which the script's weights have been trained on."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, values: Mapping[str, Any]) -> None: ...

    def note_resume(self, saved: Sequence[pb.Trait]) -> None:
        """That state was a checkpoint's, whose run had those fingerprints."""

    def close(self) -> None: ...
