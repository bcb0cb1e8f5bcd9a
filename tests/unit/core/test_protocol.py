"""Scenarios on the two sides' logic. Where a rule has a short name, the test's name begins with it."""

import itertools
import sys

import pytest

from elf._protocol.member import Position
from elf_controller._core.failures import STRIKE_LIMIT
from elf_controller._core.leases import GRACE_LEASES
from elf_controller._core.record import CRASH_LIMIT, Stage
from elf_proto import elf_pb2 as pb
from support.scene import Scene

UNREACHABLE = pb.Failure(cause=pb.Failure.UNREACHABLE, reason="no route")


def agreed_to_let_in(joiner, workers):
    """The members have seen the go, and will switch at their next training batch."""
    s = Scene(workers)
    s.arrive(joiner)
    s.talk()
    s.train(workers)
    return s


def retired(leaver, workers):
    """The leaver has been switched out and has said so. The others have yet to start a batch without it."""
    s = Scene(workers)
    s[leaver].leave("SIGTERM")
    s.talk()
    s.train(workers)
    assert s[leaver].switch()
    s.talk()
    return s


class TestRecovery:
    def test_fence_one_a_fence_covers_an_outstanding_go(self):
        s = agreed_to_let_in("J", "AB")
        s["A"].switch()
        s.crash("B")
        s.deliver("AJ")
        assert s["A"].phase == s["J"].phase == pb.Status.HELD
        s.talk()
        assert (s.roster(), s.dismissal("J")) == ("A", "EVICTED")

    def test_steps_only_an_evaluation_is_a_ballot_like_any_other(self):
        s = Scene("AB")
        s.count("A", s.vote("AB", training=False))
        s.fail("B")
        s.talk()
        assert s["A"].ballots == s["B"].ballots == 2
        assert s.steps("AB") == [1, 1]

    def test_old_report_one_from_before_the_verdict_only_gets_the_verdict_again(self):
        s = Scene("AB")
        s.fail("AB")
        s.report("AB")
        verdict = s.record.verdict
        s.restart()
        s.reconnect("AB")  # both are still held, for neither has seen the verdict
        assert (s.record.verdict, s.record.fence) == (verdict, "")
        s.deliver("AB")
        assert s["A"].runs(verdict.number) and s["B"].runs(verdict.number)

    def test_late_bye_nothing_from_an_evicted_worker_counts(self):
        s = Scene("AB")
        s.count("A", s.vote("AB"))
        s.cut_off.add("A")
        s.wait(1)
        s.talk()
        s.quit("A")  # from a step ahead
        assert (s.roster(), s.record.step, s.steps("B"), s.record.fence) == ("B", 1, [1], "")

    def test_reports_only_a_commit_known_by_heartbeat_stands(self):
        s = Scene("AB")
        s.count("A", s.vote("AB"))
        s.report("A")
        s.crash("A")
        s.talk()
        assert (s.roster(), s.steps("B"), s.record.step) == ("B", [2], 2)

    def test_a_batch_that_no_one_committed_is_dropped(self):
        s = Scene("ABC")
        s.vote("AB")
        s.crash("C")
        s.talk()
        assert s["A"].position == s["B"].position == Position(step=1, shard=3)
        assert not s["A"].undecided

    def test_a_ballot_that_succeeds_after_the_fence_commits_nothing(self):
        s = Scene("ABC")
        ballot = s.vote("ABC")
        s.crash("C")
        s.deliver("A")
        s.count("A", ballot)
        s.talk()
        assert s.steps("AB") == [1, 1]

    def test_stale_holder_a_leaver_that_has_fallen_behind_cannot_carry_the_job_on(self):
        s = Scene("AB")
        s["A"].leave("SIGTERM")
        s.talk()
        s.train("AB")
        s.train("B")
        s.report("B")
        s.crash("B")
        s.talk()
        s.wait(1)
        assert (s.dismissal("A"), s.record.stage, s.record.step) == ("RELEASED", Stage.INTERRUPTED, 3)

    def test_a_joiner_that_voted_on_its_transfer_is_a_holder(self):
        s = agreed_to_let_in("J", "A")
        s.count("A", s.vote("AJ"))
        s.report("A")
        s.crash("A")
        s.talk()
        assert (s.roster(), s.steps("J")) == ("J", [3])

    def test_old_go_a_verdict_voids_it(self):
        s = agreed_to_let_in("J", "A")
        s.crash("J")
        s.talk()
        s.train("A")
        assert not s["A"].switch()
        assert [seat.generation for seat in s["A"].wanted_groups()] == [s.record.verdict.number]

    def test_the_reason_is_the_cause_and_not_the_first_symptom(self):
        s = Scene("AB")
        s.fail("A")
        s.fail("B", pb.Failure.OWN, "out of memory")
        s.talk()
        assert s["A"].verdict.reason == "B: out of memory"


