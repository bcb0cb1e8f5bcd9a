"""A stream that is damaged, flaky, stuck or not repeatable never gives wrong batches in silence."""

import os
import random
import time
from functools import partial

import pytest
import torch

import elf
from support.harness import await_go, kill
from support.streams import SeekingLines, assert_trained, read_lines, stream_of, to_samples, train, write_shards

LOADING = pytest.mark.parametrize("loading", [{}, {"num_workers": 1}], ids=["here", "in a loader process"])


@pytest.fixture
def paths(tmp_path):
    return write_shards(tmp_path / "data")


@pytest.mark.parametrize(
    ("damage", "message", "loading"),
    [
        (lambda path: path.unlink(), "record 0 of the shard '{}': FileNotFoundError", {}),
        (lambda path: path.write_text(path.read_text()[:-40]), "record 15 of the shard '{}': JSONDecodeError", {}),
        (
            lambda path: path.write_text(path.read_text().replace('"id": 113', '"di": 113')),
            "records 10 to 14 of the shard '{}': KeyError('id')",
            {"num_workers": 1},
        ),
    ],
    ids=["missing", "cut", "corrupt"],
)
def test_a_bad_shard_is_named_and_the_run_resumes_once_it_is_mended(cluster, paths, tmp_path, damage, message, loading):
    stream, whole = stream_of(paths), paths[5].read_text()
    job = partial(train, data=stream, schedule={"shuffle": False} | loading, checkpoint_dir=tmp_path / "run")
    damage(paths[5])
    for worker in cluster.start(job, [{}] * 2):
        assert isinstance(worker.error(), elf.DataError) and message.format(paths[5]) in str(worker.error())
    paths[5].write_text(whole)
    resumed = cluster.spawn(job)
    assert_trained([resumed], stream, shuffle=False)
    assert resumed.told("step")[0][0] > 5


def keep_lines(path, count, *_):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:count]))


@pytest.mark.parametrize("read", [read_lines, SeekingLines])
def test_a_shard_that_is_shorter_at_a_resume(make_cluster, paths, tmp_path, read):
    job = partial(train, data=stream_of(paths, read), checkpoint_dir=tmp_path / "run")
    make_cluster().spawn(job, schedule={"shuffle": False, "max_steps": 8}).result()
    keep_lines(paths[2], 12)
    error = make_cluster().spawn(job, schedule={"shuffle": False}).error()
    assert f"{paths[2]}' ends at record 12, but had 30 or more" in str(error)


def test_a_shard_that_is_shorter_in_a_later_epoch(cluster, paths):
    worker = cluster.spawn(
        train, stream_of(paths), {"shuffle": False}, script={("after", 11): partial(keep_lines, paths[0], 20)}
    )
    assert f"{paths[0]}' ends at record 20, but had 23" in str(worker.error())


def flaky(folder, path):
    """Each of a few records fails once, on whichever worker comes first."""
    for number, record in enumerate(read_lines(path)):
        if number in (0, 12, 13) and not (mark := folder / f"{path.name}-{number}").exists():
            mark.touch()
            raise (ConnectionResetError if number else RuntimeError)("the storage has hiccuped")
        yield record


@LOADING
def test_a_read_that_fails_once_is_tried_again(cluster, paths, tmp_path, loading):
    workers = cluster.start(train, [{}] * 2, stream_of(paths, partial(flaky, tmp_path)), loading)
    assert_trained(workers, stream_of(paths))
    assert len(list(tmp_path.glob("part-*"))) == 13 and not cluster.failures()


def hanging(at, path):
    for number, record in enumerate(read_lines(path)):
        try:
            time.sleep(1000 * (number == at))
        except Exception:  # as a reader does that passes over bad records
            continue
        yield record


@LOADING
@pytest.mark.parametrize(("record", "schedule", "options"), [(2, {"timeout": 0.5}, {}), (35, {}, {"step_timeout": 1})])
def test_a_read_that_hangs_has_a_deadline(cluster, paths, loading, record, schedule, options):
    error = cluster.spawn(train, stream_of(paths[2:], partial(hanging, record)), schedule | loading, **options).error()
    assert isinstance(error, elf.DataError) and f"hangs at record {record} of the shard '{paths[2]}'" in str(error)


def dying(path):
    for number, record in enumerate(read_lines(path)):
        if number == 35:
            os._exit(3)
        yield record


def test_a_loader_process_that_dies(cluster, paths):
    error = cluster.spawn(train, stream_of(paths, dying), {"num_workers": 2}).error()
    assert f"exited with 3, at record 35 of the shard '{paths[2]}'" in str(error)


def shuffled_by_process(after, path):
    records = list(read_lines(path))
    return records[:after] + random.Random(os.environ["ELF_NAME"]).sample(records[after:], len(records[after:]))


