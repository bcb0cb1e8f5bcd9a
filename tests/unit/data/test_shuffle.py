"""The lazy shuffle, and the schedule of steps that is made from it."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elf._data.shuffle import Shuffle
from support.regression import batches

NINE_BILLION = 9_000_000_000
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("length", [1, 2, 3, 255, 256, 257, 1024, 1025, 8191, 8193, 65_537])
def test_lengths_around_the_edges_give_a_permutation(length):
    assert sorted(Shuffle(length, 0, 0)[:]) == list(range(length))


@quick
@given(st.integers(1, 30_000), st.integers(0, 2**64), st.integers(0, 1000), st.data())
def test_any_length_gives_a_permutation_in_whatever_pieces_it_is_read(length, seed, epoch, data):
    whole, shuffle = Shuffle(length, seed, epoch)[:], Shuffle(length, seed, epoch)
    assert sorted(whole) == list(range(length))
    for start, count in data.draw(st.lists(st.tuples(st.integers(0, length), st.integers(0, 9000)), max_size=4)):
        assert shuffle[start : start + count] == whole[start : start + count]


def test_the_order_for_a_seed_never_changes():
    """A job that resumes under a later release depends on these values."""
    assert list(batches(10, batch_size=10, epochs=2)) == [
        [4, 1, 9, 7, 6, 5, 3, 0, 8, 2],
        [5, 1, 6, 2, 7, 4, 9, 3, 8, 0],
    ]
    assert next(batches(50_000, batch_size=5, seed=1)) == [14235, 21684, 31353, 18706, 24210]
    assert next(batches(NINE_BILLION, batch_size=3)) == [6239393209, 3368092381, 4678336612]
    assert Shuffle(NINE_BILLION, 0, 0)[-2:] == [7879517067, 1741469107]


def test_nine_billion_samples_are_spread_evenly_and_cost_no_memory():
    tracemalloc.start()
    try:
        indices = np.concatenate(list(batches(NINE_BILLION, batch_size=1000, max_steps=20)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 << 20
    assert len(set(indices)) == 20_000
    assert np.bincount(indices // (NINE_BILLION // 10)).tolist() == pytest.approx([2000] * 10, rel=0.1)
    assert abs(np.corrcoef(indices[:-1], indices[1:])[0, 1]) < 0.03


def test_every_order_of_a_tiny_dataset_is_about_as_likely():
    counts = collections.Counter(tuple(Shuffle(3, 0, epoch)[:]) for epoch in range(240))
    assert counts.keys() == set(itertools.permutations(range(3)))
    assert all(20 < count < 60 for count in counts.values())


@quick
@given(st.integers(1, 60), st.integers(1, 70), st.booleans())
def test_each_epoch_has_each_sample_once(length, batch_size, shuffle):
    steps = list(batches(length, batch_size=batch_size, epochs=2, shuffle=shuffle))
    full, rest = divmod(length, batch_size)
    assert list(map(len, steps)) == 2 * ([batch_size] * full + [rest] * (rest > 0))
    indices = list(itertools.chain(*steps))
    assert sorted(indices[:length]) == sorted(indices[length:]) == list(range(length))


def test_the_options_of_a_schedule():
    assert list(batches(5, batch_size=2, epochs=2, shuffle=False, drop_last=True)) == [[0, 1], [2, 3]] * 2
    assert list(batches(3, batch_size=2, epochs=9, max_steps=3, shuffle=False)) == [[0, 1], [2], [0, 1]]
    repeats = batches(5, batch_size=2, epochs=2, order=lambda epoch, _: [4] + [epoch] * (epoch + 1))
    assert list(repeats) == [[4, 0], [4, 1], [1]]
