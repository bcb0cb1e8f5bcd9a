"""Ramps, lists of batches and skipped steps, against a plain loop."""

import itertools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import elf
from elf._data.indexed import IndexedSource
from elf._data.plan import Cursor
from elf._data.schedule import BatchSchedule


def source_of(length, **options):
    return IndexedSource(range(length), BatchSchedule(length, **options), torch.device("cpu"), {})


def plain_steps(length, size_of, first_step, epochs, max_steps, drop_last):
    index = first_step
    for epoch in range(epochs):
        left = list(range(length))
        while left and not (drop_last and len(left) < size_of(index)):
            if index == first_step + max_steps:
                return
            batch, left = left[: size_of(index)], left[size_of(index) :]
            yield index, epoch, batch
            index += 1


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data(), st.integers(6, 20), st.lists(st.integers(1, 6), min_size=1, max_size=4), st.booleans())
def test_the_steps_are_a_plain_loops_from_any_position(data, length, sizes, drop_last):
    def size_of(index):
        return sizes[index % len(sizes)]

    first_step, epochs, max_steps = (data.draw(st.integers(*bounds)) for bounds in ((0, 5), (1, 3), (1, 30)))
    skip = data.draw(st.sets(st.integers(0, 30), max_size=12))
    everything = list(plain_steps(length, size_of, first_step, epochs, max_steps, drop_last))
    assume(expected := [step for step in everything if step[0] not in skip])
    options = {"epochs": epochs, "max_steps": max_steps, "drop_last": drop_last, "skip": skip, "shuffle": False}
    options["batch_size"] = size_of if len(sizes) > 1 else sizes[0]
    source = source_of(length, **options)
    source.begin_at(first_step, 0)
    for step, following in itertools.zip_longest(expected, expected[1:]):
        position, source = source.state_dict(), source_of(length, **options)
        source.load_state_dict(position)
        batch = source.batch()
        assert not source.exhausted and (batch.step, batch.epoch, batch.indices()) == step
        assert batch.is_last == (not following)
        assert not following or batch.ends_epoch == (following[1] > step[1])
        source.advance()
    assert source.exhausted
    assert source.end() == (everything[-1][0] + 1, sum(len(step[2]) for step in expected))


def test_a_resume_asks_a_ramp_only_for_the_steps_from_there_on():
    asked = []
    source = source_of(1000, batch_size=lambda index: asked.append(index) or 7)
    source.load_state_dict(Cursor(step=10**7, epoch=70_000, offset=14)._asdict())
    assert source.batch().size == 7 and asked == [10**7]


def test_ten_million_steps_of_one_size_are_skipped_by_arithmetic(monkeypatch):
    source = source_of(1001, batch_size=10, skip=range(10**7), shuffle=False)
    monkeypatch.setattr(BatchSchedule, "after", None)
    epoch, batch = divmod(10**7, 101)
    assert source._schedule.upcoming(Cursor()) == Cursor(10**7, epoch, batch * 10)


def test_a_resume_may_take_the_steps_that_were_to_be_skipped():
    source, mended = source_of(50, batch_size=5, skip=[1, 2]), source_of(50, batch_size=5)
    source.advance()
    mended.load_state_dict(source.state_dict())
    assert (source.batch().step, mended.batch().step) == (3, 1)


def test_a_batch_sampler_can_give_the_batches():
    def batches(epoch, generator):
        return torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(range(9), generator=generator), 4, False)

    source, seen = source_of(9, batches=batches, epochs=2), []
    while not source.exhausted:
        seen.append(source.batch().indices())
        source.advance()
    assert list(map(len, seen)) == [4, 4, 1] * 2 and seen[:3] != seen[3:]
    assert sorted(itertools.chain(*seen[3:])) == list(range(9))


@pytest.mark.parametrize("skip", [range(3, 5), [4, 3, 3], torch.tensor([3, 4]), iter([3.0, 4]), {3: "a", 4: "b"}])
def test_skip_takes_any_collection(skip):
    assert source_of(9, batch_size=1, skip=skip).describe_plan(is_first=True, is_only=True)["skip"] == "3 to 4"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a batch_size, or batches"),
        ({"batch_size": lambda index: 2.5}, r"batch_size\(0\) must be a whole number"),
        ({"batch_size": lambda index: 10, "drop_last": True}, "fewer than batch_size"),
        ({"batch_size": 2, "batches": lambda *_: [[0]]}, "takes the place of batch_size"),
        ({"batches": [[0]]}, "must be a function"),
        ({"batches": lambda *_: [0, 1]}, "one list a batch"),
        ({"batches": lambda *_: [[0], []]}, "an empty batch, number 1"),
        ({"batches": lambda *_: []}, "has no samples"),
        ({"batches": lambda *_: [[9]]}, "batches gave the index 9"),
        ({"batch_size": 2, "skip": 3}, "a collection of step indices"),
        ({"batch_size": 2, "skip": [-1]}, "each index in skip"),
        ({"batch_size": 2, "skip": range(10**30)}, "more than 20,000,000"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(elf.UsageError, match=message):
        source_of(9, **options).batch()


def test_a_warm_up_gets_a_part_where_the_ramp_is_not_defined():
    source = source_of(100, batch_size={50: 8}.__getitem__)
    assert len(source.load_for_trial(None, lambda: 3)) == 2
    source.begin_at(50, 0)
    assert len(source.load_for_trial(None, lambda: 3)) == 3
