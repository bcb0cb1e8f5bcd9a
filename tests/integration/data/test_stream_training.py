"""Streams through joins, kills and resumes, against one plain process."""

import signal
import time
from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils.data import IterableDataset

import elf
from elf._comm.group import Group
from support import regression, streams
from support.harness import Trap, await_go, await_workers, freeze, kill, leave, wait_until
from support.regression import sizes
from support.streams import SeekingLines, assert_trained, read_lines, stream_of, tallied, train, write_shards


@pytest.fixture
def paths(tmp_path):
    return write_shards(tmp_path / "data")


@pytest.mark.parametrize(
    ("read", "schedule", "loading"),
    [
        (read_lines, {}, {}),
        (SeekingLines, {"skip": range(6, 8), "drop_last": True}, {"num_workers": 2, "micro_batch_size": 3}),
    ],
    ids=["plain", "with options"],
)
def test_kills_a_join_and_a_resume_at_another_size(make_cluster, device, paths, tmp_path, read, schedule, loading):
    stream, cluster = stream_of(paths, read), make_cluster(device=device)
    job = partial(train, data=stream, schedule=schedule | loading, checkpoint_dir=tmp_path / "run", checkpoint_every=3)
    old, victim = cluster.start(job, [{("after", 3): await_go, ("inside", 17): kill}, {("inside", 2): kill}])
    old.reached("after", 3)
    joiner = cluster.spawn(job, script={("inside", 17): kill})
    assert [each.exit_code() for each in (old, victim, joiner)] == [-9] * 3
    resumed = make_cluster(device=device).start(job, [{}] * 4)
    assert_trained(resumed, stream, **schedule)
    assert (sizes(old), sizes(resumed[0])) == ([2, 1, 2], [4])
    assert resumed[0].told("step")[0][0] > 0


def test_a_leave_and_a_kill_while_samples_are_sent(cluster, paths):
    stream = stream_of(paths)
    scripts = [{("after", 9): leave}, {}, {("before", 3): Trap(Group, "exchange_each", kill)}]
    _, survivor, victim = cluster.start(train, scripts, stream)
    assert_trained([survivor], stream)
    assert (sizes(survivor), victim.exit_code()) == ([3, 2, 1], -9)


def test_a_worker_that_was_evicted_comes_back(make_cluster, paths):
    stream, cluster = stream_of(paths), make_cluster(lease=1)
    steady, frozen = cluster.start(train, [{("after", 9): await_workers(2)}, {("inside", 2): freeze}], stream)
    steady.reached("after", 9)
    frozen.signal(signal.SIGCONT)
    assert_trained([steady, frozen], stream)
    assert sizes(steady) == [2, 1, 2]


def test_deterministic_gives_the_same_bits(make_cluster, paths):
    job = partial(train, data=stream_of(paths), schedule={"micro_batch_size": 2}, deterministic=True)
    alone = make_cluster().spawn(job)
    survivor, *_ = make_cluster().start(job, [{}, {("inside", 5): kill}, {}])
    torch.testing.assert_close(survivor.result(), alone.result(), rtol=0, atol=0)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_reading_is_shared(cluster, tmp_path, num_workers):
    stream = stream_of(write_shards(tmp_path / "data", [150, 90, 20, 140, 200]), lanes=4, window=20)
    schedule, tally = {"batch_size": 25, "epochs": 1}, tmp_path / "tally"
    workers = cluster.start(train, [{}] * 3, stream, schedule | {"num_workers": num_workers}, env={"TALLY": str(tally)})
    assert_trained(workers, stream, **schedule)
    for work in ("read", "transform"):
        assert len(tallied(tally, work)) == 600 + 3 * 2 * 7  # and each worker's look at the first records
        assert min(Counter(tallied(tally, work)).values()) > 20


def read_at_a_gate(gate, path):
    """One worker gets no further than record 50 until the gate is there."""
    for number, record in enumerate(read_lines(path)):
        if number == 50 and gate:
            wait_until(gate.exists)
        yield record


def test_nobody_waits_while_a_joiner_finds_its_place(cluster, tmp_path):
    paths, tally = write_shards(tmp_path / "data", [700, 700]), tmp_path / "tally"
    schedule = {"epochs": 1, "num_workers": 1}
    script = {("after", 40): await_go, ("after", 60): partial(open_gate, tmp_path / "gate", tally)}
    first = cluster.spawn(train, stream_of(paths), schedule, script=script)
    first.reached("after", 40)
    gated = stream_of(paths, partial(read_at_a_gate, tmp_path / "gate"))
    joiner = cluster.spawn(train, gated, schedule, env={"TALLY": str(tally)})
    assert_trained([first, joiner], stream_of(paths), epochs=1)
    assert joiner.told("step")[0][0] < 45
    assert len(tallied(tally, "transform")) > 200


def open_gate(gate, tally, actor, trainer):
    assert trainer.world_size == 2 and len(tallied(tally, "read")) < 100
    gate.touch()
    wait_until(lambda: len(tallied(tally, "read")) > 150)


class Plain(IterableDataset):
    def __init__(self, paths, seconds=0):
        self._paths, self._seconds = paths, seconds

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        for path in self._paths:
            for sample in streams.to_samples(read_lines(path), generator):
                time.sleep(self._seconds)
                yield sample


