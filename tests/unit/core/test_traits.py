"""Workers whose settings or data differ. A worker with no traits is one of an earlier release."""

import math

import pytest

from elf_proto import elf_pb2 as pb
from support.scene import Scene


def rate(value, **more):
    return [pb.Trait(name="lr", value=value, **more)]


def sample(*numbers):
    return [pb.Trait(name="sample 3", numbers=numbers)]


def start(*hellos):
    s = Scene()
    for worker, hello in zip("ABCDE", hellos, strict=False):
        s.arrive(worker, initial_workers=len(hellos), **hello)
    s.talk()
    return s


def join(s, worker, traits):
    s.arrive(worker, traits=traits)
    s.talk()
    return s.dismissal(worker)


def test_a_joiner_that_differs_is_refused_with_the_setting():
    s = Scene("A", traits=rate("0.1"))
    assert join(s, "J", rate("0.2")) == "REFUSED"
    assert s["J"].dismissal.reason == "lr is 0.2 here, but 0.1 in the job"
    assert (s.record.last_number, s.happened("refusal")) == (1, [("J", "mismatch")])


@pytest.mark.parametrize(
    ("ours", "theirs", "outcome"),
    [
        ([1, 2], [1, 2.000001], None),
        ([1, 2], [1, 2.1], "REFUSED"),
        ([1, 2], [1], "REFUSED"),
        ([math.nan, math.inf, 1], [math.nan, math.inf, 1], None),
        ([math.inf, 1], [math.inf, 2], "REFUSED"),
        ([math.inf], [1], "REFUSED"),
        ([math.nan], [1], "REFUSED"),
    ],
)
def test_numbers_are_compared_up_to_rounding(ours, theirs, outcome):
    assert join(Scene("A", traits=sample(*ours)), "J", sample(*theirs)) == outcome


def test_an_advisory_difference_is_one_warning():
    s = Scene("A", traits=rate("0.1", advisory=True))
    assert join(s, "J", rate("0.2", advisory=True)) is None
    assert (s.happened("warning"), s.record.go.members) == ([("J", "mismatch")], ("A", "J"))


@pytest.mark.parametrize(
    ("rates", "roster"),
    [("12", "A"), ("122", "BC"), ("212", "AC"), ("123", "A"), ("12333", "CDE"), ("-12", "AB"), ("-122", "ACD")],
)
def test_at_the_start_the_majority_is_believed_or_else_the_first(rates, roster):
    s = start(*[{"traits": rate(each) if each != "-" else []} for each in rates])
    assert s.roster() == roster
    assert len(s.happened("refusal")) == len(rates) - len(roster)


def test_so_it_is_about_the_number_of_steps():
    assert start({"total_steps": 5}, {"total_steps": 9}, {"total_steps": 9}).roster() == "BC"


@pytest.mark.parametrize("brings", [{"held_step": 7, "can_resume": True}, {"can_resume": True}])
def test_no_majority_outvotes_the_only_worker_that_can_set_the_state_up(brings):
    assert start({"traits": rate("1")}, {"traits": rate("1")}, {"traits": rate("2"), **brings}).roster() == "C"


@pytest.mark.parametrize(("ours", "theirs"), [([], rate("1")), (rate("1"), []), (rate("1"), sample(1))])
def test_what_only_one_side_gives_is_no_difference(ours, theirs):
    assert join(Scene("A", traits=ours), "J", theirs) is None


def test_a_trait_that_the_oldest_member_lacks_is_compared_with_the_next():
    s = start({"traits": rate("1")}, {"traits": rate("1") + sample(1)})
    assert join(s, "J", rate("1") + sample(2)) == "REFUSED"


def test_joiners_are_compared_with_each_other_where_no_member_can_say():
    s = Scene("A")
    s.restart()
    for worker, value in zip("JKL", "122", strict=True):
        s.arrive(worker, traits=rate(value))
    s.reconnect("A")
    s.talk()
    assert (s.record.go.members, s.dismissal("J")) == (("A", "K", "L"), "REFUSED")


def test_after_a_restart_joiners_wait_to_be_compared_with_the_members():
    s = Scene("A", traits=rate("1"))
    s.restart()
    for worker, value in zip("JKL", "122", strict=True):
        s.arrive(worker, traits=rate(value))
    s.reconnect("A")
    s.talk()
    assert (s.record.go.members, s.dismissal("K"), s.dismissal("L")) == (("A", "J"), "REFUSED", "REFUSED")


def test_a_resume_may_change_them_even_while_the_dead_still_count_as_members():
    s = Scene("A", traits=rate("1"))
    s.crash("A")
    s.arrive("B", can_resume=True, traits=rate("2"))
    s.wait(1)
    assert (s.roster(), s.happened("refusal")) == ("B", [])
