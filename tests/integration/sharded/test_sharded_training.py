"""A sharded model gets the weights of one plain process, however it is built and fed."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

import elf
from elf._comm.sharded_group import Counterparts
from support import replicas
from support.harness import kill, prepared, use_several_buckets
from support.regression import assert_close
from support.replicas import PADDING, Recipe, assert_finished, rows, train

RECIPES = {
    "micro-batches, recomputed, built on meta": Recipe(loading={"micro_batch_size": 1}, recomputes=True, on_meta=True),
    "frozen parameters, loader processes": Recipe(frozen=("embedding", "blocks.1.0"), loading={"num_workers": 1}),
    "a stream, kept unsharded after the forward pass": Recipe(
        streams=True, loading={"micro_batch_size": 2}, shard_options={"reshard_after_forward": False}
    ),
}


@pytest.mark.parametrize("size", [1, 3])
def test_one_replica_is_one_plain_process(any_cluster, size):
    assert_finished(replicas.start(any_cluster, train, [{}], size=size))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_two_replicas_and_then_one(any_cluster, recipe):
    scripts = [{1: {("backward", 9): kill}}, {}]
    _, survivor = replicas.start(any_cluster, prepared, scripts, [use_several_buckets], train, recipe)
    assert_finished([survivor], recipe)


def test_mixed_precision_computes_in_the_narrower_type(any_cluster):
    recipe = Recipe(compute_dtype=torch.float32)
    started = replicas.start(any_cluster, train, [{}, {}], recipe)
    assert_finished(started, tolerance=1e-4)
    with pytest.raises(AssertionError, match="not close"):
        assert_finished(started, tolerance=1e-10)


def evaluate_and_unfreeze(actor):
    """Two phases, with a warm-up, and evaluations that leave some process without a micro-batch."""
    (model, optimizer), scores = replicas.build(actor), []
    model.blocks[0].requires_grad_(False)
    warm_up = lambda part: replicas.loss_of(model, *part).backward()  # noqa: E731
    with elf.Trainer(model, optimizer) as trainer:
        for final in (False, True):
            for step in trainer.steps(rows(), batch_size=6, max_steps=4, warm_up=warm_up, final=final):
                for tokens, labels in step:
                    step.backward(replicas.loss_of(model, tokens, labels), weight=(labels != PADDING).sum())
                replicas.update(model, optimizer)
                data = replicas.as_stream(rows()) if step.index % 2 else rows()
                scores.append(trainer.evaluate(data, partial(score, actor, step.index, model), micro_batch_size=5))
            model.blocks[0].requires_grad_(True)
    return replicas.weights_of(model), scores


def score(actor, index, model, batch):
    actor.at("evaluation", index)
    return replicas.score(model, batch)


def test_phases_and_evaluations_are_those_of_one_unsharded_process(any_cluster, make_cluster):
    alone = make_cluster().spawn(evaluate_and_unfreeze)
    scripts = [{1: {("evaluation", 2): kill}}, {}, {0: {("evaluation", 5): kill}}]
    _, survivor, _ = replicas.start(any_cluster, evaluate_and_unfreeze, scripts)
    for process in survivor:
        assert_close(process.result(), alone.result())


def count_early_sums(actor):
    """In each step, how many have begun when the backward pass reaches the first block."""
    use_several_buckets(actor)
    (model, optimizer), counts = replicas.build(actor), []

    def watch(block, inputs, output):
        output.register_hook(lambda _: counts.append(start.call_count))

    model.blocks[0].register_forward_hook(watch)
    spy = patch.object(Counterparts, "start_allreduce", autospec=True, side_effect=Counterparts.start_allreduce)
    with spy as start, elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(rows(), batch_size=8, max_steps=3):
            start.reset_mock()
            for part in step:
                step.backward(replicas.loss_of(model, *part))
            optimizer.step()
    return counts


def test_the_sum_across_replicas_overlaps_the_backward_pass(any_cluster):
    for replica in replicas.start(any_cluster, count_early_sums, [{}, {}]):
        assert [process.result()[1:] for process in replica] == [[1, 1]] * 2


def learn_from_an_average(actor):
    (model, optimizer), scores = replicas.build(actor), []
    average = (replicas.sharded_model if hasattr(model, "reshard") else replicas.whole_model)(Recipe(), actor.device)
    pairs = list(zip(average.requires_grad_(False).parameters(), model.parameters(), strict=True))
    with elf.Trainer(model, optimizer, state={"average": average}) as trainer:
        for step in trainer.steps(rows(), batch_size=6, max_steps=4):
            for tokens, _ in step:
                step.backward((model(tokens) - 2 * average(tokens)).square().mean())
            optimizer.step()
            with torch.no_grad():
                average(tokens)
                for mean, parameter in pairs:
                    mean.lerp_(parameter, 0.3)
            if step.index % 2:
                scores.append(trainer.evaluate(rows(), partial(replicas.score, average), micro_batch_size=5))
    return replicas.weights_of(model), scores


def test_a_sharded_module_in_the_state_does_not_keep_old_whole_weights(any_cluster, make_cluster):
    alone = make_cluster().spawn(learn_from_an_average)
    for process in replicas.spawn(any_cluster, learn_from_an_average):
        assert_close(process.result(), alone.result())
