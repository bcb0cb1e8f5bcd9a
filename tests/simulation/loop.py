"""A worker's training thread, as a generator. It yields a time to work for, or a condition to wait for."""

import math

from elf._protocol.member import Position
from elf_proto import elf_pb2 as pb
from simulation.groups import State
from simulation.world import require

STALL = 10


def train(process):
    run = process.run
    while True:
        process.join()
        member = process.member
        yield process.world.delay()
        member.request_rank()
        process.sync()
        yield from _take_part(process, member)
        if member.finished:
            run.referee.finished(process)
            if member.verdict.leader:
                run.save(process.state)
            return
        if member.dismissal:
            run.referee.dismissed(process)
        if member.leaving or not member.dismissal or member.dismissal.kind != pb.Dismissal.EVICTED:
            if member.holder:
                run.save(process.state)
            return
        yield process.world.delay()


def _take_part(process, member):
    def must_go():
        return member.disband or process.world.now > process.leave_by

    while True:
        yield lambda: member.phase == pb.Status.RUNNING or member.outcome or must_go()
        if member.outcome:
            return
        if must_go():
            process.run.referee.gave_up_leaving(process)
            _quit(process)
        elif member.phase != pb.Status.RUNNING:
            continue
        elif member.bootstrap:
            yield from _found(process, member)
        elif kind := _next_batch(process, member):
            yield from _batch(process, member, kind, must_go)


def _quit(process, cause=None):
    process.world.say(process.name, "quits")
    process.quit = True
    process.member.quit(cause and pb.Failure(cause=cause, reason=pb.Failure.Cause.Name(cause)))
    process.sync()


def _found(process, member):
    verdict = member.bootstrap
    yield process.world.delay()
    states = [state for state in (process.state, process.run.checkpoint) if state]
    if not states and verdict.kind == pb.Verdict.RESUME:
        _quit(process, pb.Failure.NO_STATE)
        return
    process.state = max(states, key=lambda state: state.step, default=State()).then("founding")
    process.world.say(process.name, "founds the job at step", process.state.step)
    member.on_bootstrapped(Position(process.state.step, process.state.shard))


def _next_batch(process, member):
    """Switches or ends where that is due. Returns the kind of batch to run now, if any."""
    run, state = process.run, process.state
    if member.holder:
        if state.kind == "training" and state.step in run.evaluations:
            require(not member.has_joiners, "a joiner arrives in an evaluation")
            return "evaluation"
        if state.step >= process.total_steps or (process.mishap == "break" and state.kind == "training"):
            process.world.say(process.name, "ends its loop")
            member.end()
            process.sync()
            return None
        if member.switch():
            process.world.say(process.name, "switches")
            process.sync()
            run.referee.switched(process)
            return None
    return "transfer" if member.has_joiners and run.separate_transfers else "training"


def _batch(process, member, kind, must_go):
    world, generation = process.world, member.assignment.generation
    group, state = process.groups[generation], process.state

    def wait_for(condition):
        """False if the batch is lost meanwhile."""
        process.waiting_since = world.now
        yield lambda: condition() or group.closed or not member.runs(generation)
        process.waiting_since = math.inf
        # What was under way when a peer closed the group may still arrive.
        if member.runs(generation) and (not condition() or (group.closed and process.run.faults.spoil())):
            process.fail(generation, pb.Failure.PEER, "a peer closed the group")
        return member.runs(generation)

    if generation in process.building:
        yield lambda: generation not in process.building
    if member.has_joiners and member.runs(generation):
        if member.assignment.rank == 0:
            require(member.holder, "rank 0 does not have the state")
            group.offer = (member.ballots, member.position, state)
            group.wake()
        if not (yield from wait_for(lambda: group.offer)):
            return
        member.catch_up(*group.offer[:2])
        if not member.holder:
            process.state, state = None, group.offer[2]  # whatever it had is overwritten

    yield from _compute(process, generation)
    if not member.runs(generation):
        return
    require(member.holder or group.offer, "a member trains without the state")
    require(member.position == (state.step, state.shard), "shards are skipped or repeated")
    training = kind == "training"
    go = member.vote(Position(state.step + training, state.shard + training * group.size))
    ballot = group.vote(state, kind, go)
    process.vote = (ballot, member.ballots)
    world.say(process.name, "votes on", kind, "in generation", generation, "with go", go)

    if (yield from wait_for(lambda: ballot.complete)) and process.mishap == "ballot":
        process.mishap = None
        process.fail(generation, pb.Failure.PEER, "the ballot failed here")
    if ballot.complete:
        member.on_ballot(generation, ballot.gos)
        process.sync()
    yield lambda: not member.undecided or member.outcome or must_go()
    if training and member.assignment.rank == 0 and process.state is ballot.outcome and world.chance(0.3):
        world.after(world.delay(), process.run.save, process.state)


def _compute(process, generation):
    mishap = process.mishap
    process.busy = True
    yield STALL if mishap == "stall" else process.run.step_time * process.world.dice.random()
    process.busy = False
    if mishap in ("stall", "collective", "exception"):
        process.mishap = None
    if mishap == "exception":
        _quit(process, pb.Failure.EXCEPTION)
    elif mishap == "collective" or process.flaky_until > process.world.now:
        process.fail(generation, pb.Failure.OWN, "a collective failed")
