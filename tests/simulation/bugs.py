"""Bugs to plant, to show that the simulator finds them. Each takes pytest's `monkeypatch`."""

from elf._client.membership import Membership
from elf._client.replica import ReplicaSession
from elf._client.session import Session
from elf._comm.group import Group
from elf._protocol.member import Member
from elf._state.manager import StateManager
from elf._state.training_state import TrainingState
from elf._sync.sharded import ShardedReducer
from elf._train.ending import Ending
from elf_controller._core import recovery, wait_list
from elf_controller._core.job import Job
from elf_controller._core.leases import Leases
from elf_controller._core.proposals import Proposals
from elf_controller._core.record import JobRecord
from elf_proto import elf_pb2 as pb

BUGS = {}


def bug(plant):
    BUGS[plant.__name__] = plant
    return plant


def needs(*kinds):
    """Spares the search for a rare bug the runs that have none of those kinds of fault or of weather, or no phases."""
    return lambda plant: setattr(plant, "needs", set(kinds)) or plant


def of_replicas(size):
    return lambda plant: setattr(plant, "replica_size", size) or plant


def _wrap(patch, owner, name):
    """Replaces a method by the decorated function, which gets the original first."""
    original = getattr(owner, name)
    return lambda new: patch.setattr(owner, name, lambda *args, **kwargs: new(original, *args, **kwargs))


def _mishear(patch, distort):
    @_wrap(patch, Job, "_on_member_status")
    def _(original, job, worker, status):
        heard = pb.Status()
        heard.CopyFrom(status)
        distort(job, heard)
        original(job, worker, heard)


# In the controller


@bug
def old_reports_count(patch):
    _mishear(patch, lambda job, s: setattr(s, "generation", max(s.generation, job.record.verdict.number)))


@bug
def heartbeats_do_not_count(patch):
    _mishear(patch, lambda _, s: setattr(s, "holder", s.holder and s.phase != pb.Status.RUNNING))


@bug
def a_go_is_over_before_its_first_ballot(patch):
    _mishear(patch, lambda _, s: setattr(s, "settled", True))


@bug
def a_fence_covers_one_generation(patch):
    @_wrap(patch, Job, "_on_report")
    def _(original, job, worker, status):
        if status.generation == job.record.current.number:
            original(job, worker, status)


@bug
def a_leaver_is_released_at_its_goodbye(patch):
    @_wrap(patch, Job, "_on_report")
    def _(original, job, worker, status):
        job._release(worker) if status.phase == pb.Status.RETIRED else original(job, worker, status)


@bug
def joiners_pass_for_holders(patch):
    holds = recovery.holds
    patch.setattr(recovery, "holds", lambda report, ballots: not report.holder or holds(report, ballots))


@bug
def a_vote_one_short_is_worthless(patch):
    patch.setattr(recovery, "holds", lambda report, ballots: report.holder and report.ballots == ballots)


@bug
def the_controller_never_gives_up(patch):
    patch.setattr(Leases, "grace_is_over", lambda *_: False)


@bug
def a_go_is_not_stored(patch):
    @_wrap(patch, Job, "_issue_go")
    def _(original, job, proposal):
        original(job, proposal)
        job._outbox._dirty = False


@bug
@needs("restart")
def a_proposals_number_is_not_stored(patch):
    @_wrap(patch, Proposals, "propose")
    def _(original, proposals, *arguments):
        store = proposals._outbox._dirty
        original(proposals, *arguments)
        proposals._outbox._dirty = store


@bug
def go_comes_before_the_builds(patch):
    @_wrap(patch, Proposals, "propose")
    def _(original, proposals, *arguments):
        original(proposals, *arguments)
        proposals._building = set()


@bug
def everyone_leads(patch):
    @_wrap(patch, JobRecord, "verdict_for")
    def _(original, record, worker):
        verdict = original(record, worker)
        verdict.leader = bool(record.leader)
        return verdict


@bug
@needs("restart")
def training_is_forgotten_in_a_restart(patch):
    @_wrap(patch, Job, "__init__")
    def _(original, job, record, *args):
        record.trained = False
        original(job, record, *args)


# In the worker's protocol


@bug
def only_steps_count(patch):
    @_wrap(patch, Member, "_commit")
    def _(original, member, position):
        member.ballots -= member.holder and position == member.position
        original(member, position)


