"""A real `Job` and real `Member`s, moved by hand: no message arrives until a test says so."""

from elf._protocol.member import Member, Position
from elf_controller._core.job import Job
from elf_controller._core.record import JobRecord
from elf_proto import elf_pb2 as pb

LEASE = 10.0


class Scene:
    """Workers are named by letters, and a string of letters names several. Those given here start the job."""

    def __init__(self, workers="", **hello):
        self.now = 0.0
        self.job = Job(JobRecord("job", "first file"), LEASE, self.now)
        self.members = {}
        self.events = []
        self.stored = None
        self.cut_off = set()  # whom `talk` and `wait` leave out
        self._hellos = {}
        self._mail = {}
        for worker in workers:
            self.arrive(worker, initial_workers=len(workers), **hello)
        if workers:
            self.talk()
            self[workers[0]].on_bootstrapped(Position())
            self.train(workers)
            self.talk()

    def __getitem__(self, worker):
        return self.members[worker]

    @property
    def record(self):
        return self.job.record

    def roster(self):
        return "".join(self.record.current.members)

    def steps(self, workers):
        return [self[worker].position.step for worker in workers]

    def dismissal(self, worker):
        return self[worker].dismissal and pb.Dismissal.Kind.Name(self[worker].dismissal.kind)

    def happened(self, kind):
        return [(event.worker, event.cause) for event in self.events if event.kind == kind]

    # Messages

    def arrive(self, worker, **hello):
        """Says hello, and asks for a batch. The answer is delivered at once."""
        self.members[worker], self._hellos[worker] = Member(), pb.Hello(worker=worker, name=worker, **hello)
        self[worker].request_rank()
        self.reconnect([worker])
        self.deliver([worker])

    def enter_phase(self, workers, phase, between=False):
        """Their scripts have called `steps()` for it, or else run the code before that."""
        for worker in workers:
            hello = self._hellos[worker] = pb.Hello.FromString(self._hellos[worker].SerializeToString())
            hello.phase, hello.between_phases = phase, between
            self[worker].pass_phase()
            self.reconnect([worker])
            if not between:
                self[worker].request_rank()
                self.report([worker])

    def reconnect(self, workers):
        for worker in workers:
            self.cut_off.discard(worker)
            self.job.on_hello(self._hellos[worker], self[worker].status(), self.now)
            self.flush()

    def report(self, workers):
        for worker in workers:
            self.job.on_status(worker, self[worker].status(), self.now)
            self.flush()

    def deliver(self, workers, busy=False):
        for worker in workers:
            if orders := self._mail.pop(worker, None):
                self[worker].on_orders(orders, busy=busy)

    def build(self, workers, failure=None):
        """Builds what has been proposed."""
        for worker in workers:
            self.deliver([worker])
            if proposal := self.job.orders(worker).proposal.generation:
                self[worker].on_built(proposal, failure)

    def talk(self, workers=None):
        """Messages flow and builds succeed, until there is nothing more to say."""
        workers = workers or [worker for worker in self.members if worker not in self.cut_off]
        self.report(workers)
        while any(worker in self._mail for worker in workers):
            self.build(workers)
            self.report(workers)

    def flush(self):
        effects = self.job.drain()
        if effects.store:
            self.stored = self.record.to_json()
            self.events += effects.events
        self._mail |= {worker: orders for worker, orders in effects.orders.items() if worker in self.members}

    # Batches

    def vote(self, workers, training=True):
        """They start a batch and vote on it. Returns the ballot."""
        for worker in workers:
            if training:
                self[worker].switch()
        root = min((self[worker] for worker in workers), key=lambda member: member.assignment.rank)
        gos = []
        for worker in workers:
            member = self[worker]
            member.begin_round()
            member.catch_up(root.ballots, root.position)
            step, shard = member.position
            gos.append(member.vote(Position(step + training, shard + training * member.assignment.size)))
        return root.assignment.generation, gos

    def count(self, workers, ballot):
        """The ballot succeeds for these."""
        for worker in workers:
            self[worker].on_ballot(*ballot)

    def train(self, workers):
        self.count(workers, self.vote(workers))

    def evaluate(self, workers):
        self.count(workers, self.vote(workers, training=False))

    # Faults

    def fail(self, workers, cause=pb.Failure.PEER, reason="a connection closed", **more):
        for worker in workers:
            self[worker].on_failure(self[worker].assignment.generation, pb.Failure(cause=cause, reason=reason, **more))

    def fail_build(self, workers, cause=pb.Failure.OWN, reason="out of memory", **more):
        """Of the newest generation that each knows of. The failure is reported."""
        for worker in workers:
            self.deliver([worker])
            generation = self[worker].wanted_groups()[-1].generation
            self[worker].on_built(generation, pb.Failure(cause=cause, reason=reason, **more))
            self.report([worker])

    def attempt_across(self, cuts, first=None, surveying=None):
        """One try over a network that lacks the links in `cuts`, such as "AB CD". False if none of them was needed.

        Only `first` sees a failure; the others are fenced. Those not `surveying` are of an earlier release.
        """
        roster = self.roster()
        lost = {w: [rank for rank, peer in enumerate(roster) if {w + peer, peer + w} & {*cuts.split()}] for w in roster}
        if not (hurt := [worker for worker in roster if lost[worker]]):
            return False
        for worker in roster:
            if (seat := self[worker].assignment).survey and worker in (surveying or roster):
                self[worker].on_survey(seat.generation, lost[worker])
        first = first if first in hurt else hurt[0]
        fail = self.fail if self[first].settled else self.fail_build
        fail(first, pb.Failure.UNREACHABLE, "it cannot be reached", suspect=lost[first][0])
        self.talk()
        return True

    def quit(self, workers, cause=None, reason=""):
        for worker in workers:
            self[worker].quit(cause and pb.Failure(cause=cause, reason=reason))
            self.report([worker])

    def crash(self, workers):
        for worker in workers:
            self.cut_off.add(worker)
            self.job.on_disconnect(worker, self.now)
            self.flush()

    def forget(self, worker):
        """For long runs: the scene keeps nothing about a worker that has crashed."""
        del self.members[worker], self._hellos[worker]
        self._mail.pop(worker, None)
        self.cut_off.discard(worker)

    def wait(self, leases):
        """Time passes, and all who are not cut off send heartbeats."""
        for _ in range(round(leases * 4)):
            self.now += LEASE / 4
            self.report([worker for worker in self.members if worker not in self.cut_off])
            self.job.tick(self.now)
            self.flush()

    def restart(self, lose_file=False):
        """The controller starts again from what it had stored. No one is connected yet."""
        record = JobRecord("job", "second file") if lose_file else JobRecord.from_json(self.stored)
        self.job, self._mail, self.cut_off = Job(record, LEASE, self.now), {}, set(self.members)


def agreed_to_let_in(joiner, workers):
    """The members have seen the go, and will switch at their next training batch."""
    s = Scene(workers)
    s.arrive(joiner)
    s.talk()
    s.train(workers)
    return s
