"""The calls that a framework's loop needs: work on the leader, a job's config, a first step, a peek, and lists."""

import pytest
import torch
import torch.nn.functional as F

import elf
from support import replicas
from support.harness import await_go, kill, wait_until
from support.regression import SCHEDULE, assert_close, build, dataset


def work_on_leader(actor):
    (model, optimizer, _), results = build(actor.device), []

    def work():
        actor.tell("work", step.index)
        actor.at("work", step.index)
        return {"by": actor.name, "value": torch.full((2,), step.index)}

    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=3):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            actor.at("after", step.index)
            results.append(trainer.on_leader(work))
    return [(each["by"], each["value"].tolist()) for each in results], trainer.on_leader(lambda: "last")


def test_the_leaders_work_is_taken_over_and_its_result_reaches_all(any_cluster):
    scripts = [{("work", 1): kill}, {}, {}, {("after", 2): kill}]
    _, second, third, _ = any_cluster.start(work_on_leader, scripts)
    assert second.result()[0] == third.result()[0] == [("w0", [0, 0]), ("w1", [1, 1]), ("w1", [2, 2])]
    assert {second.result()[1], third.result()[1]} == {"last", None}
    assert (second.told("work"), third.told("work")) == ([1, 2], [])


def train_with_config(actor, steps=6, edit=None, **options):
    config = elf.job_config(lambda workers: {"size": 4 * workers, "name": actor.name[:1]}, **options)
    model, optimizer, _ = build()
    with elf.Trainer(model, optimizer, config=config | (edit or {}), **options) as trainer:
        for step in trainer.steps(dataset(), batch_size=8, max_steps=steps):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            actor.at("after", step.index, trainer)
    return config


def test_joiners_and_resumes_get_the_config_of_the_jobs_start(cluster, make_cluster, tmp_path):
    first = cluster.start(train_with_config, [{("after", 1): await_go}, {}], checkpoint_dir=tmp_path / "run")
    first[0].reached("after", 1)
    assert "config.size is 5 here, but 8 in the job" in str(cluster.spawn(train_with_config, edit={"size": 5}).error())
    joiner = cluster.spawn(train_with_config, name="x")
    assert [each.result() for each in (*first, joiner)] == [{"size": 8, "name": "w"}] * 3
    for option in ("checkpoint_dir", "resume_from"):
        assert make_cluster().spawn(train_with_config, 8, **{option: tmp_path / "run"}).result()["size"] == 8
    assert make_cluster().spawn(train_with_config, checkpoint_dir=tmp_path / "new").result()["size"] == 4


@pytest.mark.parametrize("config", [[1], {1: 2}, {"a": object()}, {"a": "x" * 20_000}])
def test_a_config_that_is_not_small_json_is_refused(config):
    with pytest.raises(elf.UsageError, match="config"):
        elf.Trainer(*build()[:2], config=config)


def train_from(actor, is_stream, **options):
    (model, optimizer, _), data = build(), dataset()
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(replicas.as_stream(data) if is_stream else data, **SCHEDULE, **options):
            for x, y in step:
                step.backward(F.mse_loss(model(x), y))
            optimizer.step()
            actor.at("after", step.index, trainer)
    return model.state_dict()


@pytest.mark.parametrize("is_stream", [False, True], ids=["indexed", "a stream"])
def test_a_job_begins_at_its_founders_start(cluster, make_cluster, is_stream):
    alone = make_cluster().spawn(train_from, is_stream, skip=range(9))
    founder = cluster.spawn(train_from, is_stream, start=9, initial_workers=2, script={("after", 11): await_go})
    wait_until(cluster.workers, "the founder")
    second = cluster.spawn(train_from, is_stream, initial_workers=2)
    founder.reached("after", 11)
    for process in (cluster.spawn(train_from, is_stream, start=11), second, founder):
        assert_close(process.result(), alone.result())


def peek_and_list(actor):
    (model, optimizer, _), seen = build(actor.device), []
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(range(9), batch_size=4, micro_batch_size=2, epochs=1):
            first, parts = step.peek(), []
            for indices in step:
                parts.append(indices)
                step.add(parts=[{"indices": indices, "offset": step.offset}])
                actor.at("inside", step.index)
            assert first is (parts[0] if parts else None) or step.index == 1
            listed = step.totals["parts"]
            assert torch.cat([each["indices"] for each in listed]).tolist() == step.indices
            seen.append((step.batch_size, [each["offset"] for each in listed]))
    return seen


def test_a_peek_gives_the_first_part_and_lists_are_joined_in_order(any_cluster):
    _, *others = any_cluster.start(peek_and_list, [{("inside", 1): kill}, {}, {}])
    assert [each.result() for each in others] == [[(4, [0, 2]), (4, [0, 2]), (1, [0])]] * 2
