"""Any shards, lanes, windows and history of members give the same batches. Members are coroutines here."""

import itertools
import random
from collections import Counter
from contextlib import ExitStack, closing
from unittest import mock

import greenlet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import elf
from elf._base import codec
from elf._data.plan import StepPlan
from elf._data.shares import LoadBalancer
from elf._data.streams import packed, supply
from elf._data.streams.loader import StreamLoader, Surroundings
from elf._data.streams.source import StreamSource
from elf_proto._log import get_logger
from support.streams import batches

CPU = torch.device("cpu")


class Lost(Exception):
    pass


class Peer:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def exchange(self, call, payload=b""):
        return self.exchange_each(call, [payload] * self.size)

    def exchange_each(self, call, payloads):
        return greenlet.getcurrent().parent.switch((call, payloads))


class Job:
    """`work` counts what the stream's functions have done."""

    def __init__(self, stream, options, micro_batch_size=None):
        self._stream, self._options, self._micro_batch_size = stream, dict(options), micro_batch_size
        self._shuffle, self._resources = self._options.pop("shuffle", True), ExitStack()
        self.members, self._peers = [], []

    def close(self):
        self._resources.close()

    def change(self, staying, joiners):
        """With nobody staying, it is a resume."""
        state = codec.dumps(self.members[0].state_dict()) if self.members else None
        self.members = [self.members[rank] for rank in staying]
        for _ in range(joiners):
            surroundings = Surroundings(CPU, True, True, 60, lambda: None, lambda _: None, get_logger())
            options = {"collate_fn": list}
            loader = StreamLoader(
                self._stream, options, surroundings, seed=self._options["seed"], shuffle=self._shuffle
            )
            self.members.append(source := StreamSource(loader, StepPlan(**self._options)))
            self._resources.callback(source.close)
            if state:
                source.load_state_dict(codec.loads(state, CPU))
        self._peers = [Peer(rank, len(self.members)) for rank in range(len(self.members))]

    def attempt(self, fails_after=None):
        """The batch and its samples. That exchange, if it comes to it, reaches only the even ranks."""
        workers = [greenlet.greenlet(self._load) for _ in self.members]
        said = [worker.switch(rank) for rank, worker in enumerate(workers)]
        count = -1
        while True:
            count += 1
            if all(worker.dead for worker in workers):
                assert len({batch and batch[:5] for batch, _ in said}) == 1
                return said[0][0], [sample for _, samples in said for sample in samples]
            assert not any(worker.dead for worker in workers) and len({call for call, _ in said}) == 1
            heard = [[payloads[rank] for _, payloads in said] for rank in range(len(workers))]
            if count == fails_after:
                for worker, messages in list(zip(workers, heard, strict=True))[::2]:
                    worker.switch(messages)
                for worker in workers:
                    worker.throw()
                raise Lost
            said = [worker.switch(messages) for worker, messages in zip(workers, heard, strict=True)]

    def _load(self, rank):
        source = self.members[rank]
        balancer = LoadBalancer(rank, range(len(self.members)), self._micro_batch_size, balance=False)
        if not source.prepare(self._peers[rank], balancer):
            return None, []
        parts = balancer.share(source.batch().size).parts
        return source.batch(), [sample for part in parts for sample in source.load(balancer, 0, part)]

    def commit(self):
        for source in self.members:
            source.advance()

    def run(self, before_step=lambda: None):
        while not self.members[0].exhausted:
            before_step()
            batch, samples = self.attempt()
            self.commit()
            if batch:
                yield batch, samples


class Counted:
    """A stream of numbers, that counts what is read and transformed."""

    def __init__(self, sizes, *, seeks=False, packs=False, **options):
        self.work, self._sizes, self._packs = Counter(), sizes, packs
        read = (lambda shard: Seeking(self._read, shard)) if seeks else self._read
        self.stream = elf.Stream(range(len(sizes)), read, transform=self._transform, **options)

    def _read(self, shard, start=0):
        for record in range(start, self._sizes[shard]):
            self.work["read"] += 1
            yield shard * 100_000 + record

    def _transform(self, records, generator):
        self.work["transform"] += len(records)
        if not self._packs:
            return records
        copies = torch.randint(3, (len(records),), generator=generator).tolist()
        return [(record, copy) for record, count in zip(records, copies, strict=True) for copy in range(count)]


