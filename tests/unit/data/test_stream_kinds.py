"""Each kind of stream, in one process that stops and resumes."""

import dataclasses
import io
import itertools
import json
import os
import pickle
import random
import tarfile
import types
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import elf
from elf._data.streams import wire
from elf._data.streams.packed import PackedSamples, packed
from elf._data.streams.shard_names import checksum_of, name_of


def run(data, folder, **options):
    model = torch.nn.Linear(1, 1)
    with elf.Trainer(model, torch.optim.SGD(model.parameters()), checkpoint_dir=folder, progress=False) as trainer:
        options = {"batch_size": 64, "collate_fn": list, "epochs": 1} | options
        return [part for step in trainer.steps(data, **options) for part in step]


@pytest.fixture
def resumed(tmp_path):
    """The batches, which must be the same if the run stops at a step and resumes."""

    def batches(data, stop=20, **options):
        whole = run(data, tmp_path / "whole", **options)
        first = run(data, tmp_path / "halves", **options | {"max_steps": stop})
        assert len(first) == stop and first + run(data, tmp_path / "halves", **options) == whole
        return whole

    return batches


def flat(batches):
    return [sample for batch in batches for sample in batch]


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(1500))


class Drawn(IterableDataset):
    def __iter__(self):
        torch.manual_seed(5)
        return (torch.rand(()).item() for _ in range(1500))


class OwnIterator(IterableDataset):
    def __iter__(self):
        self._next = -1
        return self

    def __next__(self):
        self._next += 1
        if self._next == 1500:
            raise StopIteration
        return self._next


class ByLoaderProcess(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 1500, info.num_workers) if info else range(1500))


class Stateful(IterableDataset):
    """It does not start over by itself."""

    def __init__(self):
        self._state, self.reads = {"next": 0}, 0

    def __iter__(self):
        while self._state["next"] < 1500:
            self._state["next"] += 1
            self.reads += 1
            yield self._state["next"] - 1

    def state_dict(self):
        return self._state

    def load_state_dict(self, state):
        self._state = state


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("kind", [Numbers, Drawn, OwnIterator, ByLoaderProcess, Stateful])
def test_unshuffled_it_has_a_data_loaders_batches(resumed, kind, num_workers):
    expected = list(DataLoader(kind(), 64, collate_fn=list))
    assert resumed(kind(), shuffle=False, epochs=2, num_workers=num_workers) == expected * 2


def test_shuffled_each_epoch_has_each_sample_once_in_another_order(resumed):
    samples = flat(resumed(Numbers(), epochs=2))
    assert sorted(samples[:1500]) == sorted(samples[1500:]) == list(range(1500))
    assert samples[:1500] not in (samples[1500:], list(range(1500)))


class Noisy(Stateful):
    def __iter__(self):
        return ((each, random.random(), np.random.rand(), torch.rand(()).item()) for each in super().__iter__())


def test_a_dataset_that_seeks_is_not_replayed_even_if_it_draws(resumed, tmp_path):
    assert len({sample[1:] for sample in flat(resumed(Noisy(), shuffle=False))}) == 1500
    run(Noisy(), tmp_path / "counted", shuffle=False, max_steps=20)
    run(data := Noisy(), tmp_path / "counted", shuffle=False)
    assert data.reads == 250 + 2 * 7


def test_a_dataset_may_be_given_a_state_dict_in_the_middle_of_a_run(tmp_path, capfd):
    first = run(Numbers(), tmp_path, max_steps=20)
    assert sorted(flat(first + run(Stateful(), tmp_path))) == list(range(1500))
    assert "has changed" not in capfd.readouterr().err


class Forgetful(Stateful):
    """Its state lacks its generator, which changes few samples."""

    def __iter__(self):
        generator = random.Random(0)
        return (torch.full((3,), each * (1.0 if generator.random() < 0.98 else -1.0)) for each in super().__iter__())


@pytest.mark.parametrize("stop", [5, 9, 13, 20])
def test_a_seek_that_goes_wrong_in_few_records_is_noticed(resumed, stop, capfd):
    resumed(Forgetful(), stop, shuffle=False, collate_fn=lambda rows: torch.stack(rows).tolist())
    assert "has not brought the reader back" in capfd.readouterr().err