class TestJoinAndLeave:
    def test_the_members_train_on_while_the_next_group_is_built(self):
        s = Scene("AB")
        s.arrive("J")
        s.build("AB")
        s.report("AB")
        s.train("AB")
        assert (s.record.go, s.steps("AB")) == (None, [2, 2])

    def test_no_one_switches_until_a_ballot_shows_that_all_have_seen_the_go(self):
        s = Scene("AB")
        s.arrive("J")
        s.build("ABJ")
        s.report("ABJ")
        s.deliver("A")
        s.train("AB")
        assert not s["A"].switch()
        s.deliver("B")
        s.train("AB")
        assert s["A"].switch() and s["B"].switch()

    def test_shard_in_go_the_ballot_fixes_the_first_shard(self):
        s = agreed_to_let_in("J", "AB")
        assert s.record.shard == 2  # all that the controller knew when it said go
        s.evaluate("AB")
        s.train("ABJ")
        s.report("J")
        assert (s.roster(), s.record.first_shard, s.record.shard) == ("ABJ", 4, 7)

    def test_early_go_nothing_is_proposed_until_the_new_generation_has_committed(self):
        s = agreed_to_let_in("J", "A")
        s["A"].switch()
        s.arrive("K")
        s.talk()
        assert s.job.proposal is None
        s.train("AJ")
        s.report("A")
        assert s.job.proposal.members == ("A", "J", "K")

    def test_no_ack_a_leaver_is_still_there_if_its_successor_dies(self):
        s = retired("A", "AB")
        s.crash("B")
        s.talk()
        assert (s.roster(), s.steps("A"), s["A"].disband) == ("A", [2], True)

    def test_early_ack_a_leaver_is_released_by_the_first_ballot_without_it(self):
        s = retired("A", "AB")
        s["B"].switch()
        s.talk()
        assert (s.dismissal("A"), s.record.fence) == (None, "")
        s.train("B")
        s.talk()
        assert (s.dismissal("A"), s.happened("leave"), s.happened("recovery")) == (
            "RELEASED",
            [("A", "asked")],
            [],
        )

    @pytest.mark.parametrize("fault", ["fail", "crash"])
    def test_a_leaver_that_no_group_needs_any_more_disturbs_no_one(self, fault):
        s = Scene("AB")
        s["A"].leave("SIGTERM")
        s.talk()
        s.count("B", s.vote("AB"))
        s.train("B")
        s.report("B")
        getattr(s, fault)("A")
        s.talk()
        assert (list(s.record.members), s.happened("recovery")) == (["B"], [])
        assert s.steps("A") == [2 if fault == "fail" else 1]  # its release says that its last vote was committed

    def test_the_last_holder_hands_over_before_it_leaves(self):
        s = Scene("A")
        s.arrive("J")
        s["A"].leave("SIGTERM")
        s.talk()
        s.train("A")
        s.train("AJ")
        s.talk()
        s.train("AJ")
        s["A"].switch()
        s.train("J")
        s.talk()
        assert (s.roster(), s.steps("J"), s.dismissal("A")) == ("J", [5], "RELEASED")

    def test_when_all_leave_they_are_told_to_disband(self):
        s = Scene("ABC")
        for worker in "ABC":
            s[worker].leave("SIGTERM")
        s.talk()
        assert all(s[worker].disband for worker in "ABC")
        assert s.job.proposal is s.record.go is None
        s.quit("ABC")
        assert (s.record.stage, s.record.crashes) == (Stage.INTERRUPTED, 0)

    def test_an_operators_removal_outlasts_a_restart(self):
        s = Scene("AB")
        s.job.remove("B", s.now)
        s.flush()
        s.restart()
        s.reconnect("AB")
        s.talk()
        s.train("AB")
        s["B"].switch()
        s.train("A")
        s.talk()
        assert (s.happened("leave"), s.record.removals) == ([("B", "removed")], [])

    def test_a_worker_that_is_removed_before_it_has_joined_just_goes(self):
        s = Scene("A")
        s.arrive("J")
        s.job.remove("J", s.now)
        s.talk()
        assert (s.dismissal("J"), s["J"].leaving, s.job.proposal) == ("RELEASED", "removed by an operator", None)

    def test_a_go_outlasts_a_restart(self):
        s = agreed_to_let_in("J", "A")
        s.restart()
        s.train("AJ")
        s.reconnect("AJ")
        assert (s.roster(), s.record.fence) == ("AJ", "")

    def test_a_withdrawn_proposals_number_is_not_used_again(self):
        s = Scene("A")
        s.arrive("J")
        lost = s.job.proposal.number
        s.restart()
        s.reconnect("AJ")
        assert s.job.proposal.number > lost

    def test_a_leave_whose_builds_fail_is_retried_at_a_limited_rate(self):
        s = Scene("AB")
        s["B"].leave("SIGTERM")
        s.report("B")
        s.build("A", pb.Failure(cause=pb.Failure.OWN, reason="out of memory"))
        s.report("A")
        assert s.job.proposal is None
        s.wait(0.25)
        assert s.job.proposal.members == ("A",)


