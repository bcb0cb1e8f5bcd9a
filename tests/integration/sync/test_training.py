"""What people do with DDP works, and gives the state and the losses of one plain process."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, WeightedRandomSampler

import elf
from support.both_ways import SAMPLES, Recipe, assert_as_plain, assert_same, disturbed, elastic
from support.devices import also_on_fake_nccl

RECIPES = []


def recipe(kind):
    RECIPES.append(kind)
    return kind


# Data

Pair = collections.namedtuple("Pair", "left right")


@recipe
class NestedBatchesFromLoaderProcesses(Recipe):
    on_gpu = True

    def dataset(self):
        return [{"x": Pair(x[:2], [x[2:]]), "y": y.numpy(), "name": "text"} for x, y in super().dataset()]

    def step_options(self):
        return {"num_workers": 2, "prefetch_factor": 3, "pin_memory": True, "persistent_workers": True}

    def loss(self, batch):
        assert batch["name"] == ["text"] * len(batch["y"])
        return super().loss((torch.cat([batch["x"].left, *batch["x"].right], 1), batch["y"]))


@recipe
class HuggingFaceDataset(Recipe):
    def dataset(self):
        import datasets

        x, y = super().dataset().tensors
        return datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).with_format("torch")

    def loss(self, batch):
        return super().loss((batch["x"].double(), batch["y"].double()))


@recipe
class OrderWithRepeatsAndEpochsThatGrow(Recipe):
    def step_options(self):
        def order(epoch, generator):
            return WeightedRandomSampler(range(1, SAMPLES + 1), 30 + 5 * epoch, generator=generator)

        return {"order": order, "seed": 7}


@recipe
class DropLastWithoutShuffling(Recipe):
    def step_options(self):
        return {"drop_last": True, "shuffle": False, "epochs": None, "max_steps": 11}


# Gradients


@recipe
class TokenWeightsAndTiedEmbeddings(Recipe):
    """Some sequences have no target, so some parts have a weight of zero and a loss of NaN."""

    on_gpu = True

    def network(self):
        model = nn.Sequential(nn.Embedding(11, 8), nn.Tanh(), nn.Linear(8, 11))
        model[2].weight = model[0].weight
        return model

    def dataset(self):
        return [torch.arange(i, i + 1 + i % 5) * i % 11 for i in range(SAMPLES)]

    def step_options(self):
        def pad(sequences):
            return pad_sequence(sequences, batch_first=True, padding_value=-100)

        return {"collate_fn": pad, "batch_size": 9, "micro_batch_size": 1, "pin_memory": True}

    def backward(self, tokens, step):
        targets = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
        loss = F.cross_entropy(self.model(tokens.clamp(min=0)).flatten(0, 1), targets)
        step.backward(loss, weight=(targets >= 0).sum())


@recipe
class ClippingWithAccumulation(Recipe):
    def step_options(self):
        return {"micro_batch_size": 3}

    def update(self, step):
        assert nn.utils.clip_grad_norm_(self.model.parameters(), 0.01) > 0.01
        super().update(step)


@recipe
class ZeroGradEverywhere(Recipe):
    def step_options(self):
        return {"micro_batch_size": 2}

    def backward(self, batch, step):
        self.optimizers[0].zero_grad(set_to_none=False)
        super().backward(batch, step)

    def update(self, step):
        super().update(step)
        self.optimizers[0].zero_grad(set_to_none=False)


@recipe
class ParametersThatSomeOrNoneUse(Recipe):
    """Weight decay and Adam's step count tell a gradient of zero from none."""

    def network(self):
        return nn.ModuleDict({name: nn.Linear(4, 1) for name in ("usual", "rare", "unused")})

    def loss(self, batch):
        x, y = batch
        return F.mse_loss(torch.stack([self.model["rare" if row[0] > 1 else "usual"](row) for row in x]), y)

    def check(self):
        steps = {name: self.optimizers[0].state.get(layer.bias, {}).get("step") for name, layer in self.model.items()}
        assert steps["unused"] is None and 0 < steps["rare"] < steps["usual"]


