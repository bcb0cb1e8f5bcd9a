"""With `gradient_dtype`, each member's gradient is rounded to that type, summed in it, and widened again."""

import pytest
import torch
import torch.nn.functional as F

import elf
from support.devices import also_on_fake_nccl
from support.harness import await_go, kill, pause
from support.regression import build, dataset, train

WIDTH = 1000  # too large for the control channel, which rounds nothing


def gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def second_gradient(actor, dtype):
    model, optimizer, _ = build(actor.device, WIDTH)
    with elf.Trainer(model, optimizer, gradient_dtype=dtype) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=2, shuffle=False):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
    return gradients(model)


@also_on_fake_nccl
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_sum_is_that_of_the_rounded_gradients(any_cluster, dtype):
    terms = []
    for x, y in (dataset()[8:12], dataset()[12:16]):
        model, _, _ = build(width=WIDTH)
        (F.mse_loss(model(x), y) / 2).backward()
        terms.append(gradients(model).to(dtype))
    for worker in any_cluster.start(second_gradient, [{}, {}], dtype):
        torch.testing.assert_close(worker.result(), (terms[0] + terms[1]).double(), rtol=0, atol=0)


def test_members_keep_the_same_bits_through_a_kill_and_a_join(cluster):
    options = {"gradient_dtype": torch.bfloat16, "width": WIDTH}
    first, *_ = cluster.start(train, [{("after", 5): await_go}, {("inside", 3): kill}], **options)
    first.reached("after", 5)
    weights = cluster.spawn(train, **options).result()["weights"]
    torch.testing.assert_close(weights, first.result()["weights"], rtol=0, atol=0)
    assert "drifted" not in first.output


def test_a_worker_without_it_is_refused(cluster):
    cluster.spawn(train, script={("after", 1): pause}, gradient_dtype=torch.bfloat16).reached("after", 1)
    with pytest.raises(elf.Refused, match="gradient_dtype is missing here"):
        raise cluster.spawn(train).error()


@pytest.mark.parametrize("options", [{"gradient_dtype": "bf16"}, {"gradient_dtype": torch.half, "deterministic": True}])
def test_what_it_cannot_do_is_an_error(options):
    with pytest.raises(elf.UsageError, match="gradient_dtype"):
        elf.Trainer(*build()[:2], **options)
