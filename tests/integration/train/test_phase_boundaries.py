"""What must come through the end of a phase, where members have not all run the same lines."""

import copy
import signal

import pytest
import torch
from torch import nn

import elf
from elf._comm.group import Group
from support.harness import await_go, kill, terminate
from support.regression import assert_close, dataset, sizes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.temperature = nn.Linear(5, 3), nn.Linear(3, 1), 1.0

    def forward(self, x):
        return self.head(self.body(x).tanh()) / self.temperature


def train(actor, **options):
    """Its script's actions at "top" and "middle" may answer "break". The second phase learns from an average."""
    torch.manual_seed(0)
    model = Net().double()
    optimizer = torch.optim.SGD([{"params": each.parameters()} for each in (model.body, model.head)], 0.1)
    state = {"average": elf.State(bias=0.0)}

    def fit(step, target):
        for x, y in step:
            step.backward((model(x) - target(x, y)).square().mean())
        optimizer.step()
        actor.tell("step", (step.index, trainer.world_size))

    with elf.Trainer(model, optimizer, state=state, **options) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=8, final=False):
            if actor.at("top", step.index, trainer) == "break":
                break
            fit(step, lambda x, y: y)
            model.temperature *= 0.9
            del optimizer.param_groups[1 + (step.index < 2) :]
            if actor.at("middle", step.index, trainer) == "break":
                break
            state["average"].bias += model.body.bias.sum().item()
        state["teacher"] = copy.deepcopy(model).requires_grad_(False)
        model.head = nn.Linear(3, 1).double()
        optimizer.add_param_group({"params": model.head.parameters()})
        for step in trainer.steps(dataset(), batch_size=8, max_steps=8):
            fit(step, lambda x, y: state["teacher"](x) + state["average"].bias)
            actor.at("later", step.index, trainer)
    return model.state_dict()


def breaks(actor, trainer):
    return "break"


@pytest.fixture
def alone(cluster):
    return lambda script=None: cluster.spawn(train, script=script, env={"ELF_CONTROLLER": ""}).result()


def test_a_joiner_and_a_resume_get_what_the_earlier_loop_has_changed(make_cluster, alone, tmp_path):
    cluster, options = make_cluster(), {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 1}
    a = cluster.spawn(train, script={("later", 8): await_go, ("later", 13): kill}, **options)
    a.reached("later", 8)
    joiner = cluster.spawn(train, script={("later", 13): kill}, **options)
    assert a.exit_code() == joiner.exit_code() == -signal.SIGKILL and sizes(a) == [1, 2]
    assert "drift" not in a.output + joiner.output
    assert_close(make_cluster().spawn(train, **options).result(), alone())


def test_the_lines_behind_one_members_break_leave_no_trace(cluster, alone):
    script = {("middle", 4): breaks}
    for process in cluster.start(train, [{}, script, {}]):
        assert_close(process.result(), alone(script))


def test_a_break_before_the_inner_loop_on_one_member_costs_only_that_one(cluster, alone):
    a, odd, b = cluster.start(train, [{}, {("top", 4): breaks}, {}])
    assert isinstance(odd.error(), elf.Evicted) and "did not end the phase" in str(odd.error())
    assert_close([a.result(), b.result()], [alone()] * 2)


def test_nor_does_one_that_is_being_switched_out_take_the_others_along(cluster, alone):
    leaver, a = cluster.start(train, [{("middle", 2): terminate, ("middle", 3): breaks}, {}])
    assert leaver.exit_code() == 143
    assert_close(a.result(), alone())


def test_a_break_at_a_step_that_has_a_checkpoint_is_saved_too(make_cluster, alone, tmp_path):
    options, script = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 4}, {("top", 4): breaks}
    make_cluster().spawn(train, script=script | {("later", 5): kill}, **options).exit_code()
    assert_close(make_cluster().spawn(train, **options).result(), alone(script))


def fail_to_hear_the_barrier(actor, trainer):
    """The others pass it."""
    exchange = Group.exchange

    def once(group, call, *rest):
        answers = exchange(group, call, *rest)
        if call.startswith("step "):
            Group.exchange = exchange
            group.fail("a split barrier")
        return answers

    Group.exchange = once


def evaluate_other_weights(actor, trainer):
    weight = trainer._training.model.body.weight.detach()
    weight.neg_()
    actor.tell("totals", trainer.evaluate(range(4), lambda part: {"seen": part.tolist()}, micro_batch_size=1))
    weight.neg_()


def test_weights_that_are_swapped_in_to_evaluate_first_are_not_taken_for_damage(cluster, alone):
    script = {("top", 4): evaluate_other_weights}
    for process in cluster.start(train, [script, script | {("middle", 3): fail_to_hear_the_barrier}], drift_every=1):
        assert_close(process.result(), alone())
        assert process.told("totals") == [{"seen": [0, 1, 2, 3]}] and "drift" not in process.output