@recipe
class LayersFrozenAndThawed(Recipe):
    def optimize(self):
        self.model[0].requires_grad_(False)
        return super().optimize()

    def update(self, step):
        super().update(step)
        if step.index in (0, 8):
            self.model[0].get_parameter("bias" if step.index else "weight").requires_grad_(True)
        if step.index == 5:
            self.model[2].bias.requires_grad_(False)


@recipe
class ThawedThoughFrozenOnesAreNotSent(LayersFrozenAndThawed):
    def trainer_options(self):
        return {"sync_frozen": False}


@recipe
class SparseEmbeddingsAndTwoOptimizers(Recipe):
    on_gpu = True

    def network(self):
        tables = nn.ModuleList(nn.Embedding(40, 4, sparse=True) for _ in range(2))
        return nn.ModuleDict({"tables": tables, "head": super().network()})

    def optimize(self):
        return [
            torch.optim.SparseAdam(self.model.tables.parameters(), 0.1, eps=0.1),
            self.adam(self.model.head.parameters()),
        ]

    def backward(self, batch, step):
        x, y = batch
        rows = (x.abs() * 9).long() % 40
        embedded = self.model.tables[0](rows[:, 0]) + self.model.tables[1](rows[:, 1])
        step.backward(F.mse_loss(self.model.head(embedded), y), weight=3 * len(x))


@recipe
class SparseAndDenseGradientsOfOneParameter(Recipe):
    def network(self):
        return nn.ParameterList([torch.randn(40, 4), torch.randn(40, 4)])

    def optimize(self):
        return [torch.optim.SGD(self.model.parameters(), 0.05)]

    def loss(self, batch):
        x, y = batch
        rows = (x[:, 0].abs() * 9).long() % 40
        looked_up = sum(F.embedding(rows, table, sparse=True) for table in self.model)
        dense = sum(row @ self.model[0][0] for row in x if row[0] > 1)
        return F.mse_loss(looked_up.sum(1, keepdim=True), y) + dense / len(x)


@recipe
class GradientsThatShareMemoryOrHaveNone(Recipe):
    def network(self):
        return nn.ParameterList(torch.randn(size) for size in (4, 4, 1, 3, 4))

    def step_options(self):
        return {"micro_batch_size": 2}

    def backward(self, batch, step):
        (x, y), (first, second, left, right, signed) = batch, self.model
        row = first[None] + second[None] + torch.cat([left, right])
        step.backward(F.mse_loss((x * row).sum(1, keepdim=True) + signed.sgn().sum(), y), weight=3 * len(x))


@recipe
class MixedTypesAndAParameterOutsideTheModel(Recipe):
    on_gpu, in_parts, tolerance = True, True, 1e-5

    def optimize(self):
        self.model[0].to(torch.bfloat16), self.model[2].to(torch.float32)
        self.phase = nn.Parameter(torch.tensor([1 + 1j], dtype=torch.complex128, device=self.device))
        return [self.adam([*self.model.parameters(), self.phase])]

    def step_options(self):
        return {"micro_batch_size": 4}  # a sum of two terms rounds alike in any order

    def loss(self, batch):
        x, y = batch
        hidden = self.model[:2](x.bfloat16()).float()
        return (self.model[2](hidden) * self.phase - y).abs().square().mean()


@recipe
class TwoLossesForTwoSetsOfParameters(Recipe):
    def network(self):
        return nn.ModuleList([nn.Linear(4, 1), nn.utils.parametrizations.spectral_norm(nn.Linear(1, 3))])

    def optimize(self):
        return [self.adam(each.parameters()) for each in self.model]

    def backward(self, batch, step):
        generator, critic = self.model
        scores = critic(generator(batch[0]))
        step.backward(F.softplus(scores).mean(), inputs=list(critic.parameters()), retain_graph=True)
        step.backward(F.softplus(-scores).mean(), inputs=list(generator.parameters()))


