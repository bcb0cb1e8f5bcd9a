"""What the controller says of a job's time, beside the workers' own clocks."""

import itertools
import time

import pytest
import torch.nn.functional as F
from torch.utils.data import Dataset

import elf
from elf_controller._server.ledger import SETTLE_SECONDS
from support.harness import await_go, freeze, kill, leave, pause, protocol_state, wait_until
from support.regression import build, dataset

STEP = 0.3
LEASE = 2
OWN_CODE = 1.5


def let_one_in(actor, trainer):
    """Stands for an evaluation: the job's own work, however long."""
    began = time.time()
    await_go(actor, trainer)
    actor.tell("own code", (began, time.time() - began))


def let_one_go(actor, trainer):
    began = time.time()
    leave(actor, trainer)
    actor.tell("own code", (began, time.time() - began))


def evaluate(actor, trainer):
    actor.tell("own code", (time.time(), OWN_CODE))
    time.sleep(OWN_CODE)


def train(actor, folder, steps, cold_start=0):
    model, optimizer, warm_up = build(actor.device)
    with elf.Trainer(
        model, optimizer, state={"warm_up": warm_up}, checkpoint_dir=folder, checkpoint_every=20
    ) as trainer:
        for step in trainer.steps(dataset(), batch_size=12, drop_last=True, max_steps=steps):
            for x, y in step:
                time.sleep(STEP + cold_start)
                cold_start = 0
                step.backward(F.mse_loss(model(x), y))
                actor.at("inside", step.index, trainer)
            actor.tell("commit", (time.time(), step.index, trainer.world_size))
            optimizer.step()
            actor.at("after", step.index, trainer)


def costs(cluster):
    return [event for event in cluster.events() if event.HasField("lost_seconds")]


@pytest.mark.long
def test_a_scripted_run_of_faults(standing, tmp_path):
    controller, cluster = standing(lease=LEASE)
    options = (tmp_path / "checkpoints", 30)
    own = {("after", 7): let_one_in, ("after", 8): evaluate, ("after", 24): pause}
    scripts = [own, {("inside", 3): kill}, {("inside", 13): freeze}, {("after", 16): let_one_go}]
    first, *_, leaver = cluster.start(train, scripts, *options)
    first.reached("after", 7)
    joiner = cluster.spawn(train, *options, cold_start=1)
    first.reached("after", 24)
    wait_until(lambda: cluster.job().step == 25 and len(costs(cluster)) == 4)
    first.signal(9)
    joiner.signal(9)
    wait_until(lambda: cluster.job().state == "interrupted")
    before = cluster.job()
    controller.kill()
    controller.start()
    assert cluster.job().lost_seconds > before.lost_seconds and cluster.job().goodput < before.goodput
    last = cluster.spawn(train, *options, cold_start=1)
    last.result()

    commits, own_code = first.told("commit"), first.told("own code") + leaver.told("own code")
    pauses = [
        end - start - STEP - sum(seconds for began, seconds in own_code if start < began < end)
        for (start, _, size), (end, _, new_size) in itertools.pairwise(commits)
        if size != new_size
    ]
    outage = last.told("commit")[0][0] - STEP - commits[19][0]
    events = costs(cluster)
    assert [(event.kind, event.steps_redone) for event in events] == [
        ("failure", 1),
        ("join", 0),
        ("failure", 1),
        ("leave", 0),
        ("resume", 5),
    ]
    assert [event.lost_seconds for event in events] == pytest.approx([*pauses, outage], abs=STEP)
    assert min(events[1].lost_seconds, events[2].lost_seconds) > 1 - STEP  # so that agreeing means something
    assert [event.step for event in cluster.events() if event.cause == "resume"] == [20, 20]
    job, wall = cluster.job(), last.told("commit")[-1][0] - commits[0][0] + STEP
    assert (job.lost_seconds, job.steps_redone) == (pytest.approx(sum(event.lost_seconds for event in events)), 7)
    assert job.lost_seconds / (1 - job.goodput) == pytest.approx(wall, abs=STEP)


