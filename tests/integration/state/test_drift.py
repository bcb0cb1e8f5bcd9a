"""Members whose weights have drifted apart are found, and repaired from the majority before anyone relies on them."""

import re

import pytest
import torch

import elf
from elf._state.drift import DriftCheck
from support.devices import also_on_fake_nccl
from support.harness import Trap, await_go
from support.regression import STEPS, assert_close, assert_finished, plain, train


def flip_a_bit(actor, trainer):
    trainer._training.model[2].weight.detach().view(torch.int64)[0, 3] ^= 1


def disturb(actor, trainer):
    trainer._training.model[2].weight.detach().add_(1)


def swap_two_rows(actor, trainer):
    weight = trainer._training.model[0].weight.detach()
    weight[[0, 1]] = weight[[1, 0]]


def disturb_and_break(actor, trainer):
    disturb(actor, trainer)
    return "break"


def repairs(workers):
    return {found for each in workers for found in re.findall(r"drifted=(\w+) tensors=(\S+) count=1", each.output)}


@also_on_fake_nccl
def test_drift_by_one_bit_is_named_and_repaired(any_cluster):
    workers = any_cluster.start(train, [{}, {}, {("after", 7): flip_a_bit}], drift_every=5)
    assert_finished(workers)
    (line,) = [line for line in workers[0].output.splitlines() if "drifted" in line]
    assert re.search(r"drifted=w2 tensors=2.weight count=1 source=w0", line)
    assert "drifted" in workers[2].output and "drifted" not in workers[1].output


@pytest.mark.parametrize(
    ("step", "damage", "tensor"),
    [(9, disturb, "2.weight"), (9, swap_two_rows, "0.weight"), (STEPS - 1, swap_two_rows, "0.weight")],
)
def test_the_majority_overrules_rank_0(any_cluster, tmp_path, step, damage, tensor):
    workers = any_cluster.start(train, [{("after", step): damage}, {}, {}], drift_every=5, checkpoint_dir=tmp_path)
    assert_finished(workers)
    assert_close(elf.load_checkpoint(tmp_path)["model"], plain())
    assert repairs(workers) == {("w0", tensor)}
    assert not any_cluster.alerts("no_majority")


@pytest.mark.parametrize("drift_every", [100, None])
def test_a_member_that_breaks_out_is_compared_before_it_can_lead(cluster, drift_every):
    workers = cluster.start(train, [{("after", 6): disturb_and_break}, {}, {}], drift_every=drift_every)
    assert_finished(workers, max_steps=7)
    assert repairs(workers) == {("w0", "2.weight")}


@pytest.mark.parametrize("step", [9, STEPS - 1])
def test_with_no_majority_an_event_says_so(cluster, step):
    workers = cluster.start(train, [{}, {("after", step): disturb}], drift_every=5)
    assert_finished(workers)
    (event,) = cluster.alerts("no_majority")
    assert "no majority: 1 of 2 have those of w0" in event.reason
    assert "[error] no majority" in workers[0].output


def test_a_joiner_is_not_seeded_by_a_damaged_holder(cluster):
    script = {("after", 3): await_go, ("before", 3): Trap(DriftCheck, "senders", disturb)}
    workers = cluster.start(train, [script, {}, {}])
    workers[0].reached("after", 3)
    workers.append(cluster.spawn(train))
    assert_finished(workers)
    assert repairs(workers) == {("w0", "2.weight")}