@recipe
class ActivationCheckpointingOverSeveralBuckets(Recipe):
    """The shared layer's gradient comes in several pieces, and from step 9 on in more than its bucket waits for."""

    on_gpu = True

    def network(self):
        return nn.ModuleList([nn.Linear(4, 400), nn.Linear(400, 400, bias=False), nn.Linear(400, 1)])

    def backward(self, batch, step):
        first, shared, last = self.model
        hidden = first(batch[0])
        for reentrant in [True, False] + [True] * (step.index >= 9):
            hidden = checkpoint(shared, hidden.tanh(), use_reentrant=reentrant)
        step.backward(F.mse_loss(last(hidden), batch[1]))


class InFloat32(Recipe):
    on_gpu, in_parts, dtype, tolerance = True, True, torch.float32, 1e-4

    def step_options(self):
        return {"micro_batch_size": 4}


@recipe
class AutocastToBfloat16(InFloat32):
    low = torch.bfloat16

    def loss(self, batch):
        with torch.autocast(self.device.type, self.low):
            output = self.model(batch[0])
        assert output.dtype == self.low
        return F.mse_loss(output.float(), batch[1])


@recipe
class Float16WithAnInfOnOneWorker(AutocastToBfloat16):
    low, fused = torch.float16, False

    def optimize(self):
        self.scaler = torch.amp.GradScaler(self.device.type, init_scale=256, growth_interval=2)
        return [self.adam(self.model.parameters(), fused=self.fused)]

    def dataset(self):
        dataset = super().dataset()
        dataset.tensors[1][3] = 1e6
        return dataset

    def update(self, step):
        self.scaler.unscale_(self.optimizers[0])
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizers[0])
        self.scaler.update()

    def check(self):
        assert self.optimizers[0].state[self.model[0].bias]["step"] == 9  # of 12: one is skipped in each epoch


@recipe
class Float16WithAFusedOptimizer(Float16WithAnInfOnOneWorker):
    fused = True


@recipe
class Compiled(InFloat32):
    def optimize(self):
        torch._inductor.config.compile_threads = 1
        # On a CPU, Inductor's C++ would take most of a minute in each process.
        self.model = torch.compile(self.model, backend="inductor" if self.device.type == "cuda" else "aot_eager")
        return super().optimize()


class Images(Recipe):
    def network(self):
        layers = [nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 2, bias=False)]
        return nn.Sequential(*layers, nn.BatchNorm2d(8, momentum=None), nn.Flatten(), nn.Linear(72, 1))

    def dataset(self):
        x = self.inputs(3, 6, 6)
        return TensorDataset(x, x[:, :1, 0, 0])


@recipe
class ChannelsLastWithAFusedOptimizer(InFloat32, Images):
    def optimize(self):
        self.model.to(memory_format=torch.channels_last)
        return [self.adam(self.model.parameters(), fused=True)]

    def update(self, step):
        assert self.model[0].weight.grad.stride() == self.model[0].weight.stride() == (27, 1, 9, 3)
        super().update(step)


# State


@recipe
class SchedulersAndSettingsEditedByHand(Recipe):
    def optimize(self):
        first, last = self.adam(self.model[0].parameters()), self.adam(self.model[2].parameters())
        phases = [lr_scheduler.LambdaLR(first, lambda step: step / 3), lr_scheduler.CosineAnnealingLR(first, 12)]
        self.state["phases"] = lr_scheduler.SequentialLR(first, phases, [3])
        self.state["plateau"] = lr_scheduler.ReduceLROnPlateau(last, factor=0.7, patience=1)
        return [first, last]

    def update(self, step):
        super().update(step)
        self.state["phases"].step()
        self.state["plateau"].step(step.loss)
        if step.index == 3:
            self.optimizers[1].param_groups[0].update(betas=(0.5, 0.9), weight_decay=0.3)


