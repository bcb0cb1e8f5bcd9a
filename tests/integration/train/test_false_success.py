"""A worker exits with 0 only if the job has finished, and its result exists."""

import math
import shutil
from contextlib import suppress

import pytest
import torch.nn.functional as F
from rich.progress import track

import elf
from support.harness import pause
from support.regression import SCHEDULE, STEPS, assert_close, assert_finished, build, dataset, plain, saved_steps, train

WRAPPERS = {
    "bare": lambda steps: steps,
    "enumerate": lambda steps: map(lambda pair: pair[1], enumerate(steps)),  # noqa: C417
    "generator": lambda steps: (step for step in steps),
    "progress bar": lambda steps: track(steps, total=STEPS, disable=True),
}


def catching(actor, wrapper="bare"):
    model, optimizer, warm_up = build()
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}) as trainer:
        steps = trainer.steps(dataset(), **SCHEDULE)
        with suppress(OSError):
            for step in WRAPPERS[wrapper](steps):
                for x, y in step:
                    step.backward(F.mse_loss(model(x), y))
                    actor.at("inside", step.index, trainer)
                optimizer.step()
                warm_up.step()
                if actor.at("after", step.index, trainer) == "break":
                    break
    return {"weights": model.state_dict(), "leader": trainer.is_leader, "run_id": trainer.run_id}


def fail(actor, trainer):
    raise OSError("the tracker is down")


def stop(actor, trainer):
    return "break"


@pytest.mark.parametrize(("wrapper", "place"), [*((name, "after") for name in WRAPPERS), ("bare", "inside")])
def test_an_exception_that_one_member_catches_is_its_crash(cluster, wrapper, place):
    crashed, *others = cluster.start(catching, [{(place, 5): fail}, {}, {}], wrapper)
    assert_finished(others)
    assert crashed.exit_code() == 1
    assert "was caught inside the `with` block" in str(crashed.error())


def test_an_exception_that_ends_every_members_loop_finishes_the_job(cluster):
    workers = cluster.start(catching, [{("after", 5): fail}] * 2)
    assert_finished(workers, max_steps=6)
    assert "an exception has left the loop of every member" in workers[0].output


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_break_finishes_the_job_and_the_event_says_whose(cluster, wrapper):
    assert_finished(cluster.start(catching, [{}, {("after", 5): stop}], wrapper), max_steps=6)
    (event,) = cluster.events("finish")
    assert "w1" in event.reason and "w0" not in event.reason


def test_a_final_checkpoint_that_fails_is_an_error_and_the_weights_are_put_elsewhere(cluster, tmp_path):
    folder = tmp_path / "run"
    workers = cluster.start(train, [{("after", STEPS - 1): pause}, {}], checkpoint_dir=folder)
    workers[0].reached("after", STEPS - 1)
    shutil.rmtree(folder, ignore_errors=True)
    folder.write_text("no longer a folder")
    workers[0].resume()
    for worker in workers:
        assert worker.exit_code() == 1 and isinstance(worker.error(), elf.CheckpointError)
        elsewhere = str(worker.error()).partition("It is in ")[2].removesuffix(" instead")
        assert_close(elf.load_checkpoint(elsewhere)["model"], plain())
    assert cluster.alerts("checkpoint")


def twice(actor, second_job=None, **second):
    train(actor, {"max_steps": 2})
    return train(actor, job=second_job, **second)


@pytest.mark.parametrize("second", [{}, {"width": 4}], ids=["alike", "another model"])
def test_a_second_trainer_under_a_finished_jobs_name_is_an_error(cluster, second):
    for worker in cluster.start(twice, [{}, {}], **second):
        with pytest.raises(elf.UsageError, match=r"job=.*final=False"):
            raise worker.error()


def test_a_second_trainer_works_with_a_name_or_a_controller_of_its_own(cluster):
    assert_finished(cluster.start(twice, [{}, {}], "second"))
    assert_finished([cluster.spawn(twice, env={"ELF_CONTROLLER": ""})])


def poison(actor, trainer):
    trainer._training.model[0].weight.detach().fill_(math.nan)


def test_a_loss_that_turns_nan_is_an_event_and_the_last_finite_checkpoint_stays(any_cluster, tmp_path):
    workers = any_cluster.start(train, [{("before", 4): poison}] * 2, checkpoint_dir=tmp_path, checkpoint_every=4)
    for worker in workers:
        assert worker.result()["weights"]["0.weight"].isnan().all()
    (event,) = any_cluster.alerts("not_finite")
    assert "in step 4" in event.reason
    assert saved_steps(tmp_path)[0] == 4


def rate_set_first(actor, **options):
    """Its scheduler steps before the inner loop, which a resume runs again."""
    model, optimizer, warm_up = build()
    with elf.Trainer(model, optimizer, state={"warm_up": warm_up}, **options) as trainer:
        for step in trainer.steps(dataset(), **SCHEDULE):
            if step.index:
                warm_up.step()
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
                actor.at("inside", step.index, trainer)
            optimizer.step()
    return model.state_dict()


def test_a_checkpoint_from_within_a_step_is_of_that_steps_start(cluster, tmp_path):
    crashed = cluster.spawn(rate_set_first, script={("inside", 4): fail}, checkpoint_dir=tmp_path)
    assert isinstance(crashed.error(), OSError) and saved_steps(tmp_path) == [4]
    assert_close(cluster.spawn(rate_set_first, checkpoint_dir=tmp_path).result(), plain())
