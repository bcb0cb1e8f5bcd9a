import copy
from collections import defaultdict, deque

import pytest

from elf._state.bags import mark, rewind


def grow(value):
    if isinstance(value, dict):
        for each in value.values():
            grow(each)
        value["new"] = 1
    elif not isinstance(value, int):
        (value.add if isinstance(value, set) else value.append)(-1)


@pytest.mark.parametrize(
    "value",
    [[], list(range(5000)), dict.fromkeys(range(5000), 0), {1}, deque([1, 2], 2), defaultdict(list, val=[1])],
    ids=lambda value: f"{type(value).__name__} of {len(value)}",
)
def test_what_has_grown_in_place_is_rewound(value):
    bag = {"value": value, "count": 1}
    before, marked = copy.deepcopy(bag), mark(bag)
    grow(bag)
    assert rewind(marked) == before != bag
    assert type(rewind(marked)["value"]) is type(value)
