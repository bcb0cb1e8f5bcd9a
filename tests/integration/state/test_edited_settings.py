"""A resume under a script whose optimizer or scheduler has been edited. Each run is a job of one process."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import elf
from elf._state import schedulers as fast
from support.regression import dataset


def warm_then_cosine(optimizer, n):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=n // 4), schedulers.CosineAnnealingLR(optimizer, n)]
    return schedulers.SequentialLR(optimizer, parts, [n // 4])


class Halving(schedulers.LRScheduler):
    def __init__(self, optimizer, every):
        self.every = every
        super().__init__(optimizer)

    def get_lr(self):
        return [rate / 2 ** (self.last_epoch // self.every) for rate in self.base_lrs]


# Each with a setting `n`, which is 12 at first and 30 after the edit.
SCHEDULERS = {
    "T_max": lambda o, n: schedulers.CosineAnnealingLR(o, n, 1e-4),
    "total_iters": lambda o, n: schedulers.LinearLR(o, 1, 0.1, n),
    "step_size": lambda o, n: schedulers.StepLR(o, n // 4, 0.5),
    "milestones": lambda o, n: schedulers.MultiStepLR(o, [n // 4, n // 2]),
    "gamma": lambda o, n: schedulers.ExponentialLR(o, 1 - 1 / n),
    "power": lambda o, n: schedulers.PolynomialLR(o, 40, n / 10),
    "T_0": lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, n // 10, 2),
    "total_steps": lambda o, n: schedulers.OneCycleLR(o, 0.1, total_steps=2 * n),
    "total_size": lambda o, n: schedulers.CyclicLR(o, 0.001, 0.1, n // 3),
    "lr_lambda": lambda o, n: schedulers.LambdaLR(o, lambda step: 1 - step / (2 * n)),
    "_milestones": warm_then_cosine,
    "_schedulers.1.gamma": lambda o, n: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, 3), schedulers.ExponentialLR(o, 1 - 1 / n)]
    ),
    "every": lambda o, n: Halving(o, n // 4),
    "the class": lambda o, n: schedulers.CosineAnnealingLR(o, 30) if n == 12 else schedulers.LinearLR(o, 1, 0.1, 30),
}


def run(folder, steps, make=None, n=12, by_hand=None, override=False, turns=None, **settings):
    """Each step's settings. `turns(index)` names the schedulers that are stepped then."""
    model = torch.nn.Linear(5, 1, dtype=torch.float64)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
    optimizer, seen = torch.optim.AdamW(groups, **{"lr": 0.02} | settings), {}
    state = made if isinstance(made := make(optimizer, n) if make else {}, dict) else {"scheduler": made}
    with elf.Trainer(model, optimizer, state=state, checkpoint_dir=folder, override_settings=override) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=steps):
            for x, y in step:
                step.backward((model(x) - y).square().mean())
            seen[step.index] = [[each["lr"], each["weight_decay"], *each["betas"]] for each in optimizer.param_groups]
            optimizer.step()
            for scheduler in map(state.get, turns(step.index) if turns else state):
                scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
            if step.index == by_hand:
                optimizer.param_groups[0]["lr"] *= 0.1
    assert optimizer.state[model.weight]["step"] == steps
    return seen


def assert_goes_on_as(resumed, expected):
    torch.testing.assert_close(resumed, {index: expected[index] for index in range(10, 20)}, rtol=1e-10, atol=1e-18)


@pytest.mark.parametrize("by_formula", [False, True])
@pytest.mark.parametrize("setting", SCHEDULERS)
def test_with_override_each_step_has_the_edited_scripts_settings(tmp_path, monkeypatch, setting, by_formula):
    monkeypatch.setattr(fast, "_STEPS_TO_REPLAY", 0 if by_formula else 100)
    edited = {"make": SCHEDULERS[setting], "n": 30, "lr": 0.01, "weight_decay": 0.3}
    run(tmp_path, 10, SCHEDULERS[setting])
    assert_goes_on_as(run(tmp_path, 20, **edited, override=True), run(None, 20, **edited))


@pytest.mark.parametrize("setting", SCHEDULERS)
def test_without_it_each_change_is_named(tmp_path, capsys, setting):
    make = SCHEDULERS[setting]
    run(tmp_path, 5, make)
    run(tmp_path, 10, make)
    assert "other settings" not in capsys.readouterr().err
    resumed = run(tmp_path, 20, make, n=30, weight_decay=0.3)
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "other settings" in line)
    assert setting in warning and "weight_decay in group 0 is 0.3 here, but 0.01 in the checkpoint" in warning
    if setting not in ("lr_lambda", "the class"):  # which no checkpoint holds
        assert_goes_on_as(resumed, run(None, 20, make))


def plateau(optimizer, n):
    return schedulers.ReduceLROnPlateau(optimizer, patience=3, min_lr=1 / n**9)


