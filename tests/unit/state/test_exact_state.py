"""What a joiner or a resume gets is exactly what the holder has, over generated state."""

import collections
import enum
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

import elf
from elf._base import codec
from elf._data.indexed import IndexedSource
from elf._data.schedule import BatchSchedule
from elf._state import manager
from elf._state.checkpoints import Checkpointer
from elf._state.resume import Resume
from elf._state.training_state import TrainingState
from elf_proto._log import get_logger

CPU = torch.device("cpu")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
Pair = collections.namedtuple("Pair", "first second")
Level = enum.IntEnum("Level", "LOW HIGH")


class Row(list):
    pass


@st.composite
def tensors(draw, dtypes=(*FLOATS, torch.int8, torch.int64, torch.bool, torch.complex64)):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(draw(st.integers(0, 9))))
    return (values * 9).to(draw(st.sampled_from(dtypes))).permute(draw(st.permutations(range(len(shape)))))


KEYS = st.integers() | st.text(max_size=3) | st.tuples(st.integers()) | st.sampled_from(Level)
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
ARRAYS = arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
SEQUENCES = [list, tuple, Row, lambda items: collections.deque(items, 5)]
MAPPINGS = [dict, collections.OrderedDict, lambda items: collections.defaultdict(list, items)]
VALUES = st.recursive(
    PLAIN | KEYS | tensors() | ARRAYS | st.floats(width=32).map(np.float32) | st.sets(st.integers()) | st.binary(),
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in SEQUENCES),
        *(st.dictionaries(KEYS, inner, max_size=3).map(kind) for kind in MAPPINGS),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=5,
)


class Script:
    """What every worker builds."""

    def __init__(self, folder):
        self.model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 2))
        self.optimizer = torch.optim.SGD(self.model[0].parameters(), 0.1)
        self.notes = elf.State(value=None)
        training = TrainingState(self.model, self.optimizer, {"notes": self.notes}, None, sync_frozen=True)
        source = IndexedSource(range(4), BatchSchedule(4, batch_size=1), CPU, {})
        log = get_logger()
        self.checkpointer = Checkpointer(folder, log, lambda: None)
        resume = Resume(self.checkpointer, None, log)
        self.state = manager.StateManager(training, self.checkpointer, resume, log, portable=True)
        self.state.begin_phase(source, seed=0, final=True)

    def train(self, draw):
        """Changes all that training may."""
        model, optimizer = self.model, self.optimizer
        for module in model:
            module.train(draw(st.booleans())).to(draw(st.sampled_from(FLOATS)))
        if draw(st.booleans()):
            model[3] = nn.Linear(3, draw(st.integers(1, 4)))
        model[2].p, model.setting = draw(st.floats(0, 1)), draw(PLAIN | st.tuples(PLAIN))
        model[1].register_buffer("added", draw(tensors()), persistent=draw(st.booleans()))
        for index in draw(st.lists(st.sampled_from([1, 3]), unique=True)):
            optimizer.add_param_group({"params": model[index].parameters(), "lr": draw(st.floats(0, 1))})
        for group in optimizer.param_groups:
            group["note"] = draw(VALUES)
            for parameter in group["params"]:
                parameter.requires_grad_(draw(st.booleans()))
                optimizer.state[parameter] = {"step": draw(tensors()), "other": draw(VALUES)}
        self.notes.value = draw(VALUES)

    def everything(self):
        """Read from the live objects, not from the `state_dict`s that elf sends."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return {
            "parameters": [(name, each.detach(), each.requires_grad) for each, name in names.items()],
            "buffers": list(self.model.named_buffers()),
            "saved": list(self.model.state_dict()),
            "modes": [module.training for module in self.model.modules()],
            "attributes": [self.model[2].p, self.model.setting],
            "groups": [
                sorted((group | {"params": [names[each] for each in group["params"]]}).items())
                for group in self.optimizer.param_groups
            ],
            "state": {names[parameter]: state for parameter, state in self.optimizer.state.items()},
            "notes": self.notes.value,
        }


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    for name in ("maxlen", "default_factory"):
        assert getattr(actual, name, None) == getattr(expected, name, None)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | collections.deque):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    else:
        assert actual == expected


def join(holder, joiner):
    received = codec.copy_into(holder.state._capture(live=True), CPU, joiner.state._overwrite())
    joiner.state._restore(joiner.state._decode(received), live=True)


def resume(holder, joiner):
    holder.state.save_in_background()
    holder.checkpointer.wait()
    assert joiner.state.bootstrap(None)


@pytest.mark.parametrize("carry", [join, resume])
@settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=["too_slow"])
@given(data=st.data())
def test_generated_state_arrives_exactly(tmp_path_factory, carry, data):
    folder = tmp_path_factory.mktemp("run")
    holder, joiner = Script(folder), Script(folder)
    holder.state.bootstrap(None)
    holder.train(data.draw)
    carry(holder, joiner)
    assert_identical(joiner.everything(), holder.everything())


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"activation": nn.ReLU()}

    def set_extra_state(self, state):
        pass


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("model", "['model']['_extra_state']['activation'] is a ReLU"),
        ("optimizer", "['param_groups'][0]['rule'] is a function"),
        ("state", "state['notes']['seen'] is a range"),
    ],
)
def test_what_cannot_be_carried_is_refused_when_the_trainer_is_made(tmp_path, place, words):
    model = (WithExtraState if place == "model" else nn.Linear)(1, 1)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "rule": join if place == "optimizer" else None}])
    state = {"notes": elf.State(seen=range(2) if place == "state" else None)}
    with pytest.raises(elf.UsageError, match=re.escape(words)):
        elf.Trainer(model, optimizer, state=state, checkpoint_dir=tmp_path)


def test_what_an_optimizer_makes_in_its_first_step_is_refused_then(tmp_path):
    model, steps = nn.Linear(1, 1), 0
    optimizer = torch.optim.SGD(model.parameters())
    with (
        pytest.raises(elf.UsageError, match=r"\['solver'\] is a range"),
        elf.Trainer(model, optimizer, checkpoint_dir=tmp_path) as trainer,
    ):
        for step in trainer.steps(torch.ones(5, 1), batch_size=1, epochs=1):
            for x in step:
                step.backward(model(x).mean())
            optimizer.state[model.weight]["solver"] = range(2)
            steps += 1
    assert steps == 1
