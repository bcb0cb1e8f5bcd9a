"""Each mistake gets an error that names the alternative, and none a hang."""

import os
import signal
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset, TensorDataset

import elf
from support.harness import pause
from support.regression import SAMPLES, SCHEDULE, assert_close, assert_finished, batches, build, dataset, plain


def wrap(actor):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(5, 1)))
    elf.Trainer(model, torch.optim.SGD(model.parameters()))


def test_a_model_in_ddp_is_refused(cluster):
    error = cluster.spawn(wrap, env={"GLOO_SOCKET_IFNAME": "lo"}).error()
    assert isinstance(error, elf.UsageError)
    assert "pass the plain model" in str(error)


# Inside the loop. Each of these is a step's whole body.


def correct(trainer, step, loss, optimizer):
    for part in step:
        step.backward(loss(part))
    optimizer.step()


def skipped(trainer, step, loss, optimizer):
    """Nothing."""


def repeated(trainer, step, loss, optimizer):
    for _ in range(2):
        for part in step:
            step.backward(loss(part))


def broken_out_of(trainer, step, loss, optimizer):
    for part in step:
        step.backward(loss(part))
        break


def updated_inside(trainer, step, loss, optimizer):
    for part in step:
        step.backward(loss(part))
        optimizer.step()


def updated_by_closure(trainer, step, loss, optimizer):
    for part in step:
        step.backward(loss(part))
    optimizer.step(lambda: 0.0)


def bare_backward(trainer, step, loss, optimizer):
    for part in step:
        loss(part).backward()


def backward_outside(trainer, step, loss, optimizer):
    step.backward(loss(list(step)[-1]))


def no_mean(trainer, step, loss, optimizer):
    for part in step:
        step.backward(loss(part).expand(2))


def negative_weight(trainer, step, loss, optimizer):
    for part in step:
        step.backward(loss(part), weight=-1)


def loss_read_inside(trainer, step, loss, optimizer):
    for _ in step:
        print(step.loss)


def evaluated_inside(trainer, step, loss, optimizer):
    for _ in step:
        trainer.evaluate(dataset(), lambda part: {"loss": loss(part)}, micro_batch_size=8)


def evaluated(trainer, step, loss, optimizer):
    correct(trainer, step, loss, optimizer)
    trainer.evaluate(dataset(), lambda part: {"loss": loss(part)}, micro_batch_size=8)


def saved(trainer, step, loss, optimizer):
    correct(trainer, step, loss, optimizer)
    trainer.save(0, "/dev/null/never")


def predictions_as_a_tensor(trainer, step, loss, optimizer):
    correct(trainer, step, loss, optimizer)
    trainer.evaluate(dataset(9), lambda part: {"targets": part[1]}, micro_batch_size=8)


def train(actor, at_step_2=correct, data=None, schedule=None, **options):
    model, optimizer, warm_up = build()
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}, **options) as trainer:
        for step in trainer.steps(data or dataset(), **SCHEDULE | (schedule or {})):
            body = at_step_2 if step.index == 2 else correct
            body(trainer, step, lambda part: F.mse_loss(model(part[0]), part[1]), optimizer)
            if body is not skipped:
                warm_up.step()
            actor.at("after", step.index)
    return {"weights": model.state_dict(), "leader": trainer.is_leader, "run_id": trainer.run_id}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (skipped, "was skipped: run `for part in step:` to its end"),
        (repeated, "do all of the work on a part in one"),
        (broken_out_of, "was broken out of"),
        (updated_inside, "optimizer.step() belongs after the inner loop"),
        (updated_by_closure, "a closure would compute gradients on this worker alone"),
        (bare_backward, "call step.backward(loss) and not loss.backward()"),
        (backward_outside, "step.backward() belongs inside the inner loop"),
        (no_mean, "the part's mean loss"),
        (negative_weight, "zero or more"),
        (loss_read_inside, "known only once the inner loop has run"),
        (evaluated_inside, "belongs before or after a step's inner loop"),
        (predictions_as_a_tensor, "return a list"),
    ],
)
def test_a_mistake_in_the_loop_stops_every_worker(cluster, mistake, message):
    for worker in cluster.start(train, [{}, {}], mistake):
        assert isinstance(worker.error(), elf.UsageError)
        assert message in str(worker.error())


def test_a_mistake_on_one_worker_leaves_the_other_unharmed(cluster):
    a, b = (cluster.spawn(train, body, initial_workers=2) for body in (correct, broken_out_of))
    assert isinstance(b.error(), elf.UsageError)
    assert_finished([a])