def warm_up_and(main):
    """In the dict's order the warm-up is last."""
    return lambda o, n: {"main": main(o, n), "warm": schedulers.LambdaLR(o, lambda step: min(1, (step + 1) / 4))}


LOOPS = {
    "by hand": {"by_hand": 3},
    "a plateau": {"make": plateau},
    "by hand, beside a scheduler": {"make": SCHEDULERS["gamma"], "by_hand": 3},
    "a warm-up, then a plateau": {"make": warm_up_and(plateau), "turns": lambda i: ["warm" if i < 3 else "main"]},
    "a warm-up, then a cosine": {
        "make": warm_up_and(SCHEDULERS["T_max"]),
        "turns": lambda i: ["warm" if i < 3 else "main"],
    },
    "two in every step": {
        "make": lambda o, n: {"a": SCHEDULERS["gamma"](o, n), "b": schedulers.CosineAnnealingLR(o, n, 0.003)},
        "turns": lambda i: "ba",
    },
}


@pytest.mark.parametrize("loop", LOOPS)
def test_what_the_loop_does_to_the_rate_is_found_out(tmp_path, loop):
    run(tmp_path, 10, **LOOPS[loop])
    edited = LOOPS[loop] | {"n": 30, "lr": 0.01}
    assert_goes_on_as(run(tmp_path, 20, **edited, override=True), run(None, 20, **edited))


def test_or_else_the_option_is_refused(tmp_path):
    options = LOOPS["two in every step"] | {"by_hand": 3}
    run(tmp_path, 10, **options)
    with pytest.raises(elf.UsageError, match=r"cannot tell how the loop steps state\['a'\] and state\['b'\]"):
        run(tmp_path, 20, **options, n=30, override=True)


def test_a_cosine_that_has_reached_zero_is_extended(tmp_path):
    def make(optimizer, n):
        return schedulers.CosineAnnealingLR(optimizer, n)

    run(tmp_path, 10, make, n=10)
    assert_goes_on_as(run(tmp_path, 20, make, n=20, override=True), run(None, 20, make, n=20))


def test_a_beta_is_changed_under_a_scheduler_that_moves_the_other(tmp_path):
    edited = {"make": SCHEDULERS["total_steps"], "betas": (0.9, 0.95)}
    run(tmp_path, 10, edited["make"])
    assert_goes_on_as(run(tmp_path, 20, **edited, override=True), run(None, 20, **edited))


@pytest.mark.parametrize(
    ("first", "second"),
    [("T_max", "_milestones"), ("_milestones", "lr_lambda"), ("gamma", "total_steps"), ("total_steps", "T_max")],
)
def test_a_scheduler_is_replaced_by_any_other(tmp_path, first, second):
    run(tmp_path, 10, SCHEDULERS[first])
    assert_goes_on_as(run(tmp_path, 20, SCHEDULERS[second], override=True), run(None, 20, SCHEDULERS[second]))


def test_one_that_cannot_take_the_checkpoints_state_needs_the_option(tmp_path):
    run(tmp_path, 10, SCHEDULERS["T_max"])
    with pytest.raises(
        elf.CheckpointError, match=r"SequentialLR of LinearLR, CosineAnnealingLR here.*override_settings"
    ):
        run(tmp_path, 20, warm_then_cosine)


def test_a_checkpoint_beyond_the_scripts_end_gets_a_warning(tmp_path, capsys):
    run(tmp_path, 10)
    model = torch.nn.Linear(5, 1, dtype=torch.float64)
    optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
    with elf.Trainer(model, optimizer, checkpoint_dir=tmp_path) as trainer:
        assert not list(trainer.steps(dataset(), batch_size=8, max_steps=6))
    assert "beyond the end of these steps" in capsys.readouterr().err


def test_the_option_changes_nothing_in_a_script_that_is_as_it_was(tmp_path):
    options = {"make": SCHEDULERS["gamma"], "by_hand": 3}
    run(tmp_path, 10, **options)
    assert_goes_on_as(run(tmp_path, 20, **options, override=True), run(None, 20, **options))


def test_a_change_that_lost_is_still_one_at_the_next_resume(tmp_path):
    make = SCHEDULERS["T_max"]
    run(tmp_path, 5, make)
    run(tmp_path, 10, make, n=30)
    assert_goes_on_as(run(tmp_path, 20, make, n=30, override=True), run(None, 20, make, n=30))


@pytest.mark.parametrize("setting", ["T_max", "T_0", "lr_lambda", "_milestones"])
def test_a_scheduler_reaches_step_ten_million_without_taking_the_steps(monkeypatch, setting):
    scheduler = SCHEDULERS[setting](torch.optim.SGD([torch.zeros(1)], 0.1), 10**6)
    calls, update = [], schedulers._update_param_group_val
    monkeypatch.setattr(schedulers, "_update_param_group_val", lambda *given: calls.append(update(*given)))
    fast.fast_forward(scheduler, 10**7)
    assert scheduler.last_epoch == 10**7 and len(calls) <= 2
