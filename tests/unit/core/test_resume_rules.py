"""How a job goes on once it has lost its members, or the controller its file."""

from elf._protocol.member import Position
from elf_controller._core.record import CRASH_LIMIT, Stage
from elf_proto import elf_pb2 as pb
from support.scene import Scene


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
