"""A worker's shell: its link and its builds. `loop.py` is its training thread."""

import math

from elf._protocol.member import Member
from elf_proto import elf_pb2 as pb
from simulation import loop
from simulation.groups import Group
from simulation.host import Stream

HEARTBEAT = 0.4
STEP_TIMEOUT = 6
LEAVE_TIMEOUT = 8


class Process:
    def __init__(self, run, name):
        self.run, self.world, self.name = run, run.world, name
        self.total_steps = run.total_steps
        self.alive = True
        self.quit = False
        self.member = self.stream = self.identity = None
        self.state = None  # what is in its memory, even after an eviction
        self.state_incarnation = self.incarnation = ""
        self.vote = None  # the open ballot, and the member's count before it
        self.groups = {}  # by generation
        self.building = {}  # generation to when the build began
        self.busy = False
        self.waiting_since = self.leave_by = math.inf
        # Faults
        self.frozen_until = self.cut_until = self.flaky_until = self.unreachable_until = 0.0
        self.troubled_until = -math.inf  # the end of the last fault that kept it from the controller
        self.mishap = None  # befalls its next batch

        self._joins = 0
        self._hello = self._told = self._blocked_on = None
        self._thread = loop.train(self)
        self._resume()
        self._later(HEARTBEAT, self._beat)

    # Threads

    def _later(self, delay, action, *args):
        self.world.after(delay, self._do, action, *args)

    def _do(self, action, *args):
        if self.alive and self.world.now < self.frozen_until:
            self.world.at(self.frozen_until, self._do, action, *args)
        elif self.alive:
            action(*args)

    def _resume(self):
        """The training thread yields a time to work for, or a condition to wait for."""
        self._blocked_on = None
        for pause in self._thread:
            if not callable(pause):
                self._later(pause, self._resume)
                return
            if not pause():
                self._blocked_on = pause
                return
        self.exit()

    def wake(self):
        if self._blocked_on and self._blocked_on():
            self._blocked_on = None
            self._later(self.world.delay(), self._resume)

    def exit(self):
        self.world.say(self.name, "exits")
        self.alive = False
        self._hang_up()
        self.run.processes.remove(self)

    # The link

    def join(self):
        self._hang_up()
        self._joins += 1
        self.identity = f"{self.name}.{self._joins}"
        self.member, self.vote = Member(), None
        self._hello = pb.Hello(
            worker=self.identity,
            name=self.name,
            initial_workers=self.run.initial_workers,
            total_steps=self.total_steps,
            can_resume=self.run.checkpoints or self.state is not None,
            held_step=self.state.step if self.state else 0,
            incarnation=self.state_incarnation,
        )
        self._connect(self._hello)

    def _connect(self, hello):
        if hello is self._hello and not self.member.dismissal:
            self.stream = Stream(self.world, self, hello)
            self._report(self.run.host.accept)

    def _hang_up(self):
        if self.stream:
            self.stream.carry("up", self.run.host.hang_up)
        for group in self.groups.values():
            group.close()
        self.stream, self.groups, self.building = None, {}, {}

    def lose(self, stream):
        self._do(self._lose, stream)

    def _lose(self, stream):
        if stream is self.stream:
            self.world.say(self.name, "loses its stream")
            self.stream = None
            for generation in list(self.building):
                self._end_build(generation, pb.Failure(reason="the stream was lost"))
            self._later(0.2, self._connect, self._hello)

    def receive(self, stream, orders):
        self._do(self._receive, stream, orders)

    def _receive(self, stream, orders):
        if stream is self.stream:
            self.world.say(self.name, "gets", orders)
            verdict = self.member.verdict
            if not orders.HasField("dismissal"):
                self.incarnation = orders.incarnation
            self.member.on_orders(orders, busy=self.busy)
            self.sync()
            if self.member.verdict is not verdict:
                self.run.referee.obeyed_verdict(self)

    def _report(self, action):
        self.stream.carry("up", action, self.member.status(), self.state)

    def _beat(self):
        self._later(HEARTBEAT, self._beat)
        now, member = self.world.now, self.member
        if self.stream:
            self._report(self.run.host.hear)
        for generation in [g for g, since in self.building.items() if now - since > STEP_TIMEOUT]:
            self._end_build(generation, pb.Failure(cause=pb.Failure.TIMEOUT, reason="the build timed out"))
        if now - self.waiting_since > STEP_TIMEOUT and member.phase == pb.Status.RUNNING:
            self.run.referee.timed_out(self)
            self.fail(member.assignment.generation, pb.Failure.TIMEOUT, "the step timed out")
        if now > self.leave_by:
            self.wake()

    def leave(self, reason):
        self.member.leaving = self.member.leaving or reason
        self.sync()

    def fail(self, generation, cause, reason):
        self.world.say(self.name, "fails:", reason)
        self.member.on_failure(generation, pb.Failure(cause=cause, reason=reason))
        self.sync()

    def sync(self, *, built=False):
        """Call after every change to the member."""
        member = self.member
        if self.vote and not member.undecided:
            (ballot, ballots), self.vote = self.vote, None
            if member.ballots > ballots:
                self.world.say(self.name, "commits", ballot.outcome.kind, "at step", ballot.outcome.step)
                self.state, self.state_incarnation = ballot.outcome, self.incarnation
                self.run.referee.committed(self, ballot)
        if member.leaving and self.leave_by == math.inf:
            self.leave_by = self.world.now + LEAVE_TIMEOUT
        self._keep_groups()
        news = (member, member.phase, member.assignment.generation, member.settled, member.leaving)
        if self.stream and (built or news != self._told):
            self._report(self.run.host.hear)
        self._told = news
        self.wake()

    # Groups

    def _keep_groups(self):
        seats = {seat.generation: seat for seat in self.member.wanted_groups()}
        if seats.keys() == self.groups.keys():
            return
        for generation in [generation for generation in self.groups if generation not in seats]:
            self.building.pop(generation, None)
            self.groups.pop(generation).close()
        for generation, seat in seats.items():
            if generation not in self.groups:
                group = self.run.groups.setdefault((self.incarnation, generation), Group(seat.size))
                self.groups[generation], self.building[generation] = group, self.world.now
                group.enter(seat, self)
                if len(group.processes) == group.size:
                    for process in group.processes.values():
                        process._later(self.world.delay() * 3, process._connect_group, generation, group)

    def _connect_group(self, generation, group):
        if self.groups.get(generation) is not group or generation not in self.building:
            return
        unreachable = [rank for rank, peer in group.processes.items() if peer.unreachable_until > self.world.now]
        if unreachable and group.size > 1:
            failure = pb.Failure(cause=pb.Failure.UNREACHABLE, reason="no route", suspect=unreachable[0])
            if group.processes[unreachable[0]] is self:  # to it, the fault seems to be another's
                failure.suspect = (unreachable[0] + 1) % group.size
        else:
            failure = pb.Failure(reason="a peer went") if group.closed and self.world.chance(0.5) else None
        self._end_build(generation, failure)

    def _end_build(self, generation, failure):
        if self.building.pop(generation, None) is not None:
            self.world.say(self.name, "builds", generation, *(["in vain:", failure] if failure else []))
            self.member.on_built(generation, failure)
            self.sync(built=generation != self.member.assignment.generation)
