"""What the controller stores about a job: all that it must still know after a restart.

The field names of `JobRecord` and `Generation` are the JSON keys of the state file's format 1, so they cannot change.
"""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Self

from elf_proto import elf_pb2 as pb

CRASH_LIMIT = 3  # attempts at one step that end in a crash, after which the job stops


class Stage(StrEnum):
    WAITING = "waiting"  # for its first workers
    RUNNING = "running"
    INTERRUPTED = "interrupted"  # no holder is left
    FINISHED = "finished"
    FAILED = "failed"


@dataclass(frozen=True)
class Generation:
    """A numbered list of members, oldest first. The first `holders` have the job's state when it begins."""

    number: int = 0
    members: tuple[str, ...] = ()
    holders: int = 0

    @cached_property
    def ranks(self) -> dict[str, int]:
        return {worker: rank for rank, worker in enumerate(self.members)}

    @property
    def joiners(self) -> tuple[str, ...]:
        return self.members[self.holders :]

    def __contains__(self, worker: str) -> bool:
        return worker in self.ranks

    def assignment(self, worker: str) -> pb.Seat:
        rank = self.ranks.get(worker, -1)
        return pb.Seat(generation=self.number, rank=rank, size=len(self.members), holders=self.holders)


@dataclass
class JobRecord:
    """Only its `Job` changes it."""

    name: str
    incarnation: str
    description: dict[str, str] = field(default_factory=dict)
    total_steps: int = 0
    stage: Stage = Stage.WAITING
    reason: str = ""  # for the last verdict, or for having stopped

    # Identity to name, oldest first: the current generation, the joiners of a go, and leavers not yet released.
    members: dict[str, str] = field(default_factory=dict)
    removals: list[str] = field(default_factory=list)
    current: Generation = Generation()
    go: Generation | None = None
    last_number: int = 0
    fence: str = ""

    verdict: Generation = Generation()
    verdict_kind: str = "START"
    verdict_ballots: int = 0
    leader: str = ""

    # The committed position, as far as holders have reported it.
    ballots: int = 0
    step: int = 0
    shard: int = 0
    first_shard: int = 0
    trained: bool = False  # whether a step was ever committed, after which fresh weights will not do

    # In how many attempts workers have crashed without getting past `crash_step`.
    crash_step: int = 0
    crashes: int = 0

    @property
    def crash_loop(self) -> bool:
        return self.crashes >= CRASH_LIMIT

    def set_description(self, description: dict[str, str]) -> None:
        """The crashes of another script are not held against this one."""
        if description != self.description:
            self.description, self.crashes = description, 0

    def count_crash(self, step: int) -> None:
        if step > self.crash_step:
            self.crash_step, self.crashes = step, 0
        self.crashes += 1

    def advance(self, status: pb.Status) -> None:
        """Moves the committed position to where a member stands, if no one is known to be further."""
        # The bootstrap member reports zeros until it has set the state up.
        if status.holder and status.ballots >= self.ballots and (status.ballots or status.step):
            self.ballots, self.step, self.shard = status.ballots, status.step, status.shard
            self.first_shard = status.first_shard

    def new_generation(self, members: list[str], holders: int) -> Generation:
        """Store the record before announcing it."""
        self.last_number += 1
        return Generation(self.last_number, tuple(members), holders)

    def has_rank(self, worker: str) -> bool:
        """False for a member that is only waiting to be released."""
        return worker in self.current or (self.go is not None and worker in self.go)

    def verdict_for(self, worker: str) -> pb.Verdict:
        return pb.Verdict(
            kind=pb.Verdict.Kind.Value(self.verdict_kind),
            seat=self.verdict.assignment(worker),
            ballots=self.verdict_ballots,
            leader=worker == self.leader,
            reason=self.reason,
        )

    def to_json(self) -> str:
        return json.dumps(
            vars(self), default=lambda g: {"number": g.number, "members": g.members, "holders": g.holders}
        )

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        for name in ("current", "go", "verdict"):
            if stored := fields[name]:
                fields[name] = Generation(stored["number"], tuple(stored["members"]), stored["holders"])
        return cls(**fields | {"stage": Stage(fields["stage"])})