def by_rank(path):
    return list(read_lines(path))[int(os.environ["RANK"]) :: int(os.environ["WORLD_SIZE"])]


def test_a_stream_that_splits_itself_by_rank_is_refused_on_every_rank(cluster, paths):
    for rank in "01":
        worker = cluster.spawn(train, stream_of(paths, by_rank), env={"RANK": rank, "WORLD_SIZE": "2"})
        assert "splits itself by rank" in str(worker.error())


def test_a_joiner_whose_stream_differs_is_refused(cluster, paths):
    stream = stream_of(paths, partial(shuffled_by_process, 0))
    cluster.spawn(train, stream, script={("after", 0): await_go}).reached("after", 0)
    error = cluster.spawn(train, stream).error()
    assert isinstance(error, elf.Refused) and "must not depend on the process" in str(error)


def test_one_that_differs_only_later_is_found_out_when_a_lane_changes_hands(cluster, paths):
    stream = stream_of(paths, partial(shuffled_by_process, 10))
    survivor, _ = cluster.start(train, [{}, {("inside", 6): kill}], stream, {"shuffle": False})
    assert isinstance(survivor.error(), elf.DataError) and "other samples than before" in str(survivor.error())


def backwards_for_w1(after, path):
    records = list(read_lines(path))
    return records[:after] + records[after:][:: -1 if os.environ["ELF_NAME"] == "w1" else 1]


def test_a_joiner_is_compared_in_more_than_its_first_window(cluster, paths):
    stream = stream_of(paths, partial(backwards_for_w1, 1), window=1)
    cluster.spawn(train, stream, script={("after", 0): await_go}).reached("after", 0)
    assert isinstance(cluster.spawn(train, stream).error(), elf.Refused)


@pytest.mark.parametrize(
    ("window", "first_shard"),
    [(8, 23), (5, 9), (2, 23), (8, 2)],
    ids=["plainly", "but for the first window's last record", "in small windows", "after a short shard"],
)
def test_a_resume_is_refused_if_the_stream_differs_all_over(make_cluster, tmp_path, window, first_shard):
    paths = write_shards(tmp_path / "data", (first_shard, 41, 30))
    stream = stream_of(paths, partial(backwards_for_w1, 0), window=window)
    job = partial(train, data=stream, checkpoint_dir=tmp_path / "run")
    make_cluster().spawn(job, schedule={"max_steps": 4}).result()
    assert "pass check_data=False" in str(make_cluster().spawn(job, name="w1").error())
    forced = make_cluster().spawn(job, name="w1", check_data=False)
    assert forced.result() and "data that has changed" in forced.output


def mended(records, generator):
    return [(number, x * (number != 39), y) for number, x, y in to_samples([*records], generator)]


def test_a_resume_on_a_mended_sample_only_warns(make_cluster, paths, tmp_path):
    job = partial(train, checkpoint_dir=tmp_path / "run")
    make_cluster().spawn(job, stream_of(paths), {"shuffle": False, "max_steps": 6}).result()
    resumed = make_cluster().start(job, [{}] * 2, stream_of(paths, transform=mended), {"shuffle": False})
    assert all(each.result() for each in resumed)
    assert any("records 15 to 19" in each.output and "data that has changed" in each.output for each in resumed)


class ReadingAhead(SeekingLines):
    """Its state is ahead of what it has yielded."""

    def __iter__(self):
        records = super().__iter__()
        while chunk := [record for _, record in zip(range(3), records, strict=False)]:
            yield from chunk


def test_a_reader_that_seeks_wrongly_is_replayed(cluster, paths):
    survivor, _ = cluster.start(train, [{}, {("inside", 3): kill}], stream_of(paths, ReadingAhead), {"shuffle": False})
    assert_trained([survivor], stream_of(paths), shuffle=False)
    assert "has not brought the reader back" in survivor.output


def evaluate_unseeded(actor):
    model = torch.nn.Linear(1, 1)
    stream = elf.Stream([100], lambda size: random.Random().sample(range(size), size))
    with elf.Trainer(model, torch.optim.SGD(model.parameters())) as trainer:
        for _ in trainer.steps(range(4), batch_size=4):
            trainer.evaluate(stream, lambda batch: {}, micro_batch_size=8)


def test_an_evaluation_is_refused_before_a_second_worker_has_come(cluster):
    assert "was read twice" in str(cluster.spawn(evaluate_unseeded).error())


def test_a_hang_has_its_deadline_while_the_pipe_is_full(cluster, paths):
    stream = stream_of(paths[2:3] * 1000, partial(hanging, 9), lanes=1000, window=20)
    error = cluster.spawn(train, stream, {"num_workers": 1, "timeout": 0.5}).error()
    assert "hangs at record 9" in str(error)
