"""Failures and the finish, on the two sides' logic. Where a rule has a short name, the test's name begins with it."""

import itertools
import sys

import pytest

from elf._protocol.member import Position
from elf_controller._core.failures import STRIKE_LIMIT
from elf_controller._core.leases import GRACE_LEASES
from elf_controller._core.record import Stage
from elf_proto import elf_pb2 as pb
from support.scene import Scene, agreed_to_let_in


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