class TestRefusals:
    def test_a_joiner_that_differs_is_told_how(self):
        s = Scene("A", description={"seed": "1"})
        s.arrive("J", description={"seed": "2"})
        assert (s.dismissal("J"), s["J"].dismissal.reason) == ("REFUSED", "seed is 2 here, but 1 in the job")
        assert s.job.proposal is None

    def test_a_joiner_with_other_totals(self):
        s = Scene("A", total_steps=10)
        s.arrive("J", total_steps=20)
        assert s["J"].dismissal.reason == "epochs and max_steps come to 20 here, but 10 in the job"

    def test_a_job_that_has_not_trained_takes_a_corrected_script(self):
        s = Scene()
        s.arrive("A", description={"model": "wrong"})
        s.quit("A", pb.Failure.EXCEPTION, "ValueError")
        s.arrive("B", description={"model": "right"})
        assert (s.roster(), s.record.description, s.record.crashes) == ("B", {"model": "right"}, 0)

    def test_a_joiner_that_cannot_build_is_refused_and_the_job_is_undisturbed(self):
        s = Scene("A")
        s.arrive("J")
        for _ in range(2):
            s.build("J", UNREACHABLE)
            s.report("J")
        s.talk()
        assert (s.dismissal("J"), s["J"].dismissal.reason) == (
            "REFUSED",
            "no group could be built with it: no route",
        )
        assert s["A"].runs(1)

    def test_a_joiner_is_not_refused_for_the_fault_of_another(self):
        s = Scene("A")
        s.arrive("J")
        s.arrive("K")
        while not s.dismissal("J"):
            if "J" in s.job.proposal:
                s.build("A", pb.Failure(reason="a connection closed"))  # which points at no one
                s.report("A")
                s.deliver("J")
            else:
                s.talk()
                s.train("A")
                s.train("AK")
                s.report("A")
        s.talk()
        assert s.happened("refusal") == [("J", "unreachable")]
        assert "K" in s.record.members


