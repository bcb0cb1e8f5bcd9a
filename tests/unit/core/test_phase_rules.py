"""Who may join a job that has several phases."""

import pytest

from elf._protocol.member import Position
from support.scene import Scene


@pytest.fixture
def s():
    s = Scene("AB", phase=0)
    s.enter_phase("AB", 1)
    s.talk()
    return s


def join(s):
    s.talk()
    s.train(s.roster())
    s.talk()
    return s.record.go and "".join(s.record.go.members)


def test_one_that_is_behind_is_told_and_joins_once_it_has_caught_up(s):
    s.arrive("J", phase=0)
    assert s["J"].is_behind(0) and not join(s)
    s.enter_phase("J", 1, between=True)
    assert not join(s)
    s.enter_phase("J", 1)
    assert join(s) == "ABJ"


def test_one_that_is_ahead_waits_for_the_members(s):
    s.arrive("J", phase=2)
    assert not join(s) and not s["J"].is_behind(2)
    s.enter_phase("AB", 2)
    assert join(s) == "ABJ"


def test_a_proposal_does_not_outlast_its_phase(s):
    s.arrive("J", phase=1)
    assert s.job.proposal
    s.enter_phase("A", 2)
    s.talk()
    assert not s.job.proposal and s["J"].is_behind(1)


def test_nobody_is_sent_on_while_the_state_may_be_lost(s):
    s.crash("A")
    s.arrive("J", phase=0)
    assert not s["J"].is_behind(0)
    s.talk()
    assert s["J"].is_behind(0)


def test_one_between_phases_does_not_start_the_job():
    s = Scene()
    s.arrive("A", phase=1, between_phases=True)
    s.talk()
    assert not s.record.members
    s.enter_phase("A", 1)
    s.talk()
    s["A"].on_bootstrapped(Position(5, 5))
    assert (s.roster(), s.job.phase) == ("A", 1)


def test_a_restarted_controller_learns_the_phase_from_the_members(s):
    s.restart()
    s.reconnect("AB")
    s.talk()
    s.arrive("J", phase=0)
    assert s.job.phase == 1 and s["J"].is_behind(0)
