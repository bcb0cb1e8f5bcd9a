"""One recipe, trained in plain PyTorch in one process, and with elf through two kills and a join."""

import enum
import numbers

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only
from torch.utils.data import TensorDataset, default_collate

import elf
from elf._base.seeding import derive_seed, seed_generators
from elf._data.schedule import BatchSchedule
from support.harness import await_go, kill
from support.regression import batches, sizes

SAMPLES = 25
SCHEDULE = {"batch_size": 8, "epochs": 3}  # each epoch's last batch is one sample, so some members have none


class Recipe:
    """A regression in float64. Subclasses change what they are about."""

    dtype, tolerance = torch.float64, 1e-8
    on_gpu = False  # whether CUDA takes paths of its own here
    in_parts = False  # whether the plain process, too, must go by micro-batches to get the same result
    unlike_plain = "nothing"  # the name of what is equal on all members, but not as in one process

    def __init__(self, device):
        torch.manual_seed(0)
        torch.backends.cudnn.allow_tf32 = False
        self.device, self.state, self.scaler, self.trainer = device, {}, None, None
        self.model = self.network().to(device, self.dtype)
        self.optimizers = self.optimize()

    def network(self):
        return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def optimize(self):
        return [self.adam(self.model.parameters())]

    def adam(self, parameters, **options):
        # With the usual eps, Adam would hide a gradient of the wrong scale, and magnify the rounding of a tiny one.
        return torch.optim.AdamW(parameters, lr=0.02, eps=0.1, weight_decay=0.1, **options)

    def inputs(self, *shape):
        return torch.randn(SAMPLES, *shape, dtype=self.dtype, generator=torch.Generator().manual_seed(0))

    def dataset(self):
        x = self.inputs(4)
        return TensorDataset(x, x.sum(1, keepdim=True).sin())

    def trainer_options(self):
        return {}

    def step_options(self):
        return {}

    def prepare(self, step):
        """Before the inner loop."""

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(self.model(x), y)

    def backward(self, batch, step):
        step.backward(self.loss(batch))

    def update(self, step):
        for optimizer in self.optimizers:
            optimizer.step()

    def check(self):
        """At the end: that the case which the recipe is about did occur."""

    def outcome(self):
        """Every number in the state, by its path."""
        self.check()
        holders = {"model": self.model, "scaler": self.scaler} | dict(enumerate(self.optimizers)) | self.state
        leaves, _ = tree_flatten_with_path({name: each.state_dict() for name, each in holders.items() if each})
        leaves = [(path, leaf.value if isinstance(leaf, enum.Enum) else leaf) for path, leaf in leaves]
        return {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor | numbers.Number)}


class _PlainStep:
    def __init__(self, index):
        self.index, self.loss, self.fraction = index, 0.0, 1.0

    def backward(self, loss, weight=None, inputs=None, retain_graph=None):
        loss = loss * self.fraction
        self.loss += loss.item()
        (self.scaler.scale(loss) if self.scaler else loss).backward(inputs=inputs, retain_graph=retain_graph)


def plain(actor, kind):
    recipe, losses = kind(actor.device), {}
    dataset, options = recipe.dataset(), SCHEDULE | recipe.step_options()
    collate = options.get("collate_fn", default_collate)
    schedule = {name: value for name, value in options.items() if name in BatchSchedule.__init__.__annotations__}
    for index, indices in enumerate(batches(len(dataset), **schedule)):
        step, size = _PlainStep(index), options["micro_batch_size"] if recipe.in_parts else len(indices)
        for optimizer in recipe.optimizers:
            optimizer.zero_grad()
        recipe.prepare(step)
        for start in range(0, len(indices), size):
            part = indices[start : start + size]
            step.scaler, step.fraction = recipe.scaler, len(part) / len(indices)
            batch = collate([dataset[i] for i in part])
            seed_generators(derive_seed(0, "forward", index, start), actor.device)
            recipe.backward(tree_map_only(torch.Tensor, lambda t: t.to(actor.device), batch), step)
        seed_generators(derive_seed(0, "after", index), actor.device)
        recipe.update(step)
        losses[index] = step.loss
    return recipe.outcome(), losses


def elastic(actor, kind, **trainer_options):
    recipe, losses = kind(actor.device), {}
    options = {"state": recipe.state, "scaler": recipe.scaler} | recipe.trainer_options() | trainer_options
    with elf.Trainer(recipe.model, recipe.optimizers, **options) as recipe.trainer:
        for step in recipe.trainer.steps(recipe.dataset(), **SCHEDULE | recipe.step_options()):
            recipe.prepare(step)
            for batch in step:
                recipe.backward(batch, step)
                actor.at("inside", step.index, recipe.trainer)
            recipe.update(step)
            losses[step.index] = step.loss
            actor.tell("step", (step.index, recipe.trainer.world_size))
            actor.at("after", step.index, recipe.trainer)
    return recipe.outcome(), losses


def disturbed(cluster, *arguments, function=elastic, **options):
    """Three workers, then two, then one, and another from step 7 on. Returns the last two once they have ended."""
    scripts = [{("inside", 2): kill}, {("inside", 4): kill}, {("after", 5): await_go}]
    *_, survivor = cluster.start(function, scripts, *arguments, **options)
    survivor.reached("after", 5)
    joiner = cluster.spawn(function, *arguments, **options)
    survivor.result(), joiner.result()
    assert sizes(survivor) == [3, 2, 1, 2]
    assert "drifted" not in survivor.output
    return survivor, joiner


def assert_same(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_as_plain(cluster, kind, **options):
    reference = cluster.spawn(plain, kind)
    (state, losses), (joiners_state, _) = (each.result() for each in disturbed(cluster, kind, **options))
    assert_same(joiners_state, state)
    expected_state, expected_losses = reference.result()
    assert_same(losses, expected_losses, kind.tolerance)
    assert_same(state, expected_state | {k: v for k, v in state.items() if kind.unlike_plain in k}, kind.tolerance)
    return state


def assert_as_plain_through_a_resume(cluster, kind):
    """Through two kills and a join, and then by two new workers from that run's checkpoint of step 9."""
    folder = cluster.folder / "checkpoints"
    options = {"checkpoint_dir": folder, "checkpoint_every": 9}
    state = assert_as_plain(cluster, kind, **options)
    max(folder.glob("step-*.pt")).unlink()
    for worker in [cluster.spawn(elastic, kind, initial_workers=2, job="resumed", **options) for _ in range(2)]:
        resumed, losses = worker.result()
        assert min(losses) == 9
        assert_same(resumed, state, kind.tolerance)
