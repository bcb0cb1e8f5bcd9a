"""Scalars in an evaluation's lists keep their types, and travel together."""

from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

import elf
from elf._base import codec
from elf._data.loader import Loader
from elf._train.evaluation import IndexedEvaluation, Results

CPU = torch.device("cpu")


def evaluate(fn, version=2, length=1000):
    """The totals, and the message that carried them."""
    exchange = Mock(side_effect=lambda call, payload: [payload])
    results = Results(fn, 0, CPU)
    evaluation = IndexedEvaluation(Loader(range(length), CPU, {"collate_fn": list}), length, 100, 0, results)
    evaluation.run(Mock(rank=0, size=1, replica_size=1, error=None, version=version, exchange=exchange), lambda: None)
    return results.totals(), exchange.call_args.args[1]


def mixed(indices):
    return {
        "sum": np.float32(indices).sum(),
        "flat": list(np.float32(indices) / 3),
        "nested": [(np.int8(i % 100), None, i, {"hit": np.bool_(i % 2), "p": [np.float64(i), 0.5]}) for i in indices],
        "rare": [np.str_("a" * (indices[0] % 3)), np.datetime64(1, "D"), np.timedelta64(1, "s"), np.uint64(2**63)],
        "tensors": [*torch.tensor(indices), torch.tensor(0.5, dtype=torch.bfloat16)],
    }


def spelled(value):
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    return type(value), [spelled(item) for item in value] if isinstance(value, list | tuple) else repr(value)


def test_scalars_keep_their_types_and_take_one_tensor_for_each_type():
    with patch.object(codec, "allocate", side_effect=codec.allocate) as allocate:
        totals, _ = evaluate(mixed)
    assert len(codec.allocate(allocate.call_args.args[0], CPU)) < 20
    assert spelled(totals) == spelled(evaluate(mixed, version=1)[0])
    assert type(totals["sum"]) is float and type(totals["flat"][0]) is np.float32


def test_a_member_of_the_last_release_gets_what_it_can_read():
    _, message = evaluate(lambda indices: {"each": list(np.float32(indices))}, version=1, length=2)
    assert spelled(codec.loads(message, CPU)) == spelled({0: {"each": [np.float32(0), np.float32(1)]}})


def test_what_cannot_be_sent_is_named_by_its_own_place():
    with pytest.raises(elf.UsageError, match=r"result\[0\]\['each'\]\[1\] is a"):
        evaluate(lambda _: {"each": [np.float32(1), object()]})
