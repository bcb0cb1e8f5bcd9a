"""What only a worker can see: alerts, hangs in its own code, and an early end."""

import pytest

from elf_controller._core.record import Stage
from elf_proto import elf_pb2 as pb
from support.scene import LEASE, Scene


class TestAlerts:
    def test_each_is_one_event_however_often_it_is_sent(self):
        s = Scene("AB")
        s["B"].alert("not_finite", "the loss is nan")
        s.report("BB")
        s["B"].alert("of a later release", "something else")
        s.talk()
        assert s.happened("error") == [("B", "not_finite"), ("B", "other")]
        assert not s["B"].status().alerts

    def test_a_restart_loses_none_and_repeats_none_that_was_acknowledged(self):
        s = Scene("A")
        s["A"].alert("not_finite", "")
        s.talk()
        s.restart()
        s["A"].alert("checkpoint", "")
        s.reconnect("A")
        s.talk()
        assert s.happened("error") == [("A", "not_finite"), ("A", "checkpoint")]
        assert not s["A"].status().alerts

    def test_one_that_comes_with_the_farewell_is_heard(self):
        s = Scene("AB")
        s["B"].alert("checkpoint", "")
        s.quit("B")
        assert s.happened("error") == [("B", "checkpoint")]

    def test_one_that_comes_after_the_finish_is_heard(self):
        s = Scene("A")
        s["A"].end()
        s.talk()
        s["A"].alert("checkpoint", "")
        s.talk()
        assert s.happened("error") == [("A", "checkpoint")]


def stick(s, workers, stack="train.py:7 in load"):
    for worker in workers:
        s[worker].on_stuck(stack)
        s.report(worker)


class TestHangs:
    def test_when_all_are_stuck_the_job_stops_with_the_rarest_stack_first_and_can_resume(self):
        s = Scene("ABC")
        stick(s, "AB")
        assert s.record.stage is Stage.RUNNING  # C may be of an earlier release, or about to time them out
        stick(s, "C", "train.py:9 in log")
        s.talk()
        assert (s.happened("stop"), s.dismissal("A")) == ([("", "hang")], "FAILED")
        assert "C at train.py:9 in log; A, B at train.py:7 in load" in s["A"].dismissal.reason
        s.arrive("D", can_resume=True)
        assert (s.roster(), s.record.stage) == ("D", Stage.RUNNING)

    def test_one_that_has_moved_on_does_not_count(self):
        s = Scene("AB")
        stick(s, "A")
        stick(s, "A", "")
        stick(s, "B")
        assert s.record.stage is Stage.RUNNING

    def test_a_restart_does_not_hide_it(self):
        s = Scene("AB")
        stick(s, "A")
        s.restart()
        s["B"].on_stuck("train.py:7 in load")
        s.reconnect("AB")
        assert s.happened("stop") == [("", "hang")]

    def test_nor_does_the_death_of_the_one_that_was_not_stuck(self):
        s = Scene("AB")
        stick(s, "A")
        s.crash("B")
        s.talk()
        assert s.happened("stop") == [("", "hang")]

    def test_nor_a_joiner_that_waits_for_them(self):
        s = Scene("AB")
        s.arrive("J")
        s.talk()
        stick(s, "AB")
        assert s.happened("stop") == [("", "hang")]

    @pytest.mark.parametrize("gone", [False, True])
    def test_nor_a_leaver_that_is_switched_out(self, gone):
        s = Scene("AB")
        s["A"].leave("SIGTERM")
        s.talk()
        s.train("AB")
        assert s["A"].switch() and s["B"].switch()
        s.talk()
        if gone:
            s.quit("A")
        stick(s, "B")
        assert s.happened("stop") == [("", "hang")]

    def test_a_leaver_that_still_waits_for_a_stuck_member_times_it_out_with_its_stack(self):
        s = Scene("AB")
        s["A"].leave("SIGTERM")
        s.talk()
        stick(s, "B")
        s.fail("A", pb.Failure.TIMEOUT)
        s.report("A")
        s.deliver("B", busy=True)
        s.talk()
        assert (s.happened("stop"), s.happened("failure")) == ([], [("B", "stalled")])
        assert s["B"].dismissal.reason.endswith("at train.py:7 in load")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("total", "reason"),
    [
        (5, "B ended the job early, at step 1 of 5, and leads"),
        (1, "B reached the end, and leads"),
        (0, "B reached the end, and leads"),
    ],
)
def test_an_early_finish_names_who_ended_it(total, reason, restarts):
    s = Scene("AB", total_steps=total)
    s["B"].end()
    s.report("B")
    if restarts:
        s.restart()
        s.reconnect("AB")
    s.talk()
    assert [event.reason for event in s.events if event.kind == "finish"] == [reason]


class TestADebugger:
    @staticmethod
    def stopped():
        s = Scene("AB")
        s["A"].on_debugger(True)
        s.talk()
        return s

    def test_holds_the_verdict_back_and_its_member_is_not_blamed_however_often(self):
        s = Scene("AB")
        for generation in range(1, 5):
            s["A"].on_debugger(True)
            s.talk()
            s.fail("B", pb.Failure.TIMEOUT, suspect=0)
            s.report("B")
            s.deliver("A", busy=True)
            s.wait(40 * LEASE)
            assert (s.record.current.number, s.job.in_debugger()) == (generation, ["A"])
            s["A"].on_debugger(False)
            s.talk()
        assert (s.roster(), s.record.fence, s.happened("failure")) == ("AB", "", [])

    def test_ends_with_its_process(self):
        s = self.stopped()
        s.crash("A")
        s.talk()
        assert (s.roster(), s.job.in_debugger()) == ("B", [])
