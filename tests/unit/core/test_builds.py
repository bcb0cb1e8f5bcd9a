"""Whose fault it is when a group cannot be built."""

import pytest

from elf._protocol.member import Position
from elf_proto import elf_pb2 as pb
from support.scene import Scene


def starting(workers, **hellos):
    s = Scene()
    for worker in workers:
        s.arrive(worker, initial_workers=len(workers), **hellos.get(worker, {}))
    s.talk()
    return s


def recovering(workers):
    s = Scene(workers + "Z")
    s.crash("Z")
    s.talk()
    return s


def fail_twice(s, worker):
    for _ in range(2):
        s.fail_build(worker)
        s.talk()


def assert_put_out(s, worker):
    assert [name for name, cause in s.happened("failure") if cause != "disconnected"] == [worker]
    assert s.dismissal(worker) == "EVICTED"
    assert "out of memory" in s[worker].dismissal.reason


@pytest.mark.parametrize("broken", "ABC")
class TestOneWorkersOwnFailure:
    def test_at_the_start(self, broken):
        s, others = starting("ABC"), "ABC".replace(broken, "")
        fail_twice(s, broken)
        assert_put_out(s, broken)
        assert (s.roster(), s[others[0]].bootstrap.kind) == (others, pb.Verdict.START)
        s[others[0]].on_bootstrapped(Position())
        s.train(others)
        assert s.steps(others) == [1, 1]

    def test_at_a_recovery(self, broken):
        s = recovering("ABC")
        fail_twice(s, broken)
        assert_put_out(s, broken)
        assert s.roster() == "ABC".replace(broken, "")

    @pytest.mark.parametrize("cause", [pb.Failure.OWN, pb.Failure.PEER])
    def test_with_peers_that_take_what_follows_for_their_own(self, broken, cause):
        s = recovering("ABC")
        for _ in range(2 if cause == pb.Failure.OWN else 10):
            for worker in "ABC":
                s[worker].on_built(s.record.current.number, pb.Failure(cause=cause, reason="out of memory"))
            s.report(broken)
            s.talk()
        assert_put_out(s, broken)

    def test_while_another_joins(self, broken):
        s = Scene("ABC")
        s.arrive("J")
        s.fail_build(broken)
        assert s.job.proposal.members == tuple("ABC")
        s.fail_build(broken)
        s.talk()
        s.wait(0.25)
        s.talk()
        assert_put_out(s, broken)
        assert "".join(s.record.go.members) == "ABCJ".replace(broken, "")

    def test_while_another_leaves(self, broken):
        s = Scene("ABCD")
        s["D"].leave("SIGTERM")
        s.report("D")
        for _ in range(2):
            s.fail_build(broken)
            s.wait(0.25)
        s.talk()
        assert_put_out(s, broken)

    @pytest.mark.parametrize("scene", [starting, recovering])
    def test_once_is_forgiven(self, broken, scene):
        s = scene("ABC")
        s.fail_build(broken)
        s.talk()
        assert (s.roster(), [s.dismissal(worker) for worker in "ABC"]) == ("ABC", [None] * 3)


def test_a_joiners_own_failure_refuses_it_alone():
    s = Scene("AB")
    s.arrive("J")
    s.arrive("K")
    s.fail_build("J")
    s.talk("ABK")
    s.train("AB")
    s.train("ABK")
    s.report("A")
    s.fail_build("J")
    s.talk()
    assert (s.roster(), s.happened("refusal"), s.happened("recovery")) == ("ABK", [("J", "unreachable")], [])
    assert "out of memory" in s["J"].dismissal.reason


def test_a_member_whose_build_fails_only_beside_a_joiner_stays():
    s = Scene("AB")
    s.arrive("J")
    for _ in range(4):
        s.fail_build("A", reason="Duplicate GPU detected")
        s.build("AB")
        s.report("AB")
    s.talk()
    assert (s.record.current.number, s.record.go, s.happened("failure")) == (1, None, [])
    assert s["J"].dismissal.reason == "no group could be built with it: A: Duplicate GPU detected"


def test_the_only_holder_stays_and_the_joiner_learns_whose_fault_it_is():
    s = Scene("A")
    s.arrive("J")
    s.fail_build("AAAA")
    s.talk()
    assert s["A"].runs(1)
    assert s["J"].dismissal.reason == "no group could be built with it: A: out of memory"


def test_a_convicted_member_stays_if_the_other_holder_dies_first():
    s = Scene("AB")
    s.arrive("J")
    s.fail_build("AA")
    s.crash("B")
    s.talk()
    assert s.roster() == "A"


@pytest.mark.parametrize("brings", [{"held_step": 7, "can_resume": True}, {"can_resume": True}])
def test_a_rank_0_that_alone_can_set_the_state_up_is_not_replaced(brings):
    s = starting("BCA", A=brings)
    fail_twice(s, "A")
    assert (s.roster(), s.dismissal("A")) == ("A", None)


def test_a_start_is_made_again_after_a_restart_of_the_controller():
    s = starting("ABC")
    s.restart()
    s.reconnect("ABC")
    fail_twice(s, "A")
    assert (s.roster(), s["B"].bootstrap.kind) == ("BC", pb.Verdict.START)


def test_failures_that_come_with_a_death_are_held_against_no_one():
    s = recovering("ABCDE")
    for dying in "ED":
        s.fail_build("A")
        s.crash(dying)
        s.talk()
    s.fail_build("B")
    s.talk()
    assert s.roster() == "ABC"


def test_a_build_that_times_out_is_not_blamed_on_a_member_in_its_own_code():
    s = recovering("ABC")
    s.fail_build("B", pb.Failure.TIMEOUT)
    s.deliver("A", busy=True)
    s.talk()
    assert s.roster() == "ABC"