class Seeking:
    def __init__(self, read, shard):
        self._read, self._shard, self._next = read, shard, 0

    def __iter__(self):
        for record in self._read(self._shard, self._next):
            self._next += 1
            yield record

    def state_dict(self):
        return {"next": self._next}

    def load_state_dict(self, state):
        self._next = state["next"]


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 2, 5, 8, 16, 37]), max_size=8),
    lanes=st.integers(1, 9),
    window=st.integers(1, 12),
    seeks=st.booleans(),
    packs=st.booleans(),
    micro_batch_size=st.sampled_from([None, None, 1, 3]),
    options=st.fixed_dictionaries(
        {
            "batch_size": st.sampled_from([1, 3, 8, 13, lambda index: 2 + index % 5]),
            "epochs": st.integers(1, 3),
            "max_steps": st.sampled_from([None, None, 7, 20]),
            "seed": st.integers(0, 9),
            "shuffle": st.booleans(),
            "drop_last": st.booleans(),
            "skip": st.sampled_from([(), (), (0, 1), range(3, 9), range(5, 1000), range(1000)]),
        }
    ),
    history=st.integers(0, 2**32),
)
def test_any_history_gives_the_same_batches(sizes, lanes, window, seeks, packs, micro_batch_size, options, history):
    stream = Counted([*sizes, 40], seeks=seeks, packs=packs, lanes=lanes, window=window).stream
    rng, expected, got = random.Random(history), list(batches(stream, **options)), []

    def change():
        staying = [rank for rank in range(len(job.members)) if rng.random() < 0.7]
        job.change(staying, rng.randint(not staying, max(1, 5 - len(staying))))

    with mock.patch.object(packed, "_CHUNK", 3), closing(Job(stream, options, micro_batch_size)) as job:
        change()
        while not job.members[0].exhausted:
            fault = rng.choice(["none"] * 5 + ["in an exchange", "before the commit", "after it"])
            try:
                batch, samples = job.attempt(rng.randrange(4) if fault == "in an exchange" else None)
            except Lost:
                fault = "before the commit"
            if fault != "before the commit":
                job.commit()
                got += [(batch, samples)] if batch else []
            if fault != "none":
                change()
    assert [(batch.step, batch.epoch, samples) for batch, samples in got] == expected
    assert [batch.is_last for batch, _ in got] == [each is expected[-1] for each in expected]
    assert all(batch.size == len(samples) for batch, samples in got)
    assert all(batch.ends_epoch == (later.epoch > batch.epoch) for (batch, _), (later, _) in itertools.pairwise(got))


def test_the_order_for_a_seed_is_the_same_in_every_release():
    stream = elf.Stream([5, 0, 9, 3, 6], lambda size: range(size * 10, size * 11), lanes=2, window=4)
    with closing(Job(stream, {"batch_size": 6, "epochs": 2, "seed": 1})) as job:
        job.change([], 1)
        assert [samples for _, samples in job.run()] == [
            [51, 50, 52, 30, 31, 32],
            [53, 54, 62, 93, 92, 90],
            [60, 63, 61, 91, 97, 95],
            [65, 64, 96, 94, 98],
            [92, 93, 90, 53, 52, 51],
            [91, 97, 96, 50, 54, 61],
            [95, 94, 98, 62, 63, 60],
            [64, 65, 31, 32, 30],
        ]


def test_so_are_the_defaults_and_the_transforms_seeds():
    stream = elf.Stream(range(40), lambda shard: range(1500), transform=lambda _, generator: [generator.initial_seed()])
    with closing(Job(stream, {"batch_size": 17, "max_steps": 1, "seed": 0})) as job:
        job.change([], 1)
        ((_, seeds),) = job.run()
    assert (stream.lanes, stream.window) == (16, 1000)
    assert [*seeds[:2], seeds[-1]] == [6299447158543622631, 6184936887829241913, 2547604457709556437]


