"""Parts that are weighed by what their graphs say add up to the loss of the whole batch."""

import pytest
import torch
import torch.nn.functional as F

from elf._frameworks.losses import reduction_of

CLASS_WEIGHTS = torch.tensor([1.0, 5.0, 0.5], dtype=torch.float64)


def each(x, y):
    return F.cross_entropy(x, y, reduction="none")


LOSSES = {
    "ignored targets": lambda x, y, w: F.cross_entropy(x, y, ignore_index=1),
    "class weights": lambda x, y, w: F.cross_entropy(x, y, CLASS_WEIGHTS),
    "smoothed": lambda x, y, w: F.cross_entropy(x, y, ignore_index=1, label_smoothing=0.1),
    "scaled, after a penalty": lambda x, y, w: w.square().mean() + F.cross_entropy(x, y, ignore_index=1) * 3 / 2,
    "a sum": lambda x, y, w: F.cross_entropy(x, y, reduction="sum"),
    "a sum and another": lambda x, y, w: F.mse_loss(x, x.detach() * 2, reduction="sum") - 0.5 * x.exp().sum(),
    "a sum over a count": lambda x, y, w: F.cross_entropy(x, y, ignore_index=1, reduction="sum") / int((y != 1).sum()),
    "a sum times a share": lambda x, y, w: F.cross_entropy(x, y, reduction="sum") * (1 / len(y)),
    "masked": lambda x, y, w: (each(x, y) * (y != 1)).sum() / (y != 1).sum(),
    "selected": lambda x, y, w: each(x, y)[y != 1].mean(),
    "a function of selected rows": lambda x, y, w: F.smooth_l1_loss(x[y != 1], torch.zeros_like(x[y != 1])),
    "heads": lambda x, y, w: torch.stack([F.cross_entropy(x * n, y, ignore_index=1) for n in (1, 2)]).mean().mean(),
    "by columns": lambda x, y, w: x.square().mean(0).sum() / 3,
    "normalised first": lambda x, y, w: (each(x, y) / len(y)).sum(),
    "of its own, with a penalty": lambda x, y, w: x.abs().mean() + (w * w).sum() / 9,
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_parts_add_up(loss):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(rows, 3, dtype=torch.float64, generator=generator) for rows in (7, 3))
    y, w = torch.tensor([0, 1, 1, 2, 1, 0, 2]), w.requires_grad_()
    parts = [(loss(x[rows] @ w, y[rows], w), len(y[rows])) for rows in (slice(5), slice(5, 7))]
    reductions = [reduction_of(value.grad_fn) for value, _ in parts]
    weights = [float(each.denominator or size) for each, (_, size) in zip(reductions, parts, strict=True)]
    shares = [1, 1] if reductions[0].is_sum else [each / sum(weights) for each in weights]
    total = sum(share * value for share, (value, _) in zip(shares, parts, strict=True))
    torch.testing.assert_close(total, loss(x @ w, y, w))