@bug
def a_verdict_commits_no_vote(patch):
    @_wrap(patch, Member, "_on_verdict")
    def _(original, member, verdict):
        member._vote = None
        original(member, verdict)


@bug
def a_verdict_commits_any_vote(patch):
    @_wrap(patch, Member, "_on_verdict")
    def _(original, member, verdict):
        if member.undecided:
            member._commit(member._vote)
        original(member, verdict)


@bug
def a_go_outlives_a_verdict(patch):
    @_wrap(patch, Member, "_on_verdict")
    def _(original, member, verdict):
        go = member.go
        original(member, verdict)
        member.go = go


@bug
@needs("ballot")
def a_fenced_member_commits(patch):
    @_wrap(patch, Member, "on_ballot")
    def _(original, member, generation, gos):
        if member.phase == pb.Status.HELD and member.undecided:
            member._commit(member._vote)
        original(member, generation, gos)


@bug
def a_member_switches_alone(patch):
    @_wrap(patch, Member, "switch")
    def _(original, member):
        member._agreed_go = member.go
        return original(member)


@bug
def a_joiner_keeps_its_own_position(patch):
    @_wrap(patch, Member, "catch_up")
    def _(original, member, ballots, _position):
        original(member, ballots, member.position)


# In the worker's shell and loop


@bug
def a_member_votes_before_it_has_the_sum(patch):
    patch.setattr(Group, "wait", lambda *_: None)


@bug
def a_failed_ballot_counts(patch):
    @_wrap(patch, Membership, "commit")
    def _(original, membership, *args):
        return original(membership, *args) is not None


@bug
def a_groups_thread_joins_itself(patch):
    @_wrap(patch, Group, "freed")
    def _(original, group, timeout=0):
        group._thread.join(timeout)
        return original(group)


@bug
def an_abort_uses_closed_descriptors(patch):
    @_wrap(patch, Group, "abort")
    def _(original, group, reason):
        group._channel.interrupt()
        original(group, reason)


@bug
@needs("churn")
def a_leaver_with_no_rank_goes_at_once(patch):
    @_wrap(patch, Membership, "leave")
    def _(original, membership, reason):
        original(membership, reason)
        membership._leaving_since = 0


@bug
@needs("crash", "interrupt")
def half_a_transfer_passes_for_state(patch):
    patch.setattr(StateManager, "_overwrite", lambda state: state.training.reusable())


@bug
def a_joiner_gets_no_momentum(patch):
    @_wrap(patch, TrainingState, "load_state_dict")
    def _(original, training, values, live):
        original(training, values, live=live)
        training.optimizers[0].state.clear()


@bug
@needs("phases")
def a_joiner_takes_no_heed_of_the_phase(patch):
    make_hello = Session._hello

    def without_phase(*arguments):
        hello = make_hello(*arguments)
        hello.ClearField("phase")
        return hello

    patch.setattr(Session, "_hello", without_phase)


@bug
@needs("phases")
def the_checkpoint_of_a_phase_is_loaded_after_the_code_behind_it(patch):
    patch.setattr(StateManager, "is_over_in_checkpoint", lambda _: False)


@bug
def a_checkpoint_is_taken_before_the_update(patch):
    @_wrap(patch, StateManager, "commit")
    def _(original, state, result):
        original(state, result)
        state.save_in_background()


@bug
def a_job_finishes_before_its_checkpoint(patch):
    patch.setattr(Ending, "finish", lambda ending, *_: ending._participant.finish())


@bug
def a_leavers_loop_ends_quietly(patch):
    patch.setattr("elf._base.signals.LeaveHandler.ends_quietly", True)


# In replicas


@bug
@of_replicas(2)
def siblings_do_not_meet_before_a_pass(patch):
    patch.setattr(ReplicaSession, "meet_siblings", lambda *_: None)


@bug
@of_replicas(2)
def a_process_waits_for_its_dead_sibling(patch):
    patch.setattr(ReplicaSession, "_set_exit_time", lambda _: None)


@bug
@of_replicas(2)
def half_a_replica_is_let_in(patch):
    patch.setattr(wait_list, "in_whole_replicas", lambda hellos: [hello.worker for hello in hellos])


@bug
@of_replicas(3)  # two divide every batch evenly
def a_filler_has_a_gradient(patch):
    patch.setattr(ShardedReducer, "pass_over", ShardedReducer.backward)
