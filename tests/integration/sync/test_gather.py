"""`step.all_gather` and SyncBatchNorm, against one plain process."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import elf
from elf._comm.group import Group
from elf._sync.bucketed import BucketedReducer
from elf._sync.gather import PartSums
from support.devices import also_on_fake_nccl
from support.harness import Trap, await_go, kill, use_several_buckets
from support.regression import assert_close, batches, sizes

SAMPLES = 18
SCHEDULE = {"batch_size": 8, "epochs": 4}  # each epoch's last batch is two samples


def data():
    x = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, torch.arange(SAMPLES))


class Whole:
    """Stands for the step in the plain process."""

    offset, all_gather = 0, staticmethod(lambda x: x)

    def backward(self, loss, weight=None, **options):
        loss.backward(**options)


def own_rows(model, step, x, ids):
    z = model(x)
    step.backward(F.cross_entropy(z @ step.all_gather(z).T, step.offset + torch.arange(len(x), device=x.device)))


def all_rows(model, step, x, ids):
    z, labels = step.all_gather(model(x)), step.all_gather(ids) % 3
    z /= 2
    step.backward((z @ z.T * (labels[:, None] == labels)).tanh().mean())


def ragged_rows(model, step, x, ids):
    """Some parts give none."""
    kept = step.all_gather(model(x)[ids % 4 == 0] if (ids % 4 == 0).any() else x.new_zeros(0, 4))
    step.backward((model(x) - kept.sum(0)).square().mean())


def some_weights_are_zero(model, step, x, ids):
    z, counts = model(x), ids % 5 == 0
    losses = (z @ step.all_gather(z).T).logsumexp(1)
    if counts.any():
        step.backward(losses[counts].mean(), weight=counts.sum())


def only_for_a_metric(model, step, x, ids):
    """The last layer must get no gradient, or weight decay would move it."""
    step.all_gather(model(x))
    step.backward(model[0](x).square().mean())


def two_backward_passes(model, step, x, ids):
    z = step.all_gather(model(x))
    step.backward(z.var(0).mean(), retain_graph=True)
    step.backward(z.tanh().mean())
    step.backward(step.all_gather(model(-x)).std())


def plain_loss(model, step, x, ids):
    step.backward(model(x).sub(x[:, :4]).square().mean())


def masked_loss(model, step, x, ids):
    counts = ids % 5 == 0
    losses = model(x).sub(x[:, :4]).square().mean(1)
    if counts.any():
        step.backward(losses[counts].mean(), weight=counts.sum())


def checkpointed(model, step, x, ids):
    hidden = checkpoint(model[:3], x, use_reentrant=False)
    step.backward(model[3:](hidden).sub(x[:, :4]).square().mean())


def gradient_penalty(model, step, x, ids):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).tanh().sum(), x, create_graph=True)
    step.backward(slope.square().sum(1).mean())


def build(device, norm):
    torch.manual_seed(0)
    first, last = [norm(6, 0.1), norm(4, 0.1, momentum=None, affine=False)] if norm else [nn.Identity()] * 2
    model = nn.Sequential(nn.Linear(5, 6), first, nn.Tanh(), nn.Linear(6, 4), last).to(device, torch.float64)
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.1)


def plain(part, norm=None):
    model, optimizer = build("cpu", norm and nn.BatchNorm1d)
    for indices in batches(SAMPLES, **SCHEDULE):
        optimizer.zero_grad()
        part(model, Whole(), *data()[indices])
        optimizer.step()
    return model.state_dict()


def train(actor, parts, norm=None, compiled=False, **schedule):
    """One phase for each of `parts`, from the same weights. Returns the weights after each."""
    use_several_buckets(actor)
    model, optimizer = build(actor.device, norm)
    fresh, results = copy.deepcopy(model.state_dict()), elf.State(weights=[])
    forward = torch.compile(model, backend="aot_eager") if compiled else model
    with elf.Trainer(model, optimizer, state={"results": results}) as trainer:
        for part in parts:
            model.load_state_dict(fresh)
            optimizer.state.clear()
            for step in trainer.steps(data(), **SCHEDULE | schedule, final=part is parts[-1]):
                for x, ids in step:
                    actor.at("before", step.index, trainer)
                    part(forward, step, x, ids)
                optimizer.step()
                actor.tell("step", (step.index, trainer.world_size))
                actor.at("after", step.index, trainer)
                if step.is_last:
                    results.weights.append(copy.deepcopy(model.state_dict()))
    return results.weights


LOSSES = [own_rows, all_rows, ragged_rows, some_weights_are_zero, only_for_a_metric, two_backward_passes]
WITH_NORM = [plain_loss, own_rows, masked_loss, checkpointed, gradient_penalty]
CASES = {"losses": (LOSSES, None), "SyncBatchNorm": (WITH_NORM, nn.SyncBatchNorm)}


def assert_plain(results, parts, norm):
    for weights, part in zip(results, parts, strict=True):
        assert_close({part.__name__: weights}, {part.__name__: plain(part, norm)})


@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_one_processes(any_cluster, case, workers):
    for process in any_cluster.start(train, [{}] * workers, *CASES[case]):
        assert_plain(process.result(), *CASES[case])
        assert ("torch.autograd.grad goes through" in process.output) == (gradient_penalty in CASES[case][0])
    assert not any_cluster.events("recovery")


@also_on_fake_nccl
@pytest.mark.parametrize(
    "trap",
    [Trap(PartSums, "all_gather", kill, skip=1), Trap(Group, "wait", kill), Trap(PartSums, "sum_gradient", kill)],
    ids=["between two", "in a sum", "in the backward pass"],
)
def test_a_lost_peer_raises_nothing(any_cluster, trap):
    case = ([own_rows, all_rows], nn.SyncBatchNorm)
    a, b, c = any_cluster.start(train, [{("after", 4): await_go}, {("before", 1): trap}, {}], *case)
    a.reached("after", 4)
    joiner = any_cluster.spawn(train, *case)
    for process in (a, c, joiner):
        assert_plain(process.result(), *case)
    assert (b.exit_code(), sizes(a)) == (-9, [3, 2, 3])


def test_nor_does_one_that_is_lost_before_a_checkpointed_layer_runs_again(cluster):
    case = ([checkpointed], nn.SyncBatchNorm)
    _, *others = cluster.start(train, [{("before", 1): Trap(PartSums, "sum_gradient", kill)}, {}, {}], *case)
    for process in others:
        assert_plain(process.result(), *case)


def test_a_compiled_model_is_synchronized_too(cluster):
    case = ([plain_loss], nn.SyncBatchNorm)
    for process in cluster.start(train, [{}, {}], *case, compiled=True):
        assert_plain(process.result(), *case)


def count_early_buckets(actor, part):
    early, catch_up = [], BucketedReducer.catch_up

    def counting(reducer, sent):
        if sent == len(reducer._buckets):
            early.append(reducer.sent)
        catch_up(reducer, sent)

    BucketedReducer.catch_up = counting
    train(actor, [part])
    return early


def test_gradients_are_sent_during_the_backward_pass_from_the_second_step_on(cluster):
    for process in cluster.start(count_early_buckets, [{}, {}], own_rows):
        first, *later = process.result()
        assert first == 0 and len(later) == 11 and all(later)


def gathers_on_rank_0(model, step, x, ids):
    step.backward((model(x) if step.offset else step.all_gather(model(x))).mean())


def gathers_other_widths(model, step, x, ids):
    step.all_gather(x[:, : 2 + bool(step.offset)])


def gathers_a_number(model, step, x, ids):
    step.all_gather(x.sum())


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        (gathers_on_rank_0, {}, "same calls of step.all_gather"),
        (gathers_other_widths, {}, "float64['*', 2] and float64['*', 3]"),
        (gathers_a_number, {}, "x[None]"),
        (own_rows, {"micro_batch_size": 4}, "leave micro_batch_size unset"),
    ],
)
def test_a_mistake_is_named_on_every_member(cluster, part, options, message):
    for process in cluster.start(train, [{}, {}], [part], **options):
        assert isinstance(process.error(), elf.UsageError) and message in str(process.error())


def ignores_the_others_rows(model, step, x, ids):
    z = model(x)
    rows = step.all_gather(z)
    step.backward((z if step.offset else rows).square().mean())


def test_rows_that_only_others_use_are_an_error_and_not_a_missing_gradient(cluster):
    _, b = cluster.start(train, [{}, {}], [ignores_the_others_rows])
    assert isinstance(b.error(), elf.UsageError) and "in every part's loss" in str(b.error())


def test_sync_batch_norm_is_left_as_it_was():
    forward, (model, optimizer) = nn.SyncBatchNorm.forward, build("cpu", nn.SyncBatchNorm)
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(data(), **SCHEDULE):
            for x, ids in step:
                plain_loss(model, step, x, ids)
            optimizer.step()
        assert_close(pickle.loads(pickle.dumps(model)).state_dict(), plain(plain_loss, nn.SyncBatchNorm))
    assert nn.SyncBatchNorm.forward is forward