@recipe
class AnAverageAndPlainValues(Recipe):
    def optimize(self):
        self.state["ema"] = swa_utils.AveragedModel(self.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
        self.state["notes"] = elf.State(best=float("inf"), losses=[], best_weights=None)
        return super().optimize()

    def update(self, step):
        super().update(step)
        self.state["ema"].update_parameters(self.model)
        notes = self.state["notes"]
        notes.losses.append(step.loss)
        if step.loss < notes.best:
            notes.best, notes.best_weights = step.loss, copy.deepcopy(self.model.state_dict())


@recipe
class BatchNormInMicroBatches(Images):
    on_gpu, in_parts = True, True

    def step_options(self):
        return {"micro_batch_size": 2}


@recipe
class BatchNormOnEachWorkersPart(Images):
    """The mean of the members' means is the batch's mean. The same is not true of variances."""

    on_gpu, unlike_plain = True, "running_var"

    def network(self):
        return nn.ModuleList([nn.BatchNorm2d(3, affine=False), nn.Linear(108, 1)])

    def loss(self, batch):
        self.model[0](batch[0])
        return F.mse_loss(self.model[1](batch[0].flatten(1)), batch[1])


@recipe
class BuffersChangedInPlaceAndReplaced(Recipe):
    def network(self):
        model = super().network()
        model.passes, model.history = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.zeros(1))
        return model

    def loss(self, batch):
        self.model.passes.add_(1)
        self.model.history = torch.cat([self.model.history, self.model[2].bias.detach()])
        return super().loss(batch) * self.model.passes


@recipe
class DeterministicBatchNorm(BatchNormInMicroBatches):
    def trainer_options(self):
        return {"deterministic": True}


@recipe
class DeterministicSparse(SparseEmbeddingsAndTwoOptimizers):
    on_gpu = False
    trainer_options = DeterministicBatchNorm.trainer_options
    step_options = ClippingWithAccumulation.step_options


CASES = [pytest.param(kind, "cpu", id=f"{kind.__name__}-gloo") for kind in RECIPES] + [
    pytest.param(kind, "cuda:0", id=f"{kind.__name__}-nccl", marks=pytest.mark.gpu) for kind in RECIPES if kind.on_gpu
]


@pytest.mark.parametrize(("kind", "device"), CASES)
def test_a_recipe_trains_as_in_one_plain_process(make_cluster, kind, device):
    assert_as_plain(make_cluster(device=device), kind)


class WithoutTokenWeights(TokenWeightsAndTiedEmbeddings):
    def backward(self, tokens, step):
        step.backward(self.model(tokens.clamp(min=0))[tokens >= 0].square().mean())


def test_the_comparison_notices_a_wrongly_weighted_mean(cluster):
    with pytest.raises(AssertionError, match="not close"):
        assert_as_plain(cluster, WithoutTokenWeights)


def test_batch_norm_in_a_checkpoint_is_that_of_the_members(cluster, tmp_path):
    state = assert_as_plain(cluster, BatchNormOnEachWorkersPart, checkpoint_dir=tmp_path)
    for name, value in elf.load_checkpoint(tmp_path)["model"].items():
        assert_same(value, state[f"['model'][{name!r}]"])


# Random numbers


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn_like(x) + np.random.rand() + random.random()), y


class Noisy(Images):
    """Draws from every generator while loading, in the forward pass and after the inner loop."""

    dtype, loader_processes = torch.float32, 0

    def network(self):
        return super().network().insert(3, nn.Dropout(0.3))

    def dataset(self):
        return Augmented(*super().dataset().tensors)

    def step_options(self):
        return {"micro_batch_size": 1, "num_workers": self.loader_processes}

    def loss(self, batch):
        return super().loss(batch) * (1 + np.random.rand() + random.random())

    def update(self, step):
        super().update(step)
        bias = self.model[-1].bias.detach()
        bias += 0.01 * (torch.randn_like(bias) + torch.rand(()).item() + np.random.rand() + random.random())


class NoisyFromLoaderProcesses(Noisy):
    loader_processes = 1


@pytest.mark.parametrize("deterministic", [True, False])
@also_on_fake_nccl
def test_random_numbers_and_with_deterministic_every_bit_are_the_same_whoever_came_and_went(any_cluster, deterministic):
    alone = any_cluster.spawn(elastic, Noisy, deterministic=deterministic, env={"ELF_CONTROLLER": ""})
    survivor, joiner = disturbed(any_cluster, NoisyFromLoaderProcesses, deterministic=deterministic)
    assert_same(joiner.result()[0], survivor.result()[0])
    assert_same(survivor.result(), alone.result(), 0 if deterministic else 1e-3)
    if not deterministic:
        with pytest.raises(AssertionError):
            assert_same(survivor.result(), alone.result())
