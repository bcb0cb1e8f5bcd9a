"""The members compare their weights at a `break`, whatever the script does between that and the end of the block."""

import time

import pytest
import torch
import torch.nn.functional as F

import elf
from elf._state.manager import StateManager
from support.harness import Trap, is_evicted, kill, wait_until
from support.regression import SCHEDULE, STEPS, assert_close, assert_finished, build, dataset, plain, saved_steps

STEP_TIMEOUT = 2
either_way = pytest.mark.parametrize("kept", [False, True], ids=["iterator dropped", "iterator kept"])


def train(actor, kept=False, loops=1, **options):
    model, optimizer, warm_up = build()
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}, **options) as trainer:
        steps = [trainer.steps(dataset(), **SCHEDULE)]
        for _ in range(loops):
            try:
                for step in steps[0] if kept else steps.pop():
                    for x, y in step:
                        step.backward(F.mse_loss(model(x), y))
                    actor.at("committed", step.index, trainer)
                    optimizer.step()
                    warm_up.step()
                    if actor.at("after", step.index, trainer) == "break":
                        break
            except OSError:
                actor.at("caught", 0, trainer)
            actor.at("behind the loop", 0, trainer)
            leader = trainer.is_leader
    return {"weights": model.state_dict(), "leader": leader, "run_id": trainer.run_id}


def stop(actor, trainer):
    return "break"


def halve(actor, trainer):
    for parameter in trainer._training.parameters:
        parameter.detach().mul_(0.5)


def halve_and_stop(actor, trainer):
    halve(actor, trainer)
    return "break"


def outlast_the_timeout(actor, trainer):
    time.sleep(2 * STEP_TIMEOUT)


def evaluate_slowly(actor, trainer):
    trainer.evaluate(range(8), lambda _: time.sleep(STEP_TIMEOUT / 4) or {}, micro_batch_size=1)


def fail(actor, trainer):
    raise OSError


@either_way
@pytest.mark.parametrize(("members", "breaker"), [(2, 0), (3, 2)])
def test_a_change_behind_the_loop_is_no_damage_and_one_member_leads(cluster, kept, members, breaker):
    scripts = [{("behind the loop", 0): halve} for _ in range(members)]
    scripts[breaker]["after", 5] = stop
    results = [worker.result() for worker in cluster.start(train, scripts, kept)]
    for result in results:
        assert_close(result["weights"], {name: value / 2 for name, value in plain(max_steps=6).items()})
    assert sum(result["leader"] for result in results) == 1
    assert not cluster.events("error")


@either_way
def test_damage_is_mended_before_the_code_behind_the_loop(cluster, kept):
    scripts = [{("after", 5): action} for action in (halve_and_stop, stop, stop)]
    assert_finished(cluster.start(train, scripts, kept), max_steps=6)


def to_eval_mode(actor, trainer):
    trainer._training.model.eval()


@either_way
def test_eval_mode_behind_the_loop_does_not_reach_a_run_that_trains_further(cluster, tmp_path, kept):
    script = {("after", 5): stop, ("behind the loop", 0): to_eval_mode}
    cluster.spawn(train, kept, script=script, checkpoint_dir=tmp_path).result()
    assert all(elf.load_checkpoint(tmp_path)["extras"]["model"]["training"].values())


def test_a_kept_iterator_serves_a_second_loop(cluster):
    assert_finished(cluster.start(train, [{("after", 5): stop}] * 2, kept=True, loops=2))


@pytest.mark.parametrize("slow", [1, 2])
def test_code_behind_the_loop_has_no_deadline(cluster, tmp_path, slow):
    scripts = [
        {("after", 5): stop} | ({("behind the loop", 0): outlast_the_timeout} if n < slow else {}) for n in (0, 1)
    ]
    assert_finished(cluster.start(train, scripts, step_timeout=STEP_TIMEOUT, checkpoint_dir=tmp_path), max_steps=6)
    assert saved_steps(tmp_path) == [6] and not cluster.failures()


def test_members_that_evaluate_are_not_put_out_by_one_that_has_broken_out(cluster):
    scripts = [{("after", 5): action} for action in (evaluate_slowly, evaluate_slowly, stop)]
    assert_finished(cluster.start(train, scripts, step_timeout=STEP_TIMEOUT), max_steps=6)
    assert not cluster.failures()


def test_a_periodic_checkpoint_of_the_last_step_does_not_escape_the_comparison(cluster, tmp_path):
    scripts = [{("after", 4): halve}, {}, {("after", 4): stop}]
    assert_finished(cluster.start(train, scripts, checkpoint_dir=tmp_path, checkpoint_every=5), max_steps=5)
    assert_close(elf.load_checkpoint(tmp_path)["model"], plain(max_steps=5))


@pytest.mark.parametrize("step", [9, STEPS - 1])
def test_a_member_that_was_outvoted_does_not_win_the_tie_when_its_sender_dies(cluster, step):
    scripts = [{("after", step): halve}, {("after", step): Trap(StateManager, "transfer", kill)}, {}]
    damaged, _, sound = cluster.start(train, scripts, drift_every=10)
    assert_close(sound.result()["weights"], plain())
    damaged.exit_code()
    for result in damaged.told("result"):  # if it was back in time
        torch.testing.assert_close(result["weights"], sound.result()["weights"], rtol=0, atol=0)
    assert "a repair of this worker's state has failed" in damaged.output and not cluster.alerts("no_majority")


def await_eviction(actor, trainer):
    wait_until(lambda: is_evicted(trainer))


@pytest.mark.parametrize(("peer_dies_at", "handler"), [(5, {}), (9, {("caught", 0): await_eviction})])
def test_a_step_whose_update_an_exception_has_skipped_is_never_saved(cluster, tmp_path, peer_dies_at, handler):
    scripts = [{("after", peer_dies_at): kill}, {("committed", 5): fail} | handler]
    _, raised = cluster.start(train, scripts, checkpoint_dir=tmp_path, step_timeout=STEP_TIMEOUT)
    assert "was caught inside the `with` block" in str(raised.error())
    assert 6 not in saved_steps(tmp_path)
