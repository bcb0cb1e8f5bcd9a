"""A model may change while it trains. Members, joiners and resumes follow, or the first step concerned says why not."""

import collections
import enum
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import elf
from support.both_ways import Recipe, assert_as_plain, assert_as_plain_through_a_resume, assert_same, elastic, plain
from support.harness import await_go
from support.regression import saved_steps

FOLLOWED = []


def followed(kind):
    FOLLOWED.append(kind)
    return kind


class AtStep3(Recipe):
    def update(self, step):
        super().update(step)
        if step.index == 3:
            self.change()


class MasterWeights(torch.optim.Optimizer):
    """Keeps float64 copies of bfloat16 parameters, a count outside its state, and state that is no tensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("master", parameter.double())
            state.setdefault("recent", collections.deque(maxlen=2)).append(parameter.grad.float())
            assert state.setdefault("kind", "text") == "text"
            state["master"] -= 0.05 * sum(state["recent"]) / self.count
            parameter.copy_(state["master"])


@followed
class Bfloat16WithWiderState(Recipe):
    dtype, in_parts, tolerance, on_gpu = torch.bfloat16, True, 0, True

    def optimize(self):
        return [MasterWeights(self.model.parameters())]

    def step_options(self):
        return {"micro_batch_size": 4}  # a sum of two terms rounds alike in any order


@followed
class ModesAndAttributes(AtStep3):
    in_parts = True

    def network(self):
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Dropout(0.3), nn.Linear(8, 1))
        model.insert(1, nn.Sequential(nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten()))
        model.temperature, model.offset = 1.0, nn.Buffer(torch.zeros(1), persistent=False)
        return model

    def optimize(self):
        self.state["copy"] = nn.Dropout()
        return super().optimize()

    def step_options(self):
        return {"micro_batch_size": 2}

    def change(self):
        for module in (self.model[1], self.model[2], self.state["copy"]):
            module.eval()
        self.model[3].p, self.model.temperature = 0.5, 2.0
        self.model.offset += 1
        self.model.floor = nn.Buffer(self.model.offset * 3)

    def loss(self, batch):
        output = self.state["copy"](self.model(batch[0])) + self.model.offset + getattr(self.model, "floor", 0)
        return F.mse_loss(output / self.model.temperature, batch[1])


@followed
class FactorsInADict(AtStep3):
    """As PEFT keeps an adapter's scale."""

    def network(self):
        model = super().network()
        model.scaling = self.scaling = {"default": 1.0}
        model.newest = {"batch": None}
        return model

    def change(self):
        self.scaling["default"] /= 2

    def loss(self, batch):
        self.model.newest["batch"] = batch
        return super().loss(batch) * self.scaling["default"]


@followed
class ABackboneThawedIntoANewGroup(AtStep3):
    on_gpu = True

    def optimize(self):
        self.model[0].requires_grad_(False)
        return [self.adam(self.model[2].parameters())]

    def change(self):
        self.optimizers[0].add_param_group({"params": self.model[0].requires_grad_(True).parameters(), "lr": 0.003})


@followed
class AWiderHeadInPlaceOfTheOld(AtStep3):
    """The old one stays in the optimizer."""

    on_gpu = True

    def change(self):
        self.model[2] = nn.Linear(16, 3).to(self.device, self.dtype)
        self.optimizers[0].add_param_group({"params": self.model[2].parameters()})

    def loss(self, batch):
        return (self.model(batch[0]) - batch[1]).square().mean()


@followed
class CastToAWiderType(AtStep3):
    dtype, tolerance = torch.float32, 1e-5

    def optimize(self):
        return [torch.optim.SGD(self.model.parameters(), 0.05)]

    def change(self):
        self.model.double()

    def loss(self, batch):
        return super().loss([each.to(self.model[0].weight.dtype) for each in batch])


@followed
class AnUnsentParameterSetByHand(Recipe):
    def optimize(self):
        self.model[0].requires_grad_(False)
        return super().optimize()

    def trainer_options(self):
        return {"sync_frozen": False}

    def update(self, step):
        super().update(step)
        self.model[0].bias.data.mul_(0.9)


@followed
class AParameterKeptInState(Recipe):
    def optimize(self):
        self.state["extra"] = elf.State(scale=nn.Parameter(torch.ones((), dtype=self.dtype)))
        return [self.adam([*self.model.parameters(), self.state["extra"].scale])]

    def loss(self, batch):
        return F.mse_loss(self.model(batch[0]) * self.state["extra"].scale, batch[1])


Best = collections.namedtuple("Best", "loss step")


class Phase(enum.IntEnum):
    EARLY, LATE = 1, 2


