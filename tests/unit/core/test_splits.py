"""Who goes on when members reach the controller, but not all of each other."""

import itertools

import pytest

from elf_proto import elf_pb2 as pb
from support.scene import Scene


def between(*sides):
    return " ".join(a + b for these, those in itertools.combinations(sides, 2) for a in these for b in those)


def attempts(s, cuts, **options):
    """How many fail until the members that are left can all reach each other."""
    return next(count for count in range(100) if not s.attempt_across(cuts, **options))


SHAPES = {
    "2|2": ("ABCD", between("AB", "CD"), "AB"),
    "2|2, interleaved": ("ABCD", between("AD", "BC"), "AD"),
    "2|3": ("ABCDE", between("AB", "CDE"), "CDE"),
    "3|2": ("ABCDE", between("ACE", "BD"), "ACE"),
    "1|2|3": ("ABCDEF", between("A", "BC", "DEF"), "DEF"),
    "rank 0 from all": ("ABCD", between("A", "BCD"), "BCD"),
    "the youngest from all": ("ABCD", between("D", "ABC"), "ABC"),
    "one link": ("ABCD", "BC", "ABD"),
    "two links of one": ("ABCD", "AB AC", "BCD"),
    "two separate links": ("ABCDE", "AB CD", "ACE"),
    "a pair": ("AB", "AB", "A"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_no_more_are_evicted_than_is_needed_whoever_reports_first(shape):
    workers, cuts, left = SHAPES[shape]
    for first in workers:
        s = Scene(workers)
        assert (attempts(s, cuts, first=first), s.roster()) == (2, left)
        assert s.happened("failure") == [(worker, "breaks_group") for worker in workers if worker not in left]


def test_the_reason_names_the_other_side():
    s = Scene("ABCD")
    attempts(s, between("AB", "CD"))
    assert s["C"].dismissal.reason == "the network is split: it cannot reach, or cannot be reached by, A, B"


def test_of_a_pair_the_one_that_cannot_be_reached_goes():
    s = Scene("AB")
    s.attempt_across("AB", first="B")
    s["B"].on_survey(s.record.current.number, [0])
    s.fail_build("B", pb.Failure.UNREACHABLE, suspect=0)
    s.talk()
    assert s.roster() == "B"


def test_a_split_that_heals_costs_no_one_and_ends_the_surveys():
    s = Scene("ABCD")
    s.attempt_across(between("AB", "CD"))
    s.train("ABCD")
    s.fail("A")
    s.talk()
    assert (s.roster(), s["A"].assignment.survey) == ("ABCD", False)


def test_a_split_at_the_start_leaves_the_job_to_the_larger_side():
    s = Scene()
    for worker in "ABCDE":
        s.arrive(worker, initial_workers=5)
    s.talk()
    attempts(s, between("AB", "CDE"))
    assert (s.roster(), s["C"].bootstrap.kind) == ("CDE", pb.Verdict.START)


def test_a_restart_of_the_controller_only_delays_the_verdict():
    s, cuts = Scene("ABCDE"), between("AB", "CDE")
    s.attempt_across(cuts)
    s.restart()
    s.reconnect("ABCDE")
    attempts(s, cuts)
    assert s.roster() == "CDE"


@pytest.mark.parametrize(("surveying", "left"), [("CDE", "CDE"), ("AB", "CDE"), ("none", "ACDE")])
def test_with_workers_of_an_earlier_release(surveying, left):
    s = Scene("ABCDE")
    attempts(s, "AB" if surveying == "none" else between("AB", "CDE"), surveying=surveying)
    assert s.roster() == left