class TestFinish:
    def test_local_leader_the_verdict_names_the_oldest_that_has_ended(self):
        s = Scene("ABC")
        s.count("BC", s.vote("ABC"))
        s["B"].end()
        s["C"].end()
        assert not s["B"].finished
        s.talk()
        assert [s[worker].verdict.leader for worker in "ABC"] == [False, True, False]
        assert s.steps("ABC") == [2, 2, 2]

    def test_all_must_end_one_members_break_finishes_the_job_for_all(self):
        s = Scene("AB")
        s["B"].end()
        s.vote("A")
        s.talk()
        assert s["A"].finished and s["B"].finished
        assert (s.steps("AB"), s.record.leader) == ([1, 1], "B")

    def test_leaver_never_leads_the_finish_overrides_a_leave(self):
        s = Scene("AB")
        s["A"].leave("SIGTERM")
        s.talk()
        s["A"].end()
        s.crash("B")
        s.talk()
        assert s["A"].finished and s["A"].verdict.leader

    def test_an_end_that_crosses_a_verdict_still_finishes_the_job(self):
        s = Scene("AB")
        s.fail("AB")
        s.report("AB")
        s["A"].end()
        s.talk()
        assert s["A"].finished and s["B"].finished

    def test_the_leader_is_the_same_after_a_restart(self):
        s = Scene("AB")
        s["A"].end()
        s["B"].end()
        s.report("AB")
        s.deliver("A")
        s.restart()
        s.wait(5)
        s.reconnect("B")
        s.deliver("B")
        assert s["A"].verdict.leader and s["B"].finished and not s["B"].verdict.leader

    @pytest.mark.parametrize(
        ("hello", "outcome"),
        [
            ({"total_steps": 1, "can_resume": True}, "FINISHED"),
            ({"total_steps": 5, "can_resume": False}, "FINISHED"),
            ({"total_steps": 5, "can_resume": True}, None),
        ],
    )
    def test_only_raised_totals_and_a_checkpoint_reopen_a_finished_job(self, hello, outcome):
        s = Scene("A", total_steps=1)
        s["A"].end()
        s.talk()
        s.arrive("B", **hello)
        assert s.dismissal("B") == outcome
        assert outcome or (s["B"].bootstrap.kind, s.record.total_steps) == (pb.Verdict.RESUME, 5)


class TestSilence:
    def test_a_frozen_member_is_evicted_after_one_lease(self):
        s = Scene("AB")
        s.cut_off.add("B")
        s.wait(0.75)
        assert not s.record.fence
        s.wait(0.25)
        s.talk()
        assert (s.roster(), s.happened("failure")) == ("A", [("B", "lease_expired")])

    def test_when_all_fall_silent_the_first_to_return_does_not_oust_the_rest(self):
        s = Scene("AB")
        s.cut_off.update("AB")
        s.wait(5)
        s.arrive("J")  # who can be heard, but is no holder
        s.talk("A")
        s.talk("ABJ")
        assert (s.roster(), s.happened("failure")) == ("AB", [])

    def test_never_give_up_after_a_long_time_all_are_evicted(self):
        s = Scene("A")
        s.cut_off.add("A")
        s.arrive("J", can_resume=True)
        s.wait(GRACE_LEASES)
        assert s.roster() == "A"
        s.wait(1)
        s.talk("AJ")
        assert (s.dismissal("A"), s["J"].bootstrap.kind) == ("EVICTED", pb.Verdict.RESUME)

    def test_for_closed_connections_one_lease_is_enough(self):
        s = Scene("AB")
        s.crash("AB")
        s.wait(0.75)
        assert s.record.stage is Stage.RUNNING
        s.wait(0.25)
        assert s.record.stage is Stage.INTERRUPTED

    def test_after_a_restart_every_member_has_a_full_lease(self):
        s = Scene("AB")
        s.now += 1000
        s.restart()
        s.reconnect("A")
        s.wait(0.75)
        s.reconnect("B")
        s.wait(2)
        assert (s.record.current.number, s.record.fence) == (1, "")