def work_beside_steps(actor, kind):
    model, optimizer, _ = build(actor.device)

    def work(*_):
        actor.at("own code", step.index, trainer)
        time.sleep(OWN_CODE)
        return {}

    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset(), batch_size=12, max_steps=12):
            if step.index == 6 and kind == "before the inner loop":
                work()
            elif step.index == 6 and kind == "on_leader":
                trainer.on_leader(work)
            elif step.index == 6:
                trainer.evaluate(range(2), work, micro_batch_size=1)
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["before the inner loop", "on_leader", "evaluate"])
def test_work_that_is_not_done_again_is_no_cost_of_a_failure(cluster, kind):
    first, second = cluster.start(work_beside_steps, [{("own code", 6): pause}, {}], kind)
    first.reached("own code", 6)
    second.signal(9)
    wait_until(cluster.failures)
    first.resume()
    first.result()
    [failure] = costs(cluster)
    assert failure.kind == "failure" and failure.lost_seconds < OWN_CODE / 2


def linger_before_leaving(actor):
    model, optimizer, _ = build(actor.device)
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset(), batch_size=12, max_steps=100_000):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            actor.at("after", step.index, trainer)
            if (state := protocol_state(trainer)).leaving and state._agreed_go:
                pause(actor, trainer)


def test_a_leave_gets_its_cost_however_late_the_leaver_goes(standing):
    controller, cluster = standing()
    _, leaver = cluster.start(linger_before_leaving, [{}, {("after", 3): leave}])
    wait_until(lambda: cluster.job().lost_seconds)
    heard = time.monotonic()
    wait_until(lambda: cluster.job().step and time.monotonic() > heard + 2 * SETTLE_SECONDS)
    cluster.spawn(linger_before_leaving)
    join = wait_until(lambda: cluster.events("join")[2:])[0]
    assert not cluster.events("leave")
    controller.kill()
    controller.start()
    leaver.resume()
    wait_until(lambda: len(costs(cluster)) == 2)
    joined, left = costs(cluster)
    assert (left.kind, joined.id) == ("leave", join.id)
    assert left.lost_seconds != joined.lost_seconds and left.step < join.step


class SlowData(Dataset):
    def __init__(self, seconds):
        self.data, self.seconds = dataset(), seconds

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.data[index]


def train_unevenly(actor, data=0, inside=0, after=0):
    model, optimizer, _ = build(actor.device)
    with elf.Trainer(model, optimizer, balance=False) as trainer:
        for step in trainer.steps(SlowData(data), batch_size=2, max_steps=10_000):
            for x, y in step:
                time.sleep(inside)
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            time.sleep(after)


@pytest.mark.parametrize(("place", "figure"), [("data", "data"), ("inside", "compute"), ("after", "compute")])
def test_the_slow_member_and_what_it_is_slow_at(any_cluster, place, figure):
    delay = 0.5 if "cuda" in str(any_cluster.device) else 0.1  # other tests take turns on the GPU
    any_cluster.spawn(train_unevenly, name="quick", initial_workers=2)
    any_cluster.spawn(train_unevenly, name="slow", initial_workers=2, **{place: delay})
    wait_until(lambda: any_cluster.job().step > 15)

    def largest(worker):
        seconds = {each: getattr(worker, f"{each}_seconds") for each in ("data", "compute", "wait")}
        assert sum(seconds.values()) == pytest.approx(worker.telemetry.step_seconds, rel=0.2)
        return max(seconds, key=seconds.get)

    workers = any_cluster.workers()
    assert {name: (largest(worker), worker.slowest) for name, worker in workers.items()} == {
        "quick": ("wait", False),
        "slow": (figure, True),
    }
    assert getattr(workers["slow"], f"{figure}_seconds") > 0.8 * delay