@pytest.mark.parametrize("call", [evaluated, saved])
def test_a_call_that_only_some_members_make(cluster, call):
    for worker in [cluster.spawn(train, body, initial_workers=3) for body in (call, correct, correct)]:
        assert isinstance(worker.error(), elf.UsageError)
        assert "Every member must call trainer.evaluate() and trainer.save()" in str(worker.error())


def seeded_order(epoch, generator):
    return torch.randperm(SAMPLES, generator=generator)


def unseeded_order(epoch, generator):
    return torch.randperm(SAMPLES, generator=torch.Generator().manual_seed(os.getpid()))


def test_a_joiner_with_another_split_or_order_of_the_same_length_is_refused(cluster):
    data, schedule = Subset(dataset(), range(SAMPLES)), {"order": seeded_order}
    (a,) = cluster.start(train, [{("after", 0): pause}], data=data, schedule=schedule)
    a.reached("after", 0)
    for joiner, cause in [
        (cluster.spawn(train, data=Subset(dataset(60), range(10, 60)), schedule=schedule), "the Subset's indices"),
        (cluster.spawn(train, data=data, schedule={"order": unseeded_order}), "the first epoch's order"),
    ]:
        assert isinstance(joiner.error(), elf.Refused)
        assert cause in str(joiner.error())
    a.resume()
    assert_finished([a], **schedule)


def train_an_adapter(actor, base):
    model, optimizer, _ = build()
    nn.init.constant_(model[0].requires_grad_(False).bias, base)
    with elf.Trainer(model, optimizer, sync_frozen=False) as trainer:
        next(trainer.steps(dataset(), **SCHEDULE))
        actor.at("before", 0)


def test_a_joiner_whose_unsent_weights_differ_is_refused(cluster):
    cluster.spawn(train_an_adapter, 0.5, script={("before", 0): pause}).reached("before", 0)
    error = cluster.spawn(train_an_adapter, 0.25).error()
    assert isinstance(error, elf.Refused)
    assert "the frozen parameter 0.bias" in str(error)


# Errors in the user's own code

BAD_STEP = list(batches(SAMPLES, **SCHEDULE))[4]


class Corrupt(TensorDataset):
    def __getitem__(self, index):
        if index == BAD_STEP[0]:
            self.decode()
        return super().__getitem__(index)

    def decode(self):
        raise ValueError("a truncated image")


class Deadly(Corrupt):
    def decode(self):
        os.kill(os.getpid(), signal.SIGKILL)


def out_of_memory(trainer, step, loss, optimizer):
    for _ in step:
        torch.empty(1 << 60, dtype=torch.uint8)


def test_a_worker_that_runs_out_of_memory_keeps_its_traceback_and_the_rest_go_on(cluster):
    a, b = (cluster.spawn(train, body, initial_workers=2) for body in (correct, out_of_memory))
    assert_finished([a])
    assert "allocate" in str(b.error())
    assert "in out_of_memory" in b.output


def assert_checkpoint_before_the_bad_step(folder):
    checkpoint = elf.load_checkpoint(folder)
    assert checkpoint["step"] == 4
    assert_close(checkpoint["model"], plain(max_steps=4))


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_bad_sample_stops_the_job_with_a_checkpoint_and_the_steps_indices(cluster, tmp_path, num_workers):
    options = {
        "data": Corrupt(*dataset().tensors),
        "schedule": {"num_workers": num_workers},
        "checkpoint_dir": tmp_path,
    }
    *victims, last = cluster.start(train, [{}] * 4, **options)
    for victim in victims:
        assert isinstance(victim.error(), ValueError)
        assert "in decode" in victim.output
        assert str(BAD_STEP) in "".join(traceback.format_exception(victim.error()))
    for worker in (last, cluster.spawn(train, **options)):
        assert isinstance(worker.error(), elf.JobFailed | elf.Refused)
        assert "a truncated image" in str(worker.error())
        assert str(BAD_STEP) in str(worker.error())
    assert_checkpoint_before_the_bad_step(tmp_path)


def test_a_sample_that_kills_outright_does_not_burn_restarts_for_ever(make_cluster, tmp_path):
    cluster, options = make_cluster(lease=2), {"data": Deadly(*dataset().tensors), "checkpoint_dir": tmp_path}
    workers = cluster.start(train, [{}] * 3, **options)
    while workers[-1].exit_code() == -signal.SIGKILL:
        assert len(workers) < 7
        workers.append(cluster.spawn(train, **options))
    assert "without getting past step 4" in str(workers[-1].error())
    assert str(BAD_STEP) in workers[2].output
    assert_checkpoint_before_the_bad_step(tmp_path)