@pytest.mark.parametrize("sizes", [[400] * 6, [1500, 20, 0, 300, 45, 700], [2000]], ids=["even", "uneven", "one"])
@pytest.mark.parametrize(("lanes", "members"), [(2, 2), (3, 2), (4, 3), (6, 5), (2, 4)])
def test_all_members_together_read_the_data_once(sizes, lanes, members):
    counted = Counted(sizes, seeks=len(sizes) == 1, lanes=lanes, window=50)
    with closing(Job(counted.stream, {"batch_size": 22, "epochs": 1, "seed": 0})) as job:
        job.change([], members)
        assert sum(len(samples) for _, samples in job.run()) == sum(sizes)
    # Until it is open, a lone shard might be one that cannot seek, and that every member had better follow.
    assert counted.work["read"] == counted.work["transform"] == sum(sizes) * (members if len(sizes) == 1 else 1)


@pytest.mark.parametrize("seeks", [False, True])
@pytest.mark.parametrize("staying", [[0], []], ids=["recovery", "resume"])
def test_finding_the_place_again_costs_a_shard_for_each_lane_or_else_a_window(seeks, staying):
    counted = Counted([300] * 24, seeks=seeks, lanes=4, window=10)
    with closing(Job(counted.stream, {"batch_size": 40, "epochs": 1, "seed": 0})) as job:
        job.change([], 2)
        list(itertools.islice(job.run(), 175))
        counted.work.clear()
        job.change(staying, not staying)
        job.attempt()
    lanes = 2 if staying else 4
    assert counted.work["transform"] <= 4 * 20
    assert counted.work["read"] <= 4 * 20 if seeks else lanes * 250 <= counted.work["read"] <= lanes * 300


@pytest.mark.parametrize("seeks", [False, True])
def test_a_joiner_is_fed_until_it_has_found_its_place_and_then_reads_its_lanes(seeks, monkeypatch):
    counted = Counted([3000] * 4, seeks=seeks, lanes=4, window=10)
    with closing(Job(counted.stream, options := {"batch_size": 40, "epochs": 1, "seed": 0})) as job:
        job.change([], 1)
        steps = job.run()
        got = list(itertools.islice(steps, 200))
        monkeypatch.setattr(supply, "_CATCH_UP_SHARE", 0)
        job.change([0], 1)
        counted.work.clear()
        got += itertools.islice(steps, 10)
        assert counted.work["read"] <= 11 * 40 + 4 * 30
        assert [[lane.number for lane in each._supply._duties] for each in job.members] == [[0, 1, 2, 3], []]
        monkeypatch.setattr(supply, "_CATCH_UP_SHARE", 1e9)
        got += itertools.islice(steps, 60)
        assert [[lane.number for lane in each._supply._duties] for each in job.members] == [[0, 1], [2, 3]]
        got += steps
    assert [samples for _, samples in got] == [samples for *_, samples in batches(counted.stream, **options)]


def test_memory_does_not_grow_with_the_data():
    counted = Counted([4000, 4000, 30], lanes=3, window=10)
    with closing(Job(counted.stream, {"batch_size": 12, "epochs": 2, "seed": 0, "skip": range(100, 500)})) as job:
        job.change([], 2)
        for _ in job.run():
            for source in job.members:
                assert all(len(feed.windows) <= 4 for feed in source._supply._feeds.values())
                assert all(len(lane.holders) <= 4 for lane in source._supply._rotation.lanes)


def test_a_joiner_does_not_seek_in_one_long_call(monkeypatch):
    from datasets import Dataset, IterableDataset

    data = Dataset.from_dict({"n": range(400)}).to_iterable_dataset(2)
    stream = elf.Stream(range(2), lambda shard: data.shard(2, shard), window=10)
    monkeypatch.setattr(supply, "_CATCH_UP_SHARE", 1e9)
    monkeypatch.setattr(IterableDataset, "load_state_dict", lambda *_: pytest.fail("the others would wait for this"))
    with closing(Job(stream, {"batch_size": 10, "epochs": 1, "seed": 0})) as job:
        job.change([], 1)
        list(itertools.islice(steps := job.run(), 15))
        job.change([0], 1)
        list(itertools.islice(steps, 10))
        assert [[lane.number for lane in each._supply._duties] for each in job.members] == [[0], [1]]
