"""Who may hold the Lease."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elf_controller._server.kubernetes.election import LEAD_SECONDS, LEASE_SECONDS, Election
from elf_controller._server.kubernetes.pods import OwnPod
from elf_proto._errors import UsageError


def test_a_lease_is_taken_if_it_is_free_or_has_been_seen_unchanged_for_long():
    assert Election("a").on_read("", "1", now=1000)
    a = Election("a")
    assert not a.on_read("b", "1", now=1000)
    assert not a.on_read("b", "2", now=1000 + LEASE_SECONDS)
    assert not a.on_read("b", "2", now=999 + 2 * LEASE_SECONDS)
    assert a.on_read("b", "2", now=1000 + 2 * LEASE_SECONDS)


def test_a_lead_ends_with_its_time_or_with_the_news_of_another_holder():
    a = Election("a")
    assert not a.leads(0)
    a.on_written(sent=0)
    assert a.leads(LEAD_SECONDS - 1) and not a.leads(LEAD_SECONDS)
    assert a.on_read("a", "1", now=1) and a.leads(1)
    assert not a.on_read("b", "2", now=2) and not a.leads(2)


def _rounds(election, lease, clock):
    """Yields wherever a request or its answer can be delayed."""
    while True:
        holder, version = lease
        yield
        if election.on_read(holder, str(version), sent := clock()):
            yield
            if lease[1] == version:
                lease[:] = election.identity, version + 1
                yield
                election.on_written(sent)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([0, 1, 4, 9, 16])), min_size=30, max_size=100))
def test_two_never_lead_at_once(schedule):
    lease, now = ["", 0], 0
    clocks = {"a": lambda: now, "b": lambda: 5000 + 1.2 * now}
    elections = {name: Election(name) for name in clocks}
    rounds = {name: _rounds(elections[name], lease, clocks[name]) for name in clocks}
    for name, delay in schedule:
        now += delay
        next(rounds[name])
        assert not all(elections[each].leads(clocks[each]()) for each in clocks)


@pytest.mark.parametrize("name", ["elf", "-0", "elf-2"])
def test_only_the_first_two_pods_are_candidates(name):
    assert OwnPod.parse("my-elf-1").peer == "my-elf-0"
    with pytest.raises(UsageError, match="two Pods"):
        OwnPod.parse(name)
