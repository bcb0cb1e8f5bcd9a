"""A batch is divided evenly, or by speed once one member keeps the rest waiting."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elf._data.shares import LoadBalancer


def members(size, micro_batch_size=None, balance=True):
    return [LoadBalancer(rank, range(size), micro_batch_size, balance=balance) for rank in range(size)]


def samples(everyone, batch_size):
    return [sum(map(len, shares.share(batch_size).parts)) for shares in everyone]


def run(everyone, seconds_a_sample, batch_size, steps=10):
    """Returns how often the shares changed."""
    changes = 0
    for _ in range(steps):
        for shares, count, seconds in zip(everyone, samples(everyone, batch_size), seconds_a_sample, strict=True):
            shares.record(count * seconds)
        paces = [shares.pace() for shares in everyone]
        (changed,) = {shares.rebalance(paces, batch_size) for shares in everyone}
        changes += changed
    return changes


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.floats(1e-4, 10), min_size=1, max_size=8),
    st.integers(1, 100),
    st.integers(1, 100),
    st.none() | st.integers(1, 12),
)
def test_whatever_the_speeds_the_parts_cover_a_batch_once_and_in_order(seconds, batch_size, last_size, micro):
    everyone = members(len(seconds), micro)
    run(everyone, seconds, batch_size, steps=20)
    for size in (batch_size, last_size):
        shares = [each.share(size) for each in everyone]
        parts = [part for share in shares for part in share.parts]
        assert list(itertools.chain(*parts)) == list(range(size))
        assert all(
            parts[share.first] == share.parts[0] and share.total == len(parts) for share in shares if share.parts
        )
        assert sum(bool(share.parts) for share in shares) == min(len(shares), -(-size // (micro or 1)))
        if micro:
            assert [part.start for part in parts] == list(range(0, size, micro))


def test_shares_begin_even():
    assert samples(members(3), 8) == [3, 3, 2]
    assert samples(members(3), 2) == [1, 1, 0]
    assert samples(members(3, micro_batch_size=4), 14) == [8, 4, 2]


def test_a_slow_member_gets_less_until_it_recovers():
    everyone = members(3)
    assert run(everyone, [0.01, 0.03, 0.01], 70, steps=50) == 1
    assert samples(everyone, 70) == [30, 10, 30]
    assert run(everyone, [0.01, 0.01, 0.01], 70, steps=50) == 1
    assert samples(everyone, 70) == [23, 24, 23]


def test_a_member_that_crawls_keeps_enough_to_be_measured():
    everyone = members(2)
    run(everyone, [0.01, 100], 90)
    assert samples(everyone, 90) == [80, 10]


@pytest.mark.parametrize(
    ("seconds", "balance"),
    [([0.01, 0.012], True), ([1e-5, 1e-4], True), ([0.01, 0.1], False)],
    ids=["a small difference", "a wait too short to matter", "switched off"],
)
def test_shares_stay_even(seconds, balance):
    assert run(members(2, balance=balance), seconds, 64, steps=30) == 0


def test_one_held_up_step_changes_nothing():
    everyone = members(2)
    assert run(everyone, [0.01, 5], 64, steps=1) + run(everyone, [0.01, 0.01], 64, steps=19) == 0
