"""Jobs that call `steps()` several times, with faults around the changes of phase."""

import copy
import signal

import pytest
import torch

import elf
from elf._state.manager import StateManager
from elf._train.rounds import Rounds
from support.harness import Trap, await_go, freeze, kill, pause, protocol_state, terminate, wait_until
from support.operating import elf_in_process
from support.phased import STEPS, Script, assert_finished, plain, train
from support.regression import assert_close, dataset, saved_steps, sizes


@pytest.fixture
def saving(tmp_path):
    return {"checkpoint_dir": tmp_path / "run"}


def trained(process):
    return [index for index, _ in process.told("step")]


def test_each_phase_has_its_own_epochs_and_end(any_cluster, saving):
    a, b = any_cluster.start(train, [{}, {}], **saving)
    assert_finished([a, b])
    epochs, last = [0] * 9 + [1] * 3 + [0] * 3 + [1] * 3, (5, 17)
    assert a.told("place") == b.told("place") == [(i // 6, i, epochs[i], i in last) for i in range(STEPS)]
    assert saved_steps(saving["checkpoint_dir"]) == [6, 12, 18]
    assert {event.kind for event in any_cluster.events()} == {"start", "join", "finish"}
    assert "warning" not in a.output + b.output


@pytest.mark.parametrize("place", [("inside", 5), ("after", 5), ("between", 1), ("inside", 6), ("between", 2)], ids=str)
def test_the_leader_is_killed(cluster, place):
    _, *others = cluster.start(train, [{place: kill}, {}, {}])
    assert_finished(others)


@pytest.mark.parametrize("with_checkpoints", [False, True])
def test_nobody_waits_for_a_joiner_that_is_between_phases(any_cluster, saving, with_checkpoints):
    options = saving if with_checkpoints else {}
    a = any_cluster.spawn(train, script={("after", 6): pause, ("after", 13): await_go}, **options)
    a.reached("after", 6)
    joiner = any_cluster.spawn(train, script={("between", 1): pause}, **options)
    joiner.reached("between", 1)
    a.resume()
    a.reached("after", 13)
    joiner.resume()
    assert_finished([a, joiner])
    assert trained(joiner) == [15, 16, 17] and not any_cluster.events("recovery")
    assert "warning" not in joiner.output


@pytest.mark.parametrize("step", [3, 4, 5])
def test_a_join_that_is_ready_as_a_phase_ends(cluster, step):
    a = cluster.spawn(train, script={("after", step): await_go, ("after", 8): await_second_worker})
    a.reached("after", step)
    joiner = cluster.spawn(train)
    assert_finished([a, joiner])
    assert sizes(a) == [1, 2] and not cluster.failures()


def await_second_worker(actor, trainer):
    wait_until(lambda: (protocol_state(trainer).go or protocol_state(trainer).assignment).size == 2)


def test_the_last_holder_hands_over_to_a_joiner_that_is_behind(cluster):
    a = cluster.spawn(train, script={("after", 12): pause, ("after", 13): terminate})
    a.reached("after", 12)
    joiner = cluster.spawn(train, script={("between", 1): pause})
    joiner.reached("between", 1)
    a.resume()
    wait_until(lambda: cluster.workers()[a.name].state == "leaving")
    joiner.resume()
    assert_finished([joiner])
    assert a.exit_code() == 143


@pytest.mark.parametrize(
    "place", [("inside", 5), ("between", 1), ("inside", 7), ("between", 2), ("inside", 15)], ids=str
)
def test_a_resume_at_another_size(make_cluster, saving, place):
    options = saving | {"checkpoint_every": 1}
    for process in make_cluster().start(train, [{place: kill}] * 2, **options):
        assert process.exit_code() == -signal.SIGKILL
    newest = saved_steps(saving["checkpoint_dir"])[-1]
    resumed = make_cluster().start(train, [{}] * 3, **options)
    assert_finished(resumed)
    assert trained(resumed[0]) == list(range(newest, STEPS)) and sizes(resumed[0]) == [3]
    assert "warning" not in resumed[0].output


def test_a_worker_that_has_passed_a_phase_carries_the_job_on_if_all_others_die(make_cluster, saving):
    cluster = make_cluster(lease=1)
    a = cluster.spawn(train, script={("after", 8): pause}, **saving)
    a.reached("after", 8)
    late = cluster.spawn(train, script={("between", 1): pause}, **saving)
    late.reached("between", 1)
    a.signal(signal.SIGKILL)
    late.resume()
    assert_finished([late])
    assert trained(late)[0] == 6


def fail(actor, trainer):
    trainer._training.model[0].weight.detach().zero_()
    raise ZeroDivisionError


def test_a_crash_between_phases_loses_nothing(cluster, saving):
    assert isinstance(cluster.spawn(train, script={("between", 2): fail}, **saving).error(), ZeroDivisionError)
    resumed = cluster.spawn(train, **saving)
    assert_finished([resumed])
    assert trained(resumed)[0] == 12


def interrupt(actor, trainer):
    raise KeyboardInterrupt


def test_a_break_that_is_interrupted_is_saved_before_the_code_behind_it_runs(cluster, saving):
    script = {("after", 11): Trap(Rounds, "end_phase", interrupt)}
    assert isinstance(cluster.spawn(train, script=script, **saving).error(), KeyboardInterrupt)
    resumed = cluster.spawn(train, **saving)
    assert_finished([resumed])
    assert resumed.told("place")[0][:2] == (2, 12)


def test_a_death_in_the_checkpoint_of_a_phase(cluster, saving):
    a, b = cluster.start(train, [{("after", 5): Trap(StateManager, "ensure_saved", kill)}, {}], **saving)
    assert_finished([b])
    assert (a.exit_code(), saved_steps(saving["checkpoint_dir"])) == (-signal.SIGKILL, [6, 12, 18])


def freeze_until_evicted(actor, trainer):
    """Or else it might pass the next barrier, on what its peer had sent before."""
    freeze(actor, trainer)
    wait_until(lambda: protocol_state(trainer).dismissal)


@pytest.mark.parametrize("place", ["after", "inside"])
def test_an_evicted_worker_wakes_in_a_later_phase(make_cluster, place):
    cluster = make_cluster(lease=2)
    hold = await_second_worker if place == "after" else pause
    a, b = cluster.start(train, [{("after", 7): hold}, {(place, 3): freeze_until_evicted}])
    a.reached("after", 7)
    b.signal(signal.SIGCONT)
    if place == "inside":
        assert isinstance(b.error(), elf.Evicted) and "start it again" in str(b.error())
        a.resume()
    assert_finished([a, b] if place == "after" else [a])


def test_steps_are_skipped_across_phases(cluster):
    skip = {"skip": [2, 5, 6, 12, 17]}
    a, b = cluster.start(train, [{("after", 13): kill}, {}], dict.fromkeys(range(3), skip))
    assert_finished([b], **skip)
    assert [index for _, index, _, is_last in b.told("place") if is_last] == [4, 16]
    assert a.exit_code() and cluster.job().step == STEPS


def larger_from_9(index):
    return index + (index >= 9)


DIFFERENCES = {
    "in phase 1, skip is 7 here, but nothing in the job": {1: {"skip": [7]}},
    "the batch of step 9 is 10 samples from place 0 here, but 9 samples": {1: {"batch_size": larger_from_9}},
    "in phase 1, final is True here, but False in the job": {1: {"final": True}},
    "in phase 2, the dataset's length is 31 here, but 30": {2: {"samples": 31}},
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_member_that_departs_from_the_majority_is_told_how(cluster, difference):
    odd = cluster.spawn(train, DIFFERENCES[difference], initial_workers=3)
    wait_until(cluster.workers)
    others = [cluster.spawn(train) for _ in range(2)]
    assert isinstance(odd.error(), elf.Refused) and difference in str(odd.error())
    assert_finished(others)


def unfreeze_head_no_more(actor, trainer):
    trainer._training.model[2].requires_grad_(False)


def test_so_is_one_whose_code_between_phases_differs(cluster):
    a, odd = cluster.start(train, [{}, {("between", 1): unfreeze_head_no_more}])
    assert "in phase 1, requires_grad=False on 2.bias is set here" in str(odd.error())
    assert_finished([a])


@pytest.mark.parametrize(
    ("changes", "difference"),
    [
        ({2: {"batch_size": 11}}, "in phase 2, batch_size is 11 here, but 10 in the job"),
        ({2: {"epochs": 3}}, "in phase 2, epochs is 3 here, but 2 in the job"),
        ({1: {"final": True}}, "phase 1 is final=True in this script"),
    ],
)
def test_a_joiner_that_differs_is_refused_at_no_cost(cluster, changes, difference):
    a = cluster.spawn(train, script={("after", 13): pause})
    a.reached("after", 13)
    error = cluster.spawn(train, changes).error()
    assert isinstance(error, elf.Refused) and difference in str(error)
    a.resume()
    assert_finished([a])
    assert not cluster.events("recovery")


def test_a_finished_job_is_extended_under_the_same_controller(cluster, saving):
    cluster.spawn(train, {1: {"final": True}}, phases=2, **saving).result()
    cluster.spawn(train, {2: {"epochs": 1}}, **saving).result()
    assert_finished([cluster.spawn(train, **saving)])
    late = cluster.spawn(train, **saving)
    assert late.exit_code() == 0 and "nothing to do" in late.output and len(cluster.events("finish")) == 3


def test_an_edited_rate_reaches_a_later_phase(make_cluster, saving):
    edited = make_cluster().spawn(train, lr=0.05)
    make_cluster().spawn(train, script={("after", 8): fail}, checkpoint_every=8, **saving).error()
    resumed = make_cluster().spawn(train, lr=0.05, override_settings=True, **saving)
    assert resumed.result() and edited.result()
    torch.testing.assert_close(resumed.told("rates"), edited.told("rates")[8:], rtol=1e-12, atol=0)


def leave(actor, trainer):
    trainer.leave()
    await_go(actor, trainer)


def test_a_worker_that_has_left_gets_no_steps_from_later_phases(cluster):
    a, b = cluster.start(train, [{}, {("after", 1): leave}])
    assert_finished([a])
    assert not b.result()["leader"] and trained(b) == [0, 1, 2]


def test_a_job_with_no_further_phase_finishes_with_a_warning(cluster):
    a, b = cluster.start(train, [{}, {}], phases=1)
    assert a.result()["leader"] != b.result()["leader"] and "no phase has followed" in a.output
    assert (cluster.job().state, cluster.job().step) == ("finished", 6)


def test_the_status_and_the_log_show_the_phase(cluster, monkeypatch, capsys):
    a = cluster.spawn(train, script={("after", 12): pause})
    wait_until(lambda: (cluster.job().step, cluster.job().phase_end) == (13, 18))
    assert "phase 2, step 13 of 18" in elf_in_process(monkeypatch, capsys, "status", "--controller", cluster.address)[1]
    assert "phase=2 step=13/18" in a.output


# In one process


def run_phase(trainer, script, **schedule):
    for step in trainer.steps(dataset(), batch_size=8, max_steps=2, **schedule):
        for x, y in step:
            step.backward(script.loss(x, y))
        script.update()


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def trainer(script, saving):
    with elf.Trainer(script.model, script.optimizer, state=script.state, **saving) as trainer:
        yield trainer


def test_evaluate_and_save_are_refused_between_phases(trainer, script, tmp_path):
    run_phase(trainer, script, final=False)
    with pytest.raises(elf.UsageError, match=r"step\.is_last"):
        trainer.save({}, tmp_path / "file")
    with pytest.raises(elf.UsageError, match="between two phases"):
        trainer.evaluate(dataset(), dict, micro_batch_size=4)
    run_phase(trainer, script)
    with pytest.raises(elf.UsageError, match="final=False"):
        run_phase(trainer, script)


def test_a_phase_must_have_ended_before_the_next(script, saving):
    with (
        pytest.raises(elf.UsageError, match="has not ended"),
        elf.Trainer(script.model, script.optimizer, **saving) as trainer,
    ):
        run_phase(trainer, script, final=False)
        next(steps := trainer.steps(dataset(), batch_size=8, final=False))
        run_phase(trainer, script)
    assert steps and saved_steps(saving["checkpoint_dir"]) == [2]


def test_closing_the_iterator_is_a_break(trainer, script):
    steps = trainer.steps(dataset(), batch_size=8, final=False)
    next(steps)
    steps.close()
    with pytest.raises(elf.UsageError, match="has ended this phase"):
        next(steps)
    run_phase(trainer, script)


def test_a_copy_of_the_weights_outside_the_state_gets_a_warning(trainer, script, capsys):
    run_phase(trainer, script, final=False)
    teacher = copy.deepcopy(script.model)
    run_phase(trainer, script)
    assert teacher and "copy of trained weights" in capsys.readouterr().err


def test_a_script_that_ends_before_its_checkpoints_phase_is_refused(cluster, make_cluster, saving):
    cluster.spawn(train, **saving).result()
    error = make_cluster().spawn(train, {1: {"final": True}}, **saving).error()
    assert isinstance(error, elf.Refused) and "it is in phase 2" in str(error)
    assert "not followed by another call" in str(make_cluster().spawn(train, phases=2, **saving).error())
    assert_close(elf.load_checkpoint(saving["checkpoint_dir"])["model"], plain())