def test_a_read_may_subsample_at_random(resumed):
    stream = elf.Stream([0, 1], lambda shard: (each for each in range(shard, 999, 2) if random.random() < 0.5))
    assert len(flat(resumed(stream, epochs=5))) == pytest.approx(2500, rel=0.1)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_unusual_arrays_are_fingerprinted(tmp_path):
    def read(_):
        nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
        yield torch.tensor([1j]).conj(), nested, torch.eye(2).to_sparse(), np.array([(1, [])], "i4,O")

    assert len(flat(run(elf.Stream([0], read), tmp_path, collate_fn=lambda samples: [0] * len(samples)))) == 1


class Endless(IterableDataset):
    def set_epoch(self, epoch):
        self._epoch = epoch

    def __iter__(self):
        return itertools.count(self._epoch)


def test_it_may_be_endless(resumed):
    assert flat(resumed(Endless(), shuffle=False, epochs=None, max_steps=30)) == list(range(30 * 64))


def test_a_thousand_lanes_in_one_loader_process(tmp_path):
    stream = elf.Stream(range(0, 3000, 3), lambda start: range(start, start + 3), lanes=1000, window=2)
    assert sorted(flat(run(stream, tmp_path, batch_size=1000, num_workers=1))) == list(range(3000))


def split_among_processes(number):
    info = get_worker_info()
    info.dataset.numbers = range(info.id, 100, info.num_workers)


class Prepared(IterableDataset):
    def __iter__(self):
        return iter(self.numbers)


def test_a_worker_init_fn_is_the_only_one(tmp_path):
    assert sorted(flat(run(Prepared(), tmp_path, num_workers=3, worker_init_fn=split_among_processes))) == [*range(100)]


def test_the_trainings_own_position_is_not_evaluated_on(tmp_path):
    model, data = torch.nn.Linear(1, 1), Stateful()
    with elf.Trainer(model, torch.optim.SGD(model.parameters())) as trainer:
        for step in trainer.steps(data, batch_size=8, max_steps=1):
            list(step)
            with pytest.raises(elf.UsageError, match="make a second one"):
                trainer.evaluate(data, dict, micro_batch_size=8)
        assert trainer.evaluate(data, lambda batch: {"n": len(batch)}, micro_batch_size=99) == {"n": 1500}


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(100).tolist())


class Once(IterableDataset):
    def __init__(self):
        self._numbers = iter(range(100))

    def __iter__(self):
        return self._numbers


class OneRank(Numbers):
    rank, world_size = 0, 2


def carrying():
    carried = []

    def pack(records, generator):
        carried.extend(token for record in records for token in [record] * 4)
        while len(carried) >= 64:
            yield [carried.pop(0) for _ in range(64)]

    return pack


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Unseeded, "has given other records the second time"),
        (Once, "has given other records the second time"),
        (lambda: elf.Stream([500], range, transform=carrying()), "other samples the second time.*Keep nothing"),
        (OneRank, "world_size is 2"),
        (lambda: elf.Stream([0, 0], range), "epoch 0 has no samples"),
        (lambda: elf.Stream([9], range, transform=lambda *_: None), "has returned a NoneType"),
        (lambda: elf.Stream([9], range, transform=lambda *_: {"x": []}), "has returned a dict"),
        (lambda: elf.Stream("data/*.txt", open), r"sorted\(glob.glob\('data/\*.txt'\)\)"),
        (lambda: elf.Stream({"a", "b"}, open), "not a set"),
        (lambda: elf.Stream(iter("ab"), open), r"pass sorted"),
        (lambda: elf.Stream([], open), "this one has 0"),
        (lambda: elf.Stream(range(10**12), range), "from 1 to 10,000,000 shards"),
        (lambda: elf.Stream([1], [1]), "read must be a function"),
        (lambda: elf.Stream([1], range, lanes=0), "lanes must be a whole number"),
        (lambda: elf.Stream([1], range, window=0.5), "window must be a whole number"),
    ],
)
def test_what_is_refused(tmp_path, make, message):
    with pytest.raises(elf.UsageError, match=message):
        run(make(), tmp_path)