def test_a_dataset_that_cannot_seek_is_replayed_for_longer_than_step_timeout(make_cluster, tmp_path):
    paths = write_shards(tmp_path / "data", [800])
    schedule = {"batch_size": 50, "epochs": 1, "shuffle": False}
    job = partial(train, schedule=schedule, checkpoint_dir=tmp_path / "run", checkpoint_every=1)
    tally = tmp_path / "tally"
    scripts = [{("inside", 6): kill}, {("after", 11): leave}]
    _, survivor = make_cluster().start(job, scripts, Plain(paths), env={"TALLY": str(tally)})
    survivor.result()
    assert "replaying" not in survivor.output and tallied(tally, "read").count("w1") == 800 + 2 * 8
    cluster = make_cluster()
    resumed = [cluster.spawn(job, Plain(paths, seconds), initial_workers=2, step_timeout=2) for seconds in (0, 0.004)]
    assert_trained(resumed, elf.Stream([Plain(paths)], iter), **schedule)
    assert "records=686" in resumed[0].output and "give the dataset state_dict" in resumed[0].output
    assert (sizes(resumed[0]), cluster.failures()) == ([2], [])


def in_three_phases(actor, stream, folder):
    model, optimizer, _ = regression.build()
    with elf.Trainer(model, optimizer, checkpoint_dir=folder, checkpoint_every=2) as trainer:
        for data, final in ((stream, False), (regression.dataset(), False), (stream, True)):
            options = {"epochs": 1, "batch_size": lambda index: 8 + index // 5, "final": final}
            for step in trainer.steps(data, warm_up=lambda part: model(part[-2]).sum().backward(), **options):
                for *_, x, y in step:
                    step.backward((model(x) - y).square().mean())
                    actor.at("inside", step.index, trainer)
                optimizer.step()
                actor.at("after", step.index, trainer)
    return model.state_dict()


def test_phases_a_ramp_and_a_warm_up(make_cluster, paths, tmp_path):
    stream, cluster = stream_of(paths), make_cluster()
    alone = make_cluster().spawn(in_three_phases, stream, tmp_path / "alone")
    first = cluster.spawn(
        in_three_phases, stream, tmp_path / "run", script={("after", 18): await_go, ("inside", 22): kill}
    )
    first.reached("after", 18)
    assert cluster.spawn(in_three_phases, stream, tmp_path / "run", script={("inside", 22): kill}).exit_code() == -9
    for worker in make_cluster().start(in_three_phases, [{}] * 2, stream, tmp_path / "run"):
        regression.assert_close(worker.result(), alone.result())


def test_a_resume_that_skips_all_that_is_left_finishes(make_cluster, paths, tmp_path):
    stream, folder = stream_of(paths), tmp_path / "run"
    make_cluster().spawn(train, stream, {"max_steps": 5}, checkpoint_dir=folder).result()
    workers = make_cluster().start(train, [{}] * 2, stream, {"skip": range(5, 99)}, checkpoint_dir=folder)
    assert_trained(workers, stream, max_steps=5)
    assert elf.load_checkpoint(folder)["step"] == len(streams.plain(stream)[1])


def pop_ids(samples):
    ids, x, y = zip(*[(sample.pop("id"), sample["x"].mul_(2), sample["y"]) for sample in samples], strict=True)
    return torch.tensor(ids), torch.stack(x) / 2, torch.stack(y)


def as_dicts(records, generator):
    return [{"id": number, "x": x, "y": y} for number, x, y in streams.to_samples(records, generator)]


def test_a_collate_fn_may_change_the_samples_of_a_step_that_is_redone(cluster, paths):
    scripts = [{}, {("inside", 3): kill}]
    survivor, _ = cluster.start(train, scripts, stream_of(paths, transform=as_dicts), {"collate_fn": pop_ids})
    assert_trained([survivor], stream_of(paths))


def unsendable(records, generator):
    return [lambda sample=sample: sample for sample in streams.to_samples(records, generator)]


def call_each(samples):
    return torch.utils.data.default_collate([sample() for sample in samples])


def test_samples_that_cannot_be_sent_are_read_again(cluster, paths):
    workers = cluster.start(train, [{}] * 2, stream_of(paths, transform=unsendable), {"collate_fn": call_each})
    assert_trained(workers, stream_of(paths))
    assert any("cannot be sent between workers" in each.output for each in workers)


def evaluate(actor, stream, **options):
    model, optimizer, _ = regression.build(actor.device)
    calls, results = iter(range(1000)), []

    def measure(batch):
        actor.at("evaluating", next(calls))
        return {"batches": [batch[0].tolist()], "x": batch[1].sum()}

    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(stream, batch_size=8, max_steps=2):
            results.append(trainer.evaluate(stream, measure, micro_batch_size=6, **options)["batches"])
            for _, x, _ in step:
                step.backward(model(x).mean())
        return [*results, trainer.evaluate(stream, measure, micro_batch_size=6, **options)["batches"]]


def half_deaf(actor, member):
    """Loses the next exchange after the others have heard it."""
    gather = Group._gather

    def failing(group, call, *arguments):
        messages = gather(group, call, *arguments)
        if call == "the results of an evaluation":
            Group._gather = gather
            group.fail("a test's failure")
        return messages

    Group._gather = failing


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_evaluation_counts_each_sample_once_through_failures(any_cluster, paths, num_workers):
    stream = stream_of(paths)
    scripts = [{("evaluating", 2): half_deaf}, {("evaluating", 8): kill}, {}, {}]
    first, _, *others = any_cluster.start(evaluate, scripts, stream, num_workers=num_workers)
    expected = [
        [each[0] for each in batch] for *_, batch in streams.batches(stream, batch_size=6, epochs=1, shuffle=False)
    ]
    for worker in (first, *others):
        assert worker.result() == [expected] * 3
