"""The code between two phases, in a process that has not trained the first. Each run is a job of one process."""

import copy
from contextlib import suppress

import pytest
import torch
from torch import nn

import elf
from support.regression import assert_close, dataset


class Masked(nn.Linear):
    mask = None

    def forward(self, x):
        return nn.functional.linear(x, self.weight if self.mask is None else self.weight * self.mask, self.bias)


class Run:
    """`between(run)` may change anything here. Calling it trains, and raises ZeroDivisionError before `crash_at`."""

    def __init__(self, between, folder=None, first_steps=4, rate=0.01, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(Masked(5, 300), nn.Tanh(), nn.Linear(300, 1)).double()
        self.optimizers, self.rate = [torch.optim.Adam(self.model.parameters(), 0.01)], rate
        self.losses, self.average = [], copy.deepcopy(self.model)
        self.state = {"bag": elf.State(losses=self.losses, seen={"steps": []}), "average": self.average}
        self.between, self.options = between, {"checkpoint_dir": folder, **options}
        self.first, self.second = {"max_steps": first_steps}, {"max_steps": 4}

    def __call__(self, crash_at=None):
        with elf.Trainer(self.model, self.optimizers, state=self.state, **self.options) as trainer:
            self.train(trainer.steps(dataset(), batch_size=8, final=False, **self.first), crash_at)
            self.between(self)
            self.train(trainer.steps(dataset(), **{"batch_size": 8} | self.second), crash_at)
        return {"weights": self.model.state_dict(), "losses": self.losses, "seen": self.state["bag"].seen}

    def train(self, steps, crash_at):
        for step in steps:
            self.state["bag"].seen["steps"].append(step.index)
            for x, y in step:
                step.backward((self.model(x) - y).square().mean() * (1 / (step.index != crash_at)))
            self.state.get("optimizer", self.optimizers[-1]).step()
            self.losses.append(step.loss)
            self.average[2].weight.detach().lerp_(self.model[2].weight.detach(), 0.5)


def crash(run, step=6):
    with suppress(ZeroDivisionError):
        run(crash_at=step)
        pytest.fail("it has not crashed")


def prune(run):
    run.model[0].mask = run.model[0].weight.detach().abs() > 0.2


def choose_by_the_losses(run):
    run.second["max_steps"] = len(run.losses) + 1


def replace_the_optimizer(run):
    run.optimizers[0] = torch.optim.SGD(run.model.parameters(), run.rate, momentum=0.9)


def add_an_optimizer(run):
    run.optimizers.append(torch.optim.SGD(run.model.parameters(), run.rate, momentum=0.9))


def hold_an_optimizer(run):
    run.state["optimizer"] = torch.optim.SGD(run.model.parameters(), run.rate, momentum=0.9)


NEW_OPTIMIZERS = [replace_the_optimizer, add_an_optimizer, hold_an_optimizer]


@pytest.mark.parametrize("between", [prune, choose_by_the_losses, *NEW_OPTIMIZERS])
def test_a_resume_ends_as_an_undisturbed_run(tmp_path, capsys, between):
    crash(Run(between, tmp_path))
    capsys.readouterr()
    assert_close(Run(between, tmp_path)(), Run(between)())
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("between", NEW_OPTIMIZERS)
def test_the_edited_rate_of_a_later_optimizer_is_named_and_can_win(tmp_path, capsys, between):
    crash(Run(between, tmp_path))
    crash(Run(between, tmp_path, rate=0.002), 7)
    assert "lr is 0.002 here, but 0.01 in the checkpoint" in capsys.readouterr().err
    (run := Run(between, tmp_path, rate=0.002, override_settings=True))()
    assert run.state.get("optimizer", run.optimizers[-1]).param_groups[0]["lr"] == 0.002


def test_a_new_limit_for_a_phase_that_is_over_gets_a_warning(tmp_path, capsys):
    crash(Run(prune, tmp_path))
    Run(prune, tmp_path, first_steps=5)()
    assert "has changed for a phase that is over" in capsys.readouterr().err


def test_so_does_a_copy_of_an_average_outside_the_state(tmp_path, capsys):
    Run(lambda run: setattr(run, "teacher", copy.deepcopy(run.average)), tmp_path)()
    assert "state['average'].2.weight" in capsys.readouterr().err


def test_a_fork_with_other_options_is_told_to_add_a_phase(tmp_path):
    crash(Run(prune, tmp_path / "run"))
    with pytest.raises(elf.Refused, match=r"batch_size is 9 here.*final=False, and add another"):
        Run(lambda run: run.second.update(batch_size=9), resume_from=tmp_path / "run")()
