"""The unit that joins, leaves and fails as one, as the training loop sees it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from elf._comm.group import Group
from elf._protocol.member import Outcome, Position
from elf_proto import elf_pb2 as pb


class PhaseIsOver(Exception):
    """The job is in a later phase than this worker, which has none of its state."""


class JobSpec(NamedTuple):
    """What a worker tells the controller about its job."""

    description: dict[str, str]
    total_steps: int = 0
    has_checkpoints: bool = False
    # Called on the member that starts or resumes the job. Takes the position of the state in memory, if any, and
    # returns that of the state which it has set up; None for fresh weights. It may raise `PhaseIsOver`.
    bootstrap: Callable[[Position | None], Position | None] = lambda held: held
    traits: Sequence[pb.Trait] = ()
    phase: int | None = None  # None if the script has only one
    # Asked if the job has finished, and `total_steps` is no further: whether this script has more to train even so.
    goes_further: Callable[[], bool] = lambda: False


class Round(NamedTuple):
    """Work that ends in one ballot: an attempt at a step, an evaluation, a transfer or a save."""

    group: Group
    rank: int
    world_size: int
    position: Position
    ballots: int
    has_joiners: bool


class Participant(Protocol):
    """`Session` is one process taking part by itself, and `ReplicaSession` one of several that shard a model.

    `leave` is safe anywhere; all else is the training thread's.
    """

    @property
    def joined(self) -> bool: ...

    @property
    def outcome(self) -> Outcome | None:
        """How its newest membership has ended, if it has."""

    @property
    def is_holder(self) -> bool:
        """Whether that membership has, or had, the job's state."""

    @property
    def is_leader(self) -> bool:
        """Of a finished job."""

    @property
    def leaving(self) -> bool: ...

    @property
    def must_finish(self) -> bool:
        """Whether `begin` gives no round because another process of its replica is in `finish`."""

    def expected_world_size(self) -> int:
        """A guess, before it joins, at how many it will share its first batch with, itself included."""

    def join(self, spec: JobSpec) -> None:
        """Returns once the controller has registered it, or raises why it has not. Call it again for each phase."""

    def is_behind(self, phase: int) -> bool:
        """Whether the members are known to be past that phase, and this one is not among them."""

    def pass_phase(self) -> None:
        """After `PhaseIsOver`. It keeps its place in the queue, and nobody waits for it until it has joined again."""

    def begin(self, *, training: bool) -> Round | None:
        """Waits for a group to work in. None if there is no further round for it.

        Only a training round can begin with a change of members, or with its return from an eviction. Only
        that can raise `PhaseIsOver`.
        """

    def meet_siblings(self, group: Group, place: str) -> None:
        """Before the user's code runs. Either all processes of its replica return, or all raise `CollectiveError`."""

    def any_sibling(self, flag: bool) -> bool:
        """Ahead of `finish`. Waits for all processes of its replica, and says whether one has passed True."""

    def await_siblings_shards(self, group: Group, seconds: float) -> None:
        """Ahead of `quit`, with its own shard written. The others may take about that long for theirs."""

    def commit(self, round_: Round, position: Position | None = None) -> bool:
        """Holds the ballot, and says whether the round is committed. A training round gives the next `position`.

        Raises `Evicted` if the job went on without it, so that it cannot know.
        """

    def alert(self, cause: str, reason: str) -> None:
        """Makes an error event of something that the job survives. Safe on any thread."""

    def note_progress(self) -> None:
        """The user's code has moved on, and gets a whole step timeout anew. That time starts when a round does."""

    def end_deadline(self) -> None:
        """What follows, until the next round, may take any time."""

    def start_over(self, reason: str) -> None:
        """Its state is spoiled: it leaves, and joins again as one that has none."""

    def check_gpu(self) -> bool:
        """Whether its results can be trusted. If not, it has now quit."""

    def leave(self, reason: str) -> None:
        """Asks to be replaced. When its time is up, it goes anyway."""

    def finish(self) -> None:
        """Ends the job for all, unless that has gone on without it."""

    def quit(self, exception: str | None = None) -> None:
        """Goes now. If that is because of an exception, the controller is told."""

    def close(self) -> None: ...