class TestRepeatedFailures:
    def test_a_member_that_keeps_breaking_its_group_is_left_out(self):
        s = Scene("ABC")
        s.train("ABC")
        for _ in range(STRIKE_LIMIT):
            assert s.roster() == "ABC"
            s.fail("A", pb.Failure.OWN, "a bad cable")
            s.talk()
        assert (s.roster(), s.happened("failure")) == ("BC", [("A", "breaks_group")])
        assert s["A"].dismissal.reason == "its group kept failing, last with A: a bad cable"

    def test_a_commit_wipes_the_slate(self):
        s = Scene("AB")
        for _ in range(3 * STRIKE_LIMIT):
            s.fail("A", pb.Failure.OWN)
            s.talk()
            s.train("AB")
        assert s.roster() == "AB"

    def test_the_one_that_the_others_cannot_reach_is_left_out(self):
        s = Scene("ABC")
        for _ in range(2):
            s.fail("BC", pb.Failure.UNREACHABLE, suspect=0)
            s.fail("A", pb.Failure.UNREACHABLE, suspect=1)
            s.talk()
        assert s.roster() == "BC"

    def test_a_member_that_stalls_in_its_own_code_is_left_out(self):
        s = Scene("ABC")
        s.fail("B", pb.Failure.TIMEOUT)
        s.report("B")
        s.deliver("A", busy=True)
        s.talk()
        assert (s.roster(), s.happened("failure")) == ("BC", [("A", "stalled")])

    def test_a_hang_inside_a_collective_is_not_blamed_on_the_one_that_timed_out(self):
        s = Scene("AB")
        for _ in range(2):
            s.fail("B", pb.Failure.TIMEOUT)
            s.talk()
        assert s.roster() == "B"

    def test_joiners_that_tire_of_waiting_cost_no_holder_its_place(self):
        s = Scene("AB")
        for joiner in "JKL":
            s.arrive(joiner)
            s.talk()
            s.fail(joiner, pb.Failure.TIMEOUT, suspect=0)
            s.report(joiner)
            s.deliver("A", busy=True)
            s.talk()
        assert (s.roster(), s.happened("failure")) == ("AB", [])

    def test_a_lone_member_that_keeps_failing_stops_the_job(self):
        s = Scene("A")
        for _ in range(STRIKE_LIMIT):
            s.fail("A", pb.Failure.OWN, "a bad cable")
            s.talk()
        assert s.dismissal("A") == "FAILED"
        assert "A: a bad cable" in s["A"].dismissal.reason

    def test_a_lone_member_whose_stream_keeps_breaking_does_not(self):
        s = Scene("A")
        for _ in range(3 * STRIKE_LIMIT):
            s.crash("A")
            s.reconnect("A")
            s.talk()
        assert s["A"].phase == pb.Status.RUNNING


class TestResume:
    def interrupted(self):
        s = Scene("A", total_steps=10)
        s.train("A")
        s.talk()
        s.crash("A")
        s.wait(1)
        return s

    def test_the_ledger_goes_back_to_the_checkpoint(self):
        s = self.interrupted()
        s.arrive("B", can_resume=True, total_steps=10)
        s.talk()
        assert s.record.step == 2  # B has not loaded anything yet
        s["B"].on_bootstrapped(Position(step=1, shard=1))
        s.talk()
        assert (s.record.step, s.record.shard, s["B"].verdict.kind) == (1, 1, pb.Verdict.RESUME)

    def test_without_a_checkpoint_the_job_fails_and_says_so(self):
        s = self.interrupted()
        s.arrive("B")
        assert s.dismissal("B") == "FAILED"
        assert "no worker has the state of step 2" in s["B"].dismissal.reason
        s.arrive("C", can_resume=True)
        assert s["C"].bootstrap.kind == pb.Verdict.RESUME

    def test_a_bootstrap_member_that_finds_no_checkpoint_fails_the_job(self):
        s = self.interrupted()
        s.arrive("B", can_resume=True)
        s.quit("B", pb.Failure.NO_STATE, "the folder is empty")
        assert s.happened("stop") == [("", "no_state")]

    def test_but_not_if_a_worker_with_the_state_has_come_back_meanwhile(self):
        s = self.interrupted()
        s.arrive("B", can_resume=True)
        s.arrive("C", can_resume=True, held_step=2, incarnation="first file")
        s.quit("B", pb.Failure.NO_STATE, "the folder is empty")
        assert (s.roster(), s.happened("stop")) == ("C", [])

    def test_totals_may_be_raised_while_the_dead_still_count_as_members(self):
        s = Scene("A", total_steps=10)
        s.crash("A")
        s.arrive("B", can_resume=True, total_steps=20)
        s.wait(1)
        assert (s.roster(), s.record.total_steps) == ("B", 20)

    def test_crashes_that_get_no_further_stop_the_job(self):
        s = Scene("A")
        for dying, fresh in zip("ABC"[:CRASH_LIMIT], "BCD", strict=True):
            s[dying].on_bootstrapped(Position(step=1, shard=1))
            s.quit(dying, pb.Failure.EXCEPTION, "ValueError: a bad sample")
            s.arrive(fresh, can_resume=True)
        assert s.dismissal("D") == "FAILED"
        assert "3 crashes without getting past step 1: ValueError: a bad sample" in s["D"].dismissal.reason

    def test_crashes_with_progress_between_them_do_not(self):
        s = Scene("ABCDE")
        for gone in range(1, 5):
            s.quit("ABCDE"[gone - 1], pb.Failure.EXCEPTION, "OSError")
            s.talk()
            s.train("ABCDE"[gone:])
        assert (s.roster(), s.record.stage) == ("E", Stage.RUNNING)