def test_shards_may_move_to_another_folder_but_not_change_places(tmp_path):
    def stream(*shards):
        return elf.Stream(shards, lambda _: range(500))

    run(stream("/mnt/a/1", "/mnt/b/1"), tmp_path, max_steps=2)
    assert len(run(stream("s3://x/a/1?key=1", "s3://x/b/1?key=2"), tmp_path, max_steps=3)) == 1
    with pytest.raises(elf.Refused, match="the stream's list of shards"):
        run(stream("/mnt/b/1", "/mnt/a/1"), tmp_path)


@pytest.mark.parametrize(
    "shard",
    [
        lambda n: (f"/data/{n}", "en"),
        lambda n: {"path": "/data/all", "group": n},
        lambda n: f"http://127.0.0.1/get?part={n}",
        lambda n: Sample(torch.tensor(n)),
        lambda n: types.SimpleNamespace(file=f"{n}.tar"),
        lambda n: range(10**12 + n * 10**5, 10**13),
        lambda n: [n] * 100,
    ],
)
def test_shards_of_any_kind_are_compared(shard):
    assert checksum_of([*map(shard, (0, 1, 2))]) == checksum_of([*map(shard, (0, 1, 2))])
    assert checksum_of([*map(shard, (0, 1, 2))]) != checksum_of([*map(shard, (0, 2, 1))])


def test_a_shard_is_named_in_full_but_for_a_urls_query():
    url = "https://127.0.0.1/a/long/way/down/to/part-00017.parquet"
    assert name_of(f"{url}?sig=secret", 3) == f"shard 3 ('{url}')"
    assert name_of((f"{url}?sig=secret", 2), 3) == f"shard 3 (('{url}', 2))"


# Hugging Face


@pytest.fixture
def load(tmp_path):
    import datasets

    def load(name, *sizes):
        numbers = itertools.count()
        for shard, size in enumerate(sizes):
            lines = (json.dumps({"id": f"{name}{next(numbers)}"}) + "\n" for _ in range(size))
            (tmp_path / f"{name}-{shard}.jsonl").write_text("".join(lines))
        return datasets.load_dataset("json", data_files=f"{tmp_path}/{name}-*", split="train", streaming=True)

    return load


def mixed(load):
    from datasets import interleave_datasets

    return interleave_datasets([load("a", 900, 300), load("b", 200, 400, 50)], probabilities=[0.75, 0.25], seed=1)


def doubled(batch):
    return {"id": [each + end for each in batch["id"] for end in "xy"]}


