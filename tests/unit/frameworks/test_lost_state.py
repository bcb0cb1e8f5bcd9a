"""State that elf cannot put together, or hand to a joiner, gets a warning that names it."""

import math
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from elf._frameworks.attributes import Attributes
from elf._frameworks.effects import TotalsCheck

TOTALS = {
    "sums": lambda owner: owner.sums.update(n=owner.sums["n"] + 1),
    "count": lambda owner: owner.count.add_(1),
    "recent": lambda owner: owner.recent.append(1),
    "meter.n": lambda owner: setattr(owner.meter, "n", owner.meter.n + 1),
}


def run_parts(part):
    owner = SimpleNamespace(sums={"n": 0}, count=torch.zeros(()), recent=deque(maxlen=9), meter=SimpleNamespace(n=0))
    check = TotalsCheck(owner, ())
    for _ in range(3):
        with check.around_part():
            part(owner)
    return owner


@pytest.mark.parametrize("name", TOTALS)
def test_a_total_that_parts_add_to(name):
    with pytest.warns(UserWarning, match=f"SimpleNamespace.{name} changes in a forward pass"):
        run_parts(TOTALS[name])


@pytest.mark.filterwarnings("error")
def test_what_the_first_part_sets_up_is_no_total():
    assert run_parts(lambda owner: vars(owner).setdefault("mask", torch.ones(3))).mask.all()


class Dotted(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"class": torch.optim.SGD},
        lambda: torch.optim.SGD,
        lambda: torch.eye(3).to_sparse(),
        lambda: Dotted(a=1),
        lambda: [math.nan, torch.tensor([math.nan]), np.array([math.nan, 1])],
    ],
)
def test_odd_values_that_do_not_change_are_left_alone(make):
    member, joiner = (Attributes(SimpleNamespace(value=make()), torch.nn.Linear(1, 1)) for _ in range(2))
    joiner.load_state_dict(state := member.state_dict())
    joiner.warn_of_missing(state)
    assert not any(state.values()) and not member.changed()


def test_a_flag_beside_a_file_stays_with_its_process(tmp_path):
    member, joiner = (Attributes(SimpleNamespace(), None) for _ in range(2))
    with open(tmp_path / "log", "w") as file:
        member._owner.writer = SimpleNamespace(file=file, is_on=True, lines=5)
        joiner._owner.writer = SimpleNamespace(file=None, is_on=False, lines=0)
        joiner.load_state_dict(member.state_dict())
    assert vars(joiner._owner.writer) == {"file": None, "is_on": False, "lines": 5}


def test_a_function_that_has_been_replaced():
    member, joiner = (Attributes(SimpleNamespace(criterion=F.mse_loss), None) for _ in range(2))
    member._owner.criterion = F.l1_loss
    with pytest.warns(UserWarning, match="criterion cannot be carried"):
        joiner.warn_of_missing(member.state_dict())