class TestLostFile:
    def back(self, s, worker, step, **hello):
        s.arrive(worker, can_resume=True, held_step=step, incarnation="first file", **hello)

    def test_the_workers_are_evicted_and_come_back_with_their_state(self):
        s = Scene("ABC")
        s.restart(lose_file=True)
        s.reconnect("AB")
        s.deliver("AB")
        assert s.dismissal("A") == s.dismissal("B") == "EVICTED"
        self.back(s, "a", 1, initial_workers=3)  # and does not wait for a third that is long gone
        self.back(s, "b", 1, initial_workers=3)
        assert (s["a"].bootstrap.kind, s.happened("interruption")) == (pb.Verdict.RESUME, [])
        assert s.job.proposal.members == ("a", "b")

    def test_newcomers_that_began_afresh_give_way_to_the_jobs_own_workers(self):
        s = Scene("A")
        s.restart(lose_file=True)
        s.arrive("N")
        self.back(s, "a", 7)
        s.talk()
        assert (s.dismissal("N"), s.roster(), s["a"].bootstrap.kind) == ("EVICTED", "a", pb.Verdict.RESUME)

    def test_a_build_from_before_is_not_taken_for_one_of_the_same_number(self):
        s = Scene("A")
        s.arrive("J")
        s.build("J")
        s.restart(lose_file=True)
        self.back(s, "a", 1)
        s.reconnect("J")
        s.deliver("J")
        assert s.dismissal("J") == "EVICTED"

    def test_an_older_copy_of_the_file_does_not_hang_the_job(self):
        s = Scene("AB")
        backup = s.stored
        s.fail("A")
        s.talk()
        s.stored = backup
        s.restart()
        s.reconnect("AB")
        s.deliver("AB")
        self.back(s, "a", 1)
        assert (s.dismissal("A"), s.dismissal("B"), s.roster()) == ("EVICTED", "EVICTED", "a")


def test_the_work_for_each_worker_does_not_grow_with_their_number():
    def play(size):
        members, joiners = [f"m{n}" for n in range(size)], [f"j{n}" for n in range(size)]
        s = Scene(members)
        for joiner in joiners:
            s.arrive(joiner)
        s.crash(members[:1])
        s.talk()  # a recovery, and a go for the joiners
        s.wait(1)
        s.crash(members[1:])
        s.talk()  # all are accounted for, and none is a holder
        s.wait(1)
        assert s.record.stage is Stage.INTERRUPTED
        s = Scene(members)
        for member in members:
            s[member].leave("SIGTERM")
        s.talk()
        s.wait(1)

    def lines_for_each(size):
        lines = itertools.count()

        def trace(frame, *_):
            if "elf_controller" in frame.f_code.co_filename:
                next(lines)
                return trace
            return None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            play(size)
        finally:
            sys.settrace(before)
        return next(lines) / size

    assert lines_for_each(256) < 1.1 * lines_for_each(16)