@pytest.mark.parametrize(
    "make",
    [
        lambda load: (
            load("a", 1100, 30, 400).map(doubled, batched=True, batch_size=70).filter(lambda r: "7" not in r["id"])
        ),
        lambda load: load("a", 1100, 700).map(lambda _, index: {"id": str(index)}, with_indices=True),
        lambda load: load("a", 1100, 700).skip(50).take(1600),
        lambda load: load("a", 1100, 700).shuffle(seed=3, buffer_size=64),
        mixed,
    ],
    ids=["map and filter", "with indices", "skip and take", "shuffle buffer", "mixture"],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_hugging_face_dataset_gives_its_own_samples(resumed, load, make, shuffle, capfd):
    data = make(load)
    got, expected = [each["id"] for each in flat(resumed(data, shuffle=shuffle))], [each["id"] for each in data]
    assert Counter(got) == Counter(expected) and (got != expected) == shuffle
    assert "has not brought the reader back" not in capfd.readouterr().err


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("stop", [7, 15, 25])
def test_a_map_may_draw(resumed, load, batched, stop):
    def blank(batch):
        return {"id": [each * (random.random() < 0.99) for each in batch["id"]]}

    data = load("a", 2500).map(blank if batched else lambda _: {"n": random.random()}, batched=batched, batch_size=600)
    assert len(flat(resumed(data, stop, shuffle=False))) == 2500


def test_a_file_that_is_cut_between_epochs_is_named(load, tmp_path):
    data = load("a", 100, 100)
    run(data, tmp_path / "run")
    (tmp_path / "a-1.jsonl").write_text('{"id": "a100"}\n')
    with pytest.raises(elf.DataError, match=r"a-1.jsonl'\) ends at record 1, but had 100"):
        run(data, tmp_path / "run", epochs=2)


def test_tar_shards_are_read_and_one_that_is_cut_is_named(resumed, tmp_path):
    import datasets

    for shard in range(3):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(shard * 100, shard * 100 + 100):
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(text := b"%d" % number)
                archive.addfile(member, io.BytesIO(text))
    data = datasets.load_dataset("webdataset", data_files=f"{tmp_path}/*.tar", split="train", streaming=True)
    assert sorted(each["cls"] for each in flat(resumed(data, stop=2))) == list(range(300))
    os.truncate(tmp_path / "1.tar", 50 * 1024 + 513)
    with pytest.raises(elf.DataError, match=r"cannot read record \d+ of .*1.tar"):
        run(data, tmp_path / "cut")


def test_a_hugging_face_dataset_that_is_split_by_node_is_refused(load, tmp_path):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(elf.UsageError, match="leave split_dataset_by_node out"):
        run(split_dataset_by_node(load("a", 5, 5), 0, 2), tmp_path / "run")


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_corrupt_file_of_a_hugging_face_dataset_is_named(load, tmp_path, shuffle):
    data = load("a", 50, 50, 50)
    (tmp_path / "a-1.jsonl").write_text('{"id": "a50"}\n{"id": ')
    with pytest.raises(elf.DataError, match=r"cannot read record \d+ of .*in '[^']*a-1.jsonl'\)"):
        run(data, tmp_path / "run", shuffle=shuffle)


# On the wire


@dataclasses.dataclass
class Sample:
    x: torch.Tensor


def test_samples_arrive_exactly_and_without_the_memory_that_they_are_views_of():
    big = torch.arange(100_000.0)
    samples = [
        big[5:9],
        big[:6].view(2, 3).T,
        big[3].bfloat16(),
        big[:0].long(),
        big[:8:2],
        np.arange(6)[::2],
        np.int8(1),
    ]
    data = wire.dumps(samples)
    assert len(data) < 2000
    for sent, got in zip(samples, wire.KnownClasses().loads(data), strict=True):
        assert type(got) is type(sent)
        torch.testing.assert_close(got, sent, rtol=0, atol=0)


def test_packed_samples_are_the_same_in_any_slice_and_process():
    rows = torch.randn(200, 6)
    samples = [
        {"a": row[: n % 7], "b": (row.long(), row[::2], row.bfloat16()), "c": row.view(2, 3), "d": row[0], "e": n}
        for n, row in enumerate(rows)
    ]
    kept = packed(samples)
    assert isinstance(kept, PackedSamples)
    for each in (kept, pickle.loads(wire.dumps(kept))):
        for start, stop in [(0, 200), (63, 65), (130, 131), (5, 5), (1, 129), (190, 300)]:
            torch.testing.assert_close(each[start:stop], samples[start:stop], rtol=0, atol=0)


@pytest.mark.parametrize("samples", [[lambda: 0] * 100, list(torch.arange(5000).unfold(0, 1024, 1))])
def test_what_cannot_be_pickled_or_would_grow_is_not_packed(samples):
    assert packed(samples) is samples


def test_a_pickle_may_name_only_the_classes_of_the_receivers_own_samples():
    classes = wire.KnownClasses()
    with pytest.raises(pickle.UnpicklingError, match="Sample is not in"):
        classes.loads(data := wire.dumps(Sample(torch.ones(1))))
    classes.learn([Sample(torch.zeros(1)), os.getcwd])
    assert classes.loads(data) == Sample(torch.ones(1))
    with pytest.raises(pickle.UnpicklingError, match="getcwd is not in"):
        classes.loads(pickle.dumps(os.getcwd))
