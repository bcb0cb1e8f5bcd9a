"""Values come back from the codec as they went in, and what cannot is refused by its place."""

import enum
import json
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import elf
from elf._base import codec

CPU = torch.device("cpu")


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, set | frozenset):
        assert actual == expected
    else:
        assert repr(actual) == repr(expected)  # which tells -0.0 from 0.0, and takes a NaN for a NaN


def round_trips(value):
    return codec.loads(codec.dumps(value), CPU), codec.fill(codec.encode(value).copy(), CPU)


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
ARRAYS = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
VALUES = st.recursive(
    KEYS | st.floats() | st.complex_numbers() | st.sets(KEYS) | st.frozensets(KEYS) | ARRAYS | ARRAYS.map(np.transpose),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=["too_slow"])
@given(VALUES)
def test_random_values(value):
    for copy in round_trips(value):
        assert_identical(copy, value)


def test_every_other_kind_of_value():
    grid = torch.arange(24.0).view(1, 2, 3, 4)
    for value in [
        *(grid, grid[0, 0, 0, 1], grid[:0], grid.mT, grid[..., ::2], grid.expand(3, -1, -1, -1), grid.to_sparse()),
        *(grid.to(dtype) for dtype in (torch.bool, torch.uint16, torch.bfloat16, torch.complex64)),
        *((grid * 1j).conj(), torch.float16, torch.device("cuda:3")),
        *(np.float32(1.5), np.bool_(True), np.str_(""), np.array(["a", "bc"]), np.datetime64("2020-01-01")),
        *(bytearray(b"\0\xff"), b"", "\ud800", deque([1, 2], maxlen=3), Counter("aab"), OrderedDict(b=1, a=2)),
        {"tensor": 0},  # looks like a part of a skeleton
    ]:
        for copy in round_trips(value):
            assert_identical(copy, value)


def test_a_subclass_comes_back_as_the_plain_kind():
    value = [namedtuple("Point", "x y")(1, 2), defaultdict(list, a=[]), enum.IntEnum("Level", "LOW").LOW]
    assert_identical(round_trips(value)[0], [(1, 2), {"a": []}, 1])


def test_a_state_dict_keeps_its_ties_layouts_and_versions():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Conv2d(2, 2, 3), torch.nn.BatchNorm2d(2))
    model.to(memory_format=torch.channels_last)[1].weight = model[0].weight
    for copy in round_trips(model.state_dict()):
        assert_identical(copy, model.state_dict())
        assert copy["0.weight"] is copy["1.weight"]
        assert copy["0.weight"].is_contiguous(memory_format=torch.channels_last)
        assert copy._metadata == model.state_dict()._metadata


def test_filling_reuses_only_memory_that_fits():
    own = {"fits": torch.zeros(2), "longer": torch.zeros(3)}
    value = {"fits": torch.ones(2), "longer": torch.ones(2)}
    assert_identical(codec.fill(codec.encode(value), CPU, codec.by_path(codec.encode(own))), value)
    assert [tensor.tolist() for tensor in own.values()] == [[1, 1], [0, 0, 0]]


def test_what_cannot_be_encoded_is_named_by_its_place():
    loop = []
    loop.append(loop)
    for value, cause in [
        ({"a": [1, range(2)]}, "state['a'][1] is a range"),
        ([np.array([None])], "state[0] is a ndarray"),
        ([torch.empty(1, device="meta")], "state[0] is a Tensor"),
        (loop, "state contains itself"),
        (10**5000, "state cannot be written"),
    ]:
        with pytest.raises(elf.UsageError, match=re.escape(cause)):
            codec.encode(value, "state")


@pytest.mark.parametrize("tree", [{"pickle": "cos\nsystem"}, {"dtype": "load"}])
def test_decoding_builds_only_the_kinds_that_it_knows(tree):
    with pytest.raises(ValueError, match="is not a"):
        codec.decode(codec.Encoded(json.dumps({"tree": tree}).encode(), []))
