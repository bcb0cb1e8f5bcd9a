"""Code before the inner loop changes the model, and the step is then cut short."""

import signal

import pytest

from support.both_ways import Recipe, assert_same, elastic, plain
from support.harness import await_workers, freeze


class ChangedBeforeTheInnerLoop(Recipe):
    def optimize(self):
        self.model[0].requires_grad_(False)
        return [self.adam(self.model[2].parameters())]

    def prepare(self, step):
        self.weight = 1 + step.index
        self.model[2].bias.detach().mul_(0.9)
        if step.index == 7:
            self.optimizers[0].add_param_group({"params": self.model[0].requires_grad_(True).parameters()})

    def loss(self, batch):
        return super().loss(batch) * self.weight


@pytest.mark.parametrize("returns_at", [6, 7])
def test_an_evicted_worker_comes_back_in_a_step_whose_first_lines_it_has_not_run(make_cluster, device, returns_at):
    cluster, kind = make_cluster(device=device, lease=2), ChangedBeforeTheInnerLoop
    scripts = [{("after", returns_at - 2): await_workers(2)}, {("inside", 1): freeze}]
    stayed, returned = cluster.start(elastic, scripts, kind)
    stayed.reached("after", returns_at - 2)
    returned.signal(signal.SIGCONT)
    assert_same(stayed.result(), cluster.spawn(plain, kind).result(), kind.tolerance)
    assert_same(returned.result()[0], stayed.result()[0])
    assert returned.told("step")[1] == (returns_at, 2) and "drifted" not in stayed.output


def fail(actor, trainer):
    raise OSError


def test_a_resume_from_within_a_step_says_if_it_changes_the_model_twice(cluster, tmp_path):
    for kind, warnings in [(ChangedBeforeTheInnerLoop, 1), (Recipe, 0)]:
        options = {"checkpoint_dir": tmp_path / kind.__name__, "job": kind.__name__}
        assert isinstance(cluster.spawn(elastic, kind, script={("inside", 4): fail}, **options).error(), OSError)
        resumed = cluster.spawn(elastic, kind, **options)
        assert min(resumed.result()[1]) == 4
        assert resumed.output.count("has changed the model again") == warnings


SWAPS = {
    "in place": lambda parameter: parameter.data.mul_(0.99),
    "by assignment": lambda parameter: setattr(parameter, "data", parameter.data * 0.99),
    "not at all": lambda parameter: None,
}


def interrupted(actor, swap, error, **options):
    class InAnEvaluation(Recipe):
        def prepare(self, step):
            if step.index == 5:
                for parameter in self.model.parameters():
                    SWAPS[swap](parameter)
                raise error

    return elastic(actor, InAnEvaluation, **options)


@pytest.mark.parametrize(
    ("swap", "error", "resumes_at"),
    [("in place", OSError, 3), ("by assignment", SystemExit(1), 3), ("not at all", OSError, 5)],
)
def test_weights_that_are_left_swapped_in_are_not_saved_as_the_jobs(
    make_cluster, device, tmp_path, swap, error, resumes_at
):
    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 3}
    crashed = make_cluster(device=device).spawn(interrupted, swap, error, **options)
    crashed.exit_code()
    cluster = make_cluster(device=device)
    state, losses = cluster.spawn(elastic, Recipe, **options).result()
    assert_same(state, cluster.spawn(plain, Recipe).result()[0], Recipe.tolerance)
    assert min(losses) == resumes_at
    assert crashed.output.count("no checkpoint is written") == (resumes_at < 5)
