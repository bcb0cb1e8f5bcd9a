"""Parts that are weighed by what their graphs say add up to the loss of the whole batch."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from elf._frameworks.batching import Batching
from elf._frameworks.weights import PartWeights

CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.5], dtype=torch.float64)


def each(x, y):
    return F.cross_entropy(x, y, reduction="none")


def in_slots(*terms):
    slots = torch.zeros(len(terms), dtype=torch.float64)
    for number, term in enumerate(terms):
        slots[number] = term
    return slots


def soft(y):
    return F.one_hot(y, 3).double().softmax(1)


LOSSES = {
    "ignored targets": lambda x, y, w: F.cross_entropy(x, y, ignore_index=1),
    "class weights": lambda x, y, w: F.cross_entropy(x, y, CLASS_WEIGHTS),
    "smoothed": lambda x, y, w: F.cross_entropy(x, y, ignore_index=1, label_smoothing=0.1),
    "scaled, after a penalty": lambda x, y, w: w.square().mean() + F.cross_entropy(x, y, ignore_index=1) * 3 / 2,
    "a sum": lambda x, y, w: F.cross_entropy(x, y, reduction="sum"),
    "a sum and another": lambda x, y, w: F.mse_loss(x, x.detach() * 2, reduction="sum") - 0.5 * x.exp().sum(),
    "a sum over a count": lambda x, y, w: F.cross_entropy(x, y, ignore_index=1, reduction="sum") / int((y != 1).sum()),
    "masked": lambda x, y, w: (each(x, y) * (y != 1)).sum() / (y != 1).sum(),
    "selected": lambda x, y, w: each(x, y)[y != 1].mean(),
    "a function of selected rows": lambda x, y, w: F.smooth_l1_loss(x[y != 1], torch.zeros_like(x[y != 1])),
    "heads": lambda x, y, w: torch.stack([F.cross_entropy(x * n, y, ignore_index=1) for n in (1, 2)]).mean().mean(),
    "by columns": lambda x, y, w: x.square().mean(0).sum() / 3,
    "normalised first": lambda x, y, w: (each(x, y) / len(y)).sum(),
    "of its own, with a penalty": lambda x, y, w: x.abs().mean() + (w * w).sum() / 9,
    "l1, summed": lambda x, y, w: F.l1_loss(x, torch.ones_like(x), reduction="sum"),
    "l1 of selected rows": lambda x, y, w: F.l1_loss(x[y != 1], torch.ones_like(x[y != 1])),
    "l1 over a count": lambda x, y, w: F.l1_loss(x * (m := (y != 1)[:, None]), m * soft(y), reduction="sum") / m.sum(),
    "a divergence, summed": lambda x, y, w: F.kl_div(x.log_softmax(1), soft(y), reduction="sum"),
    "of logs": lambda x, y, w: F.kl_div(x.log_softmax(1), soft(y).log(), reduction="sum", log_target=True),
    "its batchmean": lambda x, y, w: F.kl_div(x.log_softmax(1), soft(y), reduction="batchmean") * 4,
    "smoothed, summed": lambda x, y, w: F.cross_entropy(x, y, reduction="sum", label_smoothing=0.1),
    "smoothed class weights": lambda x, y, w: F.cross_entropy(x, y, CLASS_WEIGHTS, label_smoothing=0.1),
    "soft targets": lambda x, y, w: F.cross_entropy(x, soft(y)),
    "soft targets, summed": lambda x, y, w: F.cross_entropy(x, soft(y), reduction="sum"),
    "a sum of its own": lambda x, y, w: (x - 1).square().sum(),
    "a scaled sum and a plain one": lambda x, y, w: 0.5 * F.mse_loss(x, soft(y), reduction="sum") + x.exp().sum(),
    "a loop over samples": lambda x, y, w: torch.stack(
        [F.cross_entropy(*row) for row in zip(x, y, strict=True)]
    ).mean(),
    "ragged rows": lambda x, y, w: (
        sum(F.mse_loss(x[i, : n + 1], soft(y)[i, : n + 1]) for i, n in enumerate(y)) / len(y)
    ),
    "a loss function as a penalty": lambda x, y, w: F.mse_loss(w @ w.T, torch.eye(3).double()) + x.abs().mean(),
    "after many penalties": lambda x, y, w: (
        sum(w.square().sum() for _ in range(200)) + F.cross_entropy(x, y, CLASS_WEIGHTS)
    ),
    "a learned factor": lambda x, y, w: (-w.sum()).exp() * F.cross_entropy(x, y, CLASS_WEIGHTS) + w.sum(),
    "CTC, summed": lambda x, y, w: F.ctc_loss(
        torch.stack([x, x * 2]).log_softmax(2), y[:, None] % 2 + 1, [2] * len(y), [1] * len(y), reduction="sum"
    ),
    "a batchmean of selected rows": lambda x, y, w: F.kl_div(x[y != 1], soft(y)[y != 1], reduction="batchmean"),
    "given to each row": lambda x, y, w: x[y != 1].mean().expand(len(y)).mean(),
    "a mean of columns": lambda x, y, w: (x.square().sum(0) / len(y)).mean(),
    "means in slots": lambda x, y, w: in_slots(F.cross_entropy(x, y), x.square().mean()).sum(),
    "their mean": lambda x, y, w: in_slots(F.cross_entropy(x, y), x.square().mean()).mean(),
    "means that are joined": lambda x, y, w: torch.cat([F.cross_entropy(x, y)[None], x.mean()[None]]).sum(),
    "a mean with a dimension": lambda x, y, w: (x.new_zeros(1) + F.cross_entropy(x, y, CLASS_WEIGHTS).view(1)).sum(),
    "columns, from the right": lambda x, y, w: x.square().mean(-2).clamp(min=0).sum(),
    "the last of as many times": lambda x, y, w: F.mse_loss(x.expand(5, -1, -1)[-1], soft(y)),
    "a mean of weighted terms": lambda x, y, w: (torch.stack([x.mean(), x.abs().mean(), x.exp().mean()]) * w[0]).mean(),
    "as many learned factors": lambda x, y, w: (s := w[0, :2])[0].exp() * F.cross_entropy(x, y) + s[0] + s[1],
    "each token's loss, summed": lambda x, y, w: each(x.repeat(3, 1), y.repeat(3)).sum(),
    "one selected element": lambda x, y, w: x[:, 0][y == 0].mean(),
    "selected, then negated": lambda x, y, w: (-x[y != 1]).mean(),
    "masked, and summed twice": lambda x, y, w: (x * (y != 1)[:, None]).sum(-1).sum() / (y != 1).sum(),
    "two means over samples": lambda x, y, w: F.cross_entropy(x, y) + F.mse_loss(x, soft(y)),
}


DOUBTFUL = {
    "class weights, then samples": lambda x, y, w: F.cross_entropy(x, y, CLASS_WEIGHTS) + F.mse_loss(x, soft(y)),
    "samples, then a selection": lambda x, y, w: F.cross_entropy(x, y) + x[y == 2].square().mean(),
    "a term that some parts lack": lambda x, y, w: F.cross_entropy(x, y) + (x[y == 1].mean() if 1 in y else 0),
    "a sum and a penalty": lambda x, y, w: F.cross_entropy(x, y, reduction="sum") + w.square().sum(),
    "a sum and a mean": lambda x, y, w: F.cross_entropy(x, y, reduction="sum") + x.mean(),
    "a mean and a sum": lambda x, y, w: F.cross_entropy(x, y) + x.square().sum(),
    "half a sum": lambda x, y, w: 0.5 * x.square().sum(),
    "a masked sum": lambda x, y, w: (each(x, y) * (y != 1)).sum(),
}


def in_parts_and_whole(loss):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 3, dtype=torch.float64, generator=generator) for rows in (7, 3))
    y, w, weights = torch.tensor([0, 1, 1, 2, 1, 0, 2]), w.requires_grad_(), PartWeights(Batching(7, 1), 5)
    total = total_weight = 0
    for rows in (slice(0, 5), slice(5, 7)):
        value = loss(x[rows] @ w, y[rows], w)
        factor, weight = weights.weigh(SimpleNamespace(offset=rows.start, batch_size=7), value.grad_fn)
        total, total_weight = total + value * factor * weight, total_weight + weight
    return total / total_weight, loss(x @ w, y, w)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_parts_add_up(loss):
    torch.testing.assert_close(*in_parts_and_whole(loss))


@pytest.mark.parametrize("loss", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_loss_that_no_weights_put_together_gets_a_warning(loss):
    with pytest.warns(UserWarning, match="computed in parts"):
        assert not torch.isclose(*in_parts_and_whole(loss))


PERHAPS_SUMS = {
    "times a share": lambda x, y, w: each(x, y).sum() * (1 / len(y)),
    "of some columns' means": lambda x, y, w: x.mean(0)[torch.tensor([0, 2])].sum(),
    "over time": lambda x, y, w: x.T.mean(-1).sum(),
    "of as many heads as samples": lambda x, y, w: sum(F.cross_entropy(head, y) for head in x.expand(5, -1, -1)),
    "of nothing": lambda x, y, w: x[y > 5].sum() + x.square().mean(),
}


@pytest.mark.parametrize("loss", PERHAPS_SUMS.values(), ids=PERHAPS_SUMS)
def test_a_sum_that_may_not_be_over_samples_is_taken_for_a_mean(loss):
    with pytest.warns(UserWarning, match="takes (it for a mean|those for heads)"):
        torch.testing.assert_close(*in_parts_and_whole(loss))
