"""Loading in the worker's own process, and moving a part to the device."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.utils._pytree import register_pytree_node
from torch.utils.data import Dataset

from elf._data.loader import Loader, Request
from support.regression import SAMPLES, dataset


class Recorded(Dataset):
    def __init__(self):
        self.data, self.loaded = dataset(), []

    def __getitem__(self, index):
        self.loaded.append(index)
        return self.data[index]


def test_a_preloaded_part_is_used_once_and_its_failure_waits_until_it_is_due():
    data = Recorded()
    loader = Loader(data, torch.device("cpu"), {})
    for preloaded, loaded in [(1, 1), (2, 3), (SAMPLES, 4)]:
        loader.preload(Request(0, [preloaded]))
        assert loader.load(Request(0, [loaded]), iter(()))[0].equal(dataset()[[loaded]][0])
    assert data.loaded == [1, 2, 3, SAMPLES, 4]
    loader.preload(Request(0, [SAMPLES]))
    with pytest.raises(IndexError):
        loader.load(Request(0, [SAMPLES]), iter(()))


def to_another_device(batch):
    return Loader([0], torch.device("meta"), {"collate_fn": lambda _: batch}).load(Request(0, [0]), iter(()))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    tokens: torch.Tensor
    text: str


def test_nested_batches_move_to_the_device_and_keep_their_types():
    one = torch.ones(1)
    packed = torch.nn.utils.rnn.pack_sequence([one])
    batch = collections.OrderedDict(
        pair=Pair(one, [one, (one, 3)]), record=Record(one, "a"), view=types.MappingProxyType({"x": one}), packed=packed
    )
    moved = to_another_device(batch)
    pair, record, view, packed = moved.values()
    assert all(t.is_meta for t in (pair.left, pair.right[0], pair.right[1][0], record.tokens, view["x"], packed.data))
    assert (type(moved), type(pair.right), type(pair.right[1])) == (collections.OrderedDict, list, tuple)
    assert (pair.right[1][1], record.text) == (3, "a")
    assert batch["pair"].left is one


def test_a_size_and_an_ordered_dicts_attributes_survive_the_move():
    batch = collections.OrderedDict(x=torch.ones(1), size=torch.Size([2, 3]))
    batch.origin = "a"
    moved = to_another_device(batch)
    assert (moved["x"].is_meta, moved["size"].numel(), moved.origin) == (True, 6, "a")


class Tokens(list):
    pass


class Features(dict):
    pass


class Graph:
    def __init__(self, nodes, name):
        self.nodes, self.name = nodes, name


register_pytree_node(Graph, lambda graph: ([graph.nodes], graph.name), lambda leaves, name: Graph(*leaves, name))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Tokens([x]), lambda batch: batch[0]),
        (lambda x: Features(x=x), lambda batch: batch["x"]),
        (lambda x: collections.UserDict(x=x), lambda batch: batch["x"]),
        (lambda x: collections.defaultdict(list, x=x), lambda batch: batch["x"]),
        (lambda x: collections.deque([x]), lambda batch: batch[0]),
        (lambda x: Graph(x, "a"), lambda batch: batch.nodes),
        (lambda x: Features(x=Tokens([Graph(collections.deque([x]), "a")])), lambda batch: batch["x"][0].nodes[0]),
    ],
    ids=["list subclass", "dict subclass", "UserDict", "defaultdict", "deque", "pytree node", "one in another"],
)
def test_other_containers_move_to_the_device_too(wrap, unwrap):
    batch = wrap(torch.ones(1))
    moved = to_another_device(batch)
    assert type(moved) is type(batch)
    assert unwrap(moved).is_meta and unwrap(batch).is_cpu
