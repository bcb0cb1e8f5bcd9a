"""Writing a sharded checkpoint, with something happening before each file operation in turn."""

import errno
import itertools
import os
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

from elf._base import codec, files
from elf._state.checkpoint_files import new_file, read_file
from elf._state.checkpoint_folder import CheckpointFolder

WEIGHT = torch.arange(4.0)
STATE = codec.encode({"model": {"weight": WEIGHT}})

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is .* single process")


@pytest.fixture(autouse=True)
def sleep(monkeypatch):
    monkeypatch.setattr(files, "time", Mock(wraps=files.time, sleep=Mock()))
    return files.time.sleep


def write_shard(file, rank):
    return CheckpointFolder(file.path.parent, Mock()).write_shard(file, STATE, rank, size=2)


def lacking_the_shard_of(rank, folder):
    file = new_file(folder, 1, "run", at_break=False, lineage="a")
    assert write_shard(file, 1 - rank) is None
    return file


@contextmanager
def interrupting(operations, moment, action):
    """Runs `action` before the call of that number."""
    calls = itertools.count()

    def interrupted(operation):
        def call(*arguments, **options):
            if next(calls) == moment:
                action()
            return operation(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in operations:
            patch.setattr(os, name, interrupted(getattr(os, name)))
        yield


def assert_whole_and_tidy(file):
    assert os.listdir(file.path.parent) == [file.path.name]
    assert not list(file.path.rglob("*.partial"))
    by_torch = {"model": {"weight": torch.zeros(4)}}
    dcp.load(by_torch, checkpoint_id=file.path)
    for state in (by_torch, codec.decode(read_file(file.path))):
        assert torch.equal(state["model"]["weight"], WEIGHT)


def overtaken(file, rank, by, moment):
    """What each writer returns. There is one if the moment never came."""
    results, operations = [], ("stat", "listdir", "mkdir", "fsync", "replace", "rename")
    with interrupting(operations, moment, lambda: results.append(write_shard(file, by))):
        results.append(write_shard(file, rank))
    return results


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("other", ["sibling", "counterpart"])
def test_a_writer_that_is_overtaken_neither_fails_nor_waits_nor_leaves_a_partial_file(tmp_path, sleep, rank, other):
    for moment in itertools.count():
        file = lacking_the_shard_of(rank, tmp_path / str(moment))
        results = overtaken(file, rank, 1 - rank if other == "sibling" else rank, moment)
        assert results.count(file.path) == 1
        assert_whole_and_tidy(file)
        sleep.assert_not_called()
        if len(results) == 1:
            break
    assert moment > 10


@pytest.mark.parametrize("rank", [0, 1])
def test_an_error_that_passes_is_waited_out(tmp_path, rank):
    for moment in itertools.count():
        file = lacking_the_shard_of(rank, tmp_path / str(moment))
        fail = Mock(side_effect=OSError(errno.EIO, "Input/output error"))
        with interrupting(("listdir", "fsync", "replace", "rename"), moment, fail):
            assert write_shard(file, rank) == file.path
        assert_whole_and_tidy(file)
        assert len(list(file.path.glob(f"{rank}-*"))) == 1
        if not fail.called:
            break
    assert moment > 5