@followed
class ContainersOfTheUsersOwn(Recipe):
    def optimize(self):
        self.state["notes"] = elf.State(best=None, phase=Phase.EARLY, seen=collections.defaultdict(lambda: 7))
        return super().optimize()

    def update(self, step):
        super().update(step)
        notes = self.state["notes"]
        notes.seen[step.index] += notes.best.step if notes.best else len(notes.phase.name)
        notes.best = Best(0.5, step.index)
        assert notes.phase is Phase.EARLY


@followed
class ClampedInTheForwardPass(Recipe):
    """Each epoch's last batch leaves some members with no forward pass."""

    on_gpu = True

    def loss(self, batch):
        self.model[0].weight.data.clamp_(-0.3, 0.3)
        return super().loss(batch)


@followed
class PrunedFurtherBeforeTheInnerLoop(Recipe):
    """In a joiner's and a resume's first step, no forward pass has computed the weight that pruning goes by."""

    def network(self):
        model = super().network().double()
        prune.identity(model[0], "weight")
        return model

    def prepare(self, step):
        prune.l1_unstructured(self.model[0], "weight", 4)


@followed
class ABufferThatBeginsAsNone(Recipe):
    def network(self):
        model = super().network()
        model.register_buffer("anchor", None)
        return model

    def loss(self, batch):
        if self.model.anchor is None:
            self.model.anchor = self.model[2].bias.detach().clone()
        return super().loss(batch) * self.model.anchor.exp().sum()


class Mode(enum.Enum):
    PLAIN, DOUBLED = 1, 2


@followed
class AttributesOfOtherKinds(AtStep3):
    def network(self):
        model = super().network()
        model.mode, model.count, model.shift, model.active = Mode.PLAIN, np.int64(1), torch.zeros(1), ["one"]
        return model

    def change(self):
        model = self.model
        model.mode, model.count, model.shift, model.active[0] = Mode.DOUBLED, model.count + 1, model.shift + 1, "three"

    def loss(self, batch):
        model = self.model
        return super().loss(batch) * model.mode.value * model.count / len(model.active[0]) * (1 + model.shift.sum())


@followed
class SetUpOnceBehindFlags(Recipe):
    def network(self):
        model = super().network()
        model.hooked, model[0].filled, model[0].scale = False, False, torch.zeros(4)
        return model

    def loss(self, batch):
        model = self.model
        if not model.hooked:
            model.hooked = bool(model[1].register_forward_hook(lambda *call: call[-1] * 2))
        if not model[0].filled:
            model[0].filled = bool(model[0].scale.add_(0.5).any())
        return super().loss([batch[0] * model[0].scale, batch[1]])


@followed
class StateThatTheScriptAlsoKnowsByName(Recipe):
    def optimize(self):
        self.total, self.seen = torch.zeros((), dtype=self.dtype), {"steps": 0}
        self.state["notes"] = elf.State(total=self.total, seen=self.seen, best=self.model[2].bias.detach())
        return super().optimize()

    def update(self, step):
        super().update(step)
        self.total += step.loss
        self.seen["steps"] += 1
        self.state["notes"].best = self.model[2].bias.detach() * 2  # which must not be loaded into the model


@followed
class GradientsKeptAndRebound(Recipe):
    on_gpu = True

    def optimize(self):
        self.state["last"] = elf.State(gradient=0.0, data=0.0)
        return super().optimize()

    def update(self, step):
        last, bias, weight = self.state["last"], self.model[0].bias, self.model[2].weight
        bias.detach().sub_(0.1 * last.gradient)
        last.gradient, last.data, weight.grad.data = bias.grad, weight.grad.data, weight.grad + last.data
        super().update(step)


@followed
class OnlyAGradientsDataRebound(Recipe):
    def update(self, step):
        self.model[2].weight.grad.data = self.model[2].weight.grad * 0.5
        super().update(step)


class Wrapper(torch.optim.Optimizer):
    """As Lookahead is often written, with no call of Optimizer's own init."""

    def __init__(self, base):
        self._optimizer_step_pre_hooks, self.base, self.state = collections.OrderedDict(), base, {}
        self.step, self.zero_grad, self.state_dict = base.step, base.zero_grad, base.state_dict
        self.load_state_dict = base.load_state_dict

    param_groups = property(lambda self: self.base.param_groups, lambda self, groups: None)


@followed
class AWrappedOptimizerAndAScriptedModel(Recipe):
    def network(self):
        return torch.jit.script(super().network())

    def optimize(self):
        return [Wrapper(self.adam(self.model.parameters()))]


CASES = [pytest.param(kind, "cpu", id=f"{kind.__name__}-gloo") for kind in FOLLOWED] + [
    pytest.param(kind, "cuda:0", id=f"{kind.__name__}-nccl", marks=pytest.mark.gpu) for kind in FOLLOWED if kind.on_gpu
]


