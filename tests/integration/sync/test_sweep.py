"""torch.nn, torch.nn.utils and torch.optim, class by class: one process's weights, or a word that says why not.

The classes that should be exact train side by side in one model, so a failure names each by its key in the state.
"""

import inspect
import re

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import elf
from support import zoo
from support.both_ways import Recipe, assert_as_plain_through_a_resume, elastic


def test_no_class_is_left_out():
    def names(module, base):
        return {name for name, kind in vars(module).items() if inspect.isclass(kind) and issubclass(kind, base)}

    layers = {*zoo.EXACT, *zoo.BATCH_NORMS, *zoo.RANDOM, *zoo.OTHER_MODULES}
    assert names(nn, nn.Module) <= layers
    assert names(optim, optim.Optimizer) <= {*zoo.OPTIMIZERS, *zoo.OTHER_OPTIMIZERS}
    assert set(lr_scheduler.__all__) - {"LRScheduler"} <= set(zoo.SCHEDULERS)


class Layers(Recipe):
    uses = zoo.EXACT | zoo.SPECTRAL

    def network(self):
        return nn.ModuleDict({name: make() for name, make in self.uses.items()})

    def loss(self, batch):
        return sum(use(batch[0]) for use in self.model.values())


class InMicroBatches:
    in_parts = True

    def step_options(self):
        return {"micro_batch_size": 2}


class LayersInMicroBatches(InMicroBatches, Layers):
    uses = zoo.EXACT | zoo.BATCH_NORMS | zoo.RANDOM | zoo.BY_FREQUENCY


class Updates(Layers):
    uses = dict.fromkeys([*zoo.OPTIMIZERS, *zoo.SCHEDULERS, *zoo.TOOLS], zoo.EXACT["Linear"])

    def optimize(self):
        model = self.model
        prune.identity(model["pruning again"].layer, "weight")
        sgds = {name: optim.SGD(model[name].parameters(), 0.1, momentum=0.9) for name in zoo.SCHEDULERS | zoo.TOOLS}
        self.state = {name: make(sgds[name]) for name, make in zoo.SCHEDULERS.items()}
        return [*sgds.values(), *(make(model[name].layer) for name, make in zoo.OPTIMIZERS.items())]

    def update(self, step):
        for name, tool in zoo.TOOLS.items():
            tool(self.model[name].layer)
        super().update(step)
        for name, scheduler in self.state.items():
            scheduler.step(*[step.loss] * (name == "ReduceLROnPlateau"))


class UpdatesInMicroBatches(InMicroBatches, Updates):
    pass


@pytest.mark.parametrize("kind", [Layers, LayersInMicroBatches, Updates, UpdatesInMicroBatches])
@pytest.mark.long
def test_one_processs_weights_through_kills_a_join_and_a_resume(cluster, kind):
    assert_as_plain_through_a_resume(cluster, kind)
    assert not re.search(r"\[warning\] (?!retrying)", cluster.processes[3].output)


def one_by_one(actor, names, micro_batch_size):
    """For each, the UsageError if there was one. A line in the output marks where each begins."""
    uses, errors = zoo.BATCH_NORMS | zoo.RANDOM | zoo.BY_FREQUENCY | zoo.SPECTRAL | zoo.MAX_NORM, {}
    for name in names:
        print(f"## {name}", flush=True)
        options = {"micro_batch_size": micro_batch_size, "max_steps": 2}
        kind = type("One", (Layers,), {"uses": {name: uses[name]}, "step_options": lambda _, given=options: given})
        try:
            elastic(actor, kind, job=name)
        except elf.UsageError as error:
            errors[name] = str(error)
    return errors


def run_one_by_one(cluster, names, micro_batch_size):
    return [cluster.spawn(one_by_one, list(names), micro_batch_size, initial_workers=2) for _ in range(2)]


@pytest.mark.parametrize(
    ("uses", "micro_batch_size", "alternative"),
    [
        (zoo.BY_FREQUENCY, None, "pass micro_batch_size"),
        (zoo.SPECTRAL, 2, "leave micro_batch_size unset"),
        (zoo.MAX_NORM, None, "weight.renorm_"),
        (zoo.MAX_NORM, 2, "weight.renorm_"),
    ],
    ids=["by frequency", "spectral norm", "max_norm", "max_norm in micro-batches"],
)
def test_what_cannot_be_one_processs_is_refused_by_name(cluster, uses, micro_batch_size, alternative):
    for worker in run_one_by_one(cluster, uses, micro_batch_size):
        for name in uses:
            assert f"{name}.layer" in worker.result()[name]
            assert alternative in worker.result()[name]


@pytest.mark.parametrize(("uses", "words"), [(zoo.BATCH_NORMS, "BatchNorm sees only"), (zoo.RANDOM, "random numbers")])
def test_without_micro_batches_the_log_says_what_depends_on_the_shares(cluster, uses, words):
    worker, _ = run_one_by_one(cluster, uses, None)
    assert not worker.result()
    logs = worker.output.split("## ")[1:]
    assert [log.splitlines()[0] for log in logs if f" {words}" in log and "micro_batch_size" in log] == list(uses)


@pytest.mark.parametrize("layer", [nn.LazyLinear(2), nn.LazyBatchNorm1d(affine=False)], ids=repr)
def test_what_can_never_train_is_refused_when_the_trainer_is_made(layer):
    with pytest.raises(elf.UsageError, match="lazy"):
        elf.Trainer(layer, optim.SGD([torch.zeros(1)]))
