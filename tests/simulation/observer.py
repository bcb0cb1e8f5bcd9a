"""Shows the referee what each `Member` does, and keeps the lineage of the state that its process has."""

from dataclasses import dataclass, field

from greenlet import getcurrent

from elf._comm.siblings import Siblings
from elf._protocol.member import Member, Position
from elf._state.manager import StateManager
from elf_proto import elf_pb2 as pb
from elf_proto._errors import CollectiveError
from simulation.threads import current_process
from simulation.world import require


@dataclass(eq=False, slots=True)
class State:
    """The outcome of one ballot, or of a bootstrap. Weights cannot tell a step from the same step done again."""

    position: Position
    parent: "State | None" = None
    depth: int = 0

    def extends(self, other):
        state = self
        while state.depth > other.depth:
            state = state.parent
        return state is other


@dataclass(eq=False, slots=True)
class Ballot:
    size: int
    position: Position
    outcome: State | None = None
    voters: set = field(default_factory=set)

    @property
    def complete(self):
        return len(self.voters) == self.size


class ObservedMember(Member):
    def __init__(self):
        super().__init__()
        self._process = current_process()
        self._process.member = self
        self._run, self._referee = self._process.run, self._process.run.referee
        self._votes, self._ballot = [], None  # the generation of each of its votes, and the newest ballot
        self.built = set()

    def _say(self, *words):
        self._run.world.say(self._process.name, *words)

    def status(self):
        getcurrent().reported_state = self._process.state  # the process may move on before this thread has sent it
        return super().status()

    def on_orders(self, orders, *, busy=False):
        self._say("gets", orders)
        verdict, dismissal = self.verdict, self.dismissal
        super().on_orders(orders, busy=busy)
        for assignment in self.wanted_groups():
            self._referee.assigned(self, assignment)
        if self.verdict is not verdict:
            self._referee.obeyed_verdict(self._process)
        if self.dismissal is not dismissal and self._process.member is self:
            self._referee.dismissed(self._process)

    def on_built(self, generation, failure=None):
        self._say("builds", generation, *(["in vain:", failure] if failure else []))
        self.built.add(generation)
        super().on_built(generation, failure)

    def on_failure(self, generation, failure, *, busy=False):
        if self.runs(generation):
            self._say("fails:", failure)
            if failure.cause == pb.Failure.TIMEOUT:
                self._referee.timed_out(self._process)
        super().on_failure(generation, failure, busy=busy)

    def on_bootstrapped(self, position):
        self._say("sets the job up at step", position.step)
        self._process.starts += 1
        self._process.state = self._process.replica.starts.setdefault(self._process.starts, State(position))
        require(self._process.state.position == position, "siblings set the job up at different steps")
        super().on_bootstrapped(position)

    def switch(self):
        if switched := super().switch():
            self._say("switches")
            self._referee.switched(self._process)
        return switched

    def catch_up(self, ballots, position):
        require(self.holder or self.assignment.rank >= self._process.replica.size, "rank 0 does not have the state")
        if not self.holder:
            self._process.state = None  # whatever it had is overwritten
        super().catch_up(ballots, position)

    def vote(self, position):
        generation, state = self.assignment.generation, self._process.state
        self._votes.append(generation)
        key = (self.incarnation, generation, self._votes.count(generation))
        ballot = self._ballot = self._run.ballots.setdefault(key, Ballot(self.assignment.size, position))
        require(ballot.position == position, "shards are skipped or repeated")
        if self.holder:
            ballot.outcome = ballot.outcome or State(position, state, state.depth + 1)
            require(ballot.outcome.parent is state, "members start a round from different states")
            require(position.step - state.position.step in (0, 1), "steps are skipped or repeated")
        ballot.voters.add(self.assignment.rank)
        go = super().vote(position)
        self._say("votes for step", position.step, "in generation", generation, "with go", go)
        if self._run.world.chance(0.04):  # the result comes, and a garbage collection keeps the thread from seeing it
            self._process.main_thread.pause_due = self._run.world.dice.random() / 2
            self._run.faults.tempt(0.7, self._process)
        return go

    def on_ballot(self, generation, gos):
        """Harm from this takes a rare verdict as well, so the rule itself is checked."""
        fenced, ballots = self.phase == pb.Status.HELD, self.ballots
        super().on_ballot(generation, gos)
        require(not fenced or self.ballots == ballots, "a fenced member commits without a verdict")

    def _commit(self, position):
        super()._commit(position)
        self._say("commits step", position.step)
        self._process.state = self._ballot.outcome
        self._referee.committed(self._process, self._ballot)

    def quit(self, failure=None):
        if not self.outcome:
            self._say("quits", failure or "")
            self._referee.quitting(self._process)
        super().quit(failure)


class ObservedSiblings(Siblings):
    def exchange(self, word):
        """A replica may be lost in any storm, so the deadlock that would lose it is checked itself."""
        was_whole, process = not self.error, current_process()
        said = super().exchange(word)
        if was_whole and "in time" in (self.error or "") and not word.startswith("quitting"):
            require(not process.replica.waits_for(process), f"a process waits at {word!r} for one that waits in FSDP")
        return said


class ObservedStateManager(StateManager):
    def transfer(self, group, senders):
        """Harm from half a transfer takes the loss of every holder as well, so the rule itself is checked."""
        before = self.training.model.weight.clone()
        try:
            super().transfer(group, senders)
        except CollectiveError:
            require(self.is_spoiled or self.training.model.weight.equal(before), "half a transfer passes for state")
            raise
