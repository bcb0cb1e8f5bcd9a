"""Who is let in and let go, and when. Where a rule has a short name, the test's name begins with it."""

import pytest

from elf_controller._core.record import Stage
from elf_proto import elf_pb2 as pb
from support.scene import Scene, agreed_to_let_in

UNREACHABLE = pb.Failure(cause=pb.Failure.UNREACHABLE, reason="no route")


def retired(leaver, workers):
    """The leaver has been switched out and has said so. The others have yet to start a batch without it."""
    s = Scene(workers)
    s[leaver].leave("SIGTERM")
    s.talk()
    s.train(workers)
    assert s[leaver].switch()
    s.talk()
    return s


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