@pytest.mark.parametrize(("kind", "device"), CASES)
def test_one_processs_weights_through_kills_a_join_and_a_resume(make_cluster, kind, device):
    assert_as_plain_through_a_resume(make_cluster(device=device), kind)


class RandomNonPersistentBuffer(Recipe):
    def network(self):
        model = super().network()
        model.noise = nn.Buffer(torch.randn(4, generator=torch.Generator().manual_seed(os.getpid())), persistent=False)
        return model

    def outcome(self):
        return self.model.noise


def test_a_joiner_gets_non_persistent_buffers(cluster):
    first = cluster.spawn(elastic, RandomNonPersistentBuffer, script={("after", 1): await_go})
    first.reached("after", 1)
    assert_same(cluster.spawn(elastic, RandomNonPersistentBuffer).result()[0], first.result()[0])


# What a joiner could not follow


class ANewParameter(AtStep3):
    named = "the parameter gain was added"

    def change(self):
        self.model.gain = nn.Parameter(torch.ones((), dtype=self.dtype))
        self.optimizers[0].add_param_group({"params": [self.model.gain]})

    def loss(self, batch):
        return super().loss(batch) * getattr(self.model, "gain", 1)


class ANewParameterOutsideTheModel(AtStep3):
    named = "a parameter of shape [5] that is not the model's"

    def change(self):
        self.optimizers[0].add_param_group({"params": [nn.Parameter(torch.ones(5))]})


class PrunedLate(AtStep3):
    named = "the parameter 0.weight was removed or renamed"

    def change(self):
        prune.l1_unstructured(self.model[0], "weight", 3)


class ParametrizedLate(AtStep3):
    named = "the parameter 2.weight was removed or renamed"

    def change(self):
        parametrizations.weight_norm(self.model[2])


class AnotherActivation(AtStep3):
    named = "the module 1, a Tanh, was removed or replaced"

    def change(self):
        self.model[1] = nn.ReLU()


class TiedLate(AtStep3):
    named = "the parameter 2.bias was tied to another"

    def network(self):
        return nn.Sequential(nn.Linear(4, 1), nn.Tanh(), nn.Linear(1, 1))

    def change(self):
        self.model[2].bias = self.model[0].bias


@pytest.mark.parametrize(
    "kind", [ANewParameter, ANewParameterOutsideTheModel, PrunedLate, ParametrizedLate, AnotherActivation, TiedLate]
)
def test_the_next_step_names_it_and_the_newest_checkpoint_can_still_be_loaded(cluster, tmp_path, kind):
    for worker in cluster.start(elastic, [{}, {}], kind, checkpoint_dir=tmp_path, checkpoint_every=3):
        assert isinstance(worker.error(), elf.UsageError)
        assert kind.named in str(worker.error())
        assert worker.told("step")[-1][0] == 3
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize("kind", [ANewParameter, PrunedLate])
def test_a_lone_process_with_no_checkpoints_may_do_it(cluster, kind):
    alone, reference = cluster.spawn(elastic, kind, env={"ELF_CONTROLLER": ""}), cluster.spawn(plain, kind)
    assert_same(alone.result(), reference.result(), kind.tolerance)


class InitialisedFromTheFirstBatch(Recipe):
    def loss(self, batch):
        if not self.optimizers[0].state:
            self.model[0].bias.data.fill_(batch[0].mean())
        return super().loss(batch)


def test_a_write_through_data_that_depends_on_the_samples_is_named_in_the_first_step(cluster):
    for worker in cluster.start(elastic, [{}, {}], InitialisedFromTheFirstBatch):
        assert "the forward pass changes the parameter 0.bias" in str(worker.error())
        assert not worker.told("step")


class WithMaxNorm(Recipe):
    def network(self):
        return nn.Embedding(9, 4, max_norm=1)

    def loss(self, batch):
        return (self.model((batch[0][:, 0].abs() * 9).long() % 9) * batch[0]).mean()


def test_alone_max_norm_gives_one_processs_weights_and_a_warning(cluster):
    alone, reference = cluster.spawn(elastic, WithMaxNorm), cluster.spawn(plain, WithMaxNorm)
    assert_same(alone.result(), reference.result(), WithMaxNorm.tolerance)
    assert alone.output.count("a forward pass changes a parameter") == 1


class RenormedAfterTheUpdate(WithMaxNorm):
    def network(self):
        return nn.Embedding(9, 4)

    def update(self, step):
        super().update(step)
        with torch.no_grad():
            self.model.weight.renorm_(2, 0, 1)


def test_the_alternative_to_max_norm_works(cluster):
    assert_as_plain(cluster, RenormedAfterTheUpdate)
