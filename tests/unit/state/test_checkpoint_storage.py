"""Checkpoints on a disk that is full, slow or failing, and with weights that are not finite."""

import errno
import fcntl
import gc
import io
import math
import os
import resource
import shutil
import stat
import threading
import zipfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import elf
from elf._base import codec, files
from elf._state import checkpoint_folder
from elf._state.checkpoints import Checkpointer
from elf._state.health import Health, health_of
from support.harness import DEADLINE
from support.regression import saved_steps

FORMAT_1 = Path(__file__).parents[2] / "data" / "checkpoints-1"
PARTIAL = ".step-000000009-run-0a0a0a0a.pt.1b1b1b1b.partial"


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(files, "_PAUSES", (0, 0))
    monkeypatch.setattr(files, "_WATCH_SECONDS", 0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


def worker(folder, log=None):
    return Checkpointer(folder, log or Mock(), on_published=Mock())


def state(*weights):
    mask = torch.tensor([0, -math.inf])
    return codec.encode(
        {
            "model": {"weight": torch.tensor(weights), "a.mask": mask, "b.mask": mask},
            "state": {"best": {"loss": math.inf, "losses": torch.tensor(math.nan)}},
            "description": {"the parameter weight": "", "the buffer a.mask": "present"},
        }
    )


def write(checkpointer, step, *weights):
    checkpointer.ensure(step, "run", lambda: state(*weights or [float(step)]))


def path_of(folder, step):
    (path,) = folder.glob(f"step-{step:09d}-*.pt")
    return path


def failure(number):
    return OSError(number, os.strerror(number))


# The folder


@pytest.mark.parametrize(
    ("directory", "cause"),
    [
        ("", "is empty"),
        (" \t", "is empty"),
        ("s3://bucket/run", "is a URL"),
        (Path("gs://bucket/run"), "is a URL"),
        ("~no-such-user/run", "home folder"),
        ("a\0b", "null character"),
        (True, "must be a path"),
    ],
)
def test_what_is_not_a_path_is_refused_and_makes_no_folder(tmp_path, monkeypatch, directory, cause):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(1, 1)
    with pytest.raises(elf.UsageError, match=f"checkpoint_dir .*{cause}"):
        elf.Trainer(model, torch.optim.SGD(model.parameters()), checkpoint_dir=directory)
    assert not list(tmp_path.iterdir())


def test_loading_from_a_url_names_the_cause():
    with pytest.raises(elf.UsageError, match="is a URL"):
        elf.load_checkpoint("s3://bucket/run")


def test_a_folder_that_takes_no_data_is_an_error_at_the_start(folder):
    model = torch.nn.Linear(1, 1)
    optimizer, limits = torch.optim.SGD(model.parameters()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # which binds root too
    try:
        with pytest.raises(elf.CheckpointError, match=r"cannot use .*File too large"):
            elf.Trainer(model, optimizer, checkpoint_dir=folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.iterdir())


def test_a_file_system_with_no_locks_that_cannot_sync_a_folder_will_do(folder):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise failure(errno.EINVAL)

    with patch("os.fsync", fsync), patch("fcntl.flock", side_effect=failure(errno.ENOSYS)):
        write(worker(folder), 1)
    assert saved_steps(folder) == [1]


# Weights that are not finite


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("one_writer", [True, False])
def test_the_newest_finite_one_stays_and_is_named(folder, bad, one_writer):
    log = Mock()
    first = worker(folder, log)
    for step in (1, 2):
        write(first, step)
    log.warning.assert_not_called()
    for step in range(3, 9):
        write(first if one_writer else worker(folder, log), step, 1.0, bad)
    assert saved_steps(folder) == [2, 6, 7, 8]
    worker(folder, log).read(after=-1)
    assert [call.kwargs["last_good"] for call in log.warning.call_args_list] == [str(path_of(folder, 2))] * 7
    write(first, 9)
    assert saved_steps(folder) == [7, 8, 9]


def test_a_finite_one_of_the_last_release_stays(folder):
    shutil.copytree(FORMAT_1, folder)
    run_id = elf.load_checkpoint(folder)["run_id"]
    for step in range(11, 15):
        worker(folder).ensure(step, run_id, lambda: state(math.nan))
    assert saved_steps(folder) == [10, 12, 13, 14]


def test_a_parameter_that_was_always_infinite_gives_no_warning_and_hides_no_nan(folder):
    checkpointer = worker(folder, log := Mock())
    for step in range(1, 6):
        write(checkpointer, step, 1.0, -math.inf)
    log.warning.assert_not_called()
    for step in range(6, 10):
        write(checkpointer, step, math.nan, -math.inf)
    assert saved_steps(folder) == [5, 7, 8, 9]


def test_a_damaged_one_does_not_pass_for_the_finite_one(folder):
    for step in (1, 2):
        write(worker(folder), step)
    os.truncate(path_of(folder, 2), 100)
    for step in range(3, 7):
        write(worker(folder), step, math.nan)
    assert saved_steps(folder) == [1, 4, 5, 6]


def test_one_that_cannot_be_read_is_not_pruned_and_the_write_still_counts(folder):
    for step in (1, 2, 3):
        write(worker(folder), step)
    with patch("torch.load", side_effect=failure(errno.EIO)):
        write(worker(folder), 4, math.nan)
    assert saved_steps(folder) == [1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.complex64])
def test_weights_of_each_type_are_judged(dtype):
    for value, health in [(5e4, Health.FINITE), (-math.inf, Health.INFINITE), (math.nan, Health.NAN)]:
        weight = torch.tensor([5e4] * 99 + [value]).to(dtype)
        others = [torch.empty(0), torch.arange(3), torch.eye(2).to_sparse()]
        assert (
            health_of(codec.encode({"model": {"_extra_state": "x"}, "other_parameters": [*others, weight]})) is health
        )


def test_weights_are_judged_off_the_training_thread_and_no_file_is_read_while_they_are_finite(folder):
    threads = []
    with (
        patch.object(checkpoint_folder, "health_of", lambda s: threads.append(threading.get_ident()) or health_of(s)),
        patch("torch.load") as load,
    ):
        for step in range(1, 6):
            (checkpointer := worker(folder)).write_in_background(step, "run", state(1.0))
            checkpointer.wait()
    assert len(threads) == 5 and threading.get_ident() not in threads
    load.assert_not_called()
    assert saved_steps(folder) == [3, 4, 5]


# A full volume


@contextmanager
def room_for(count, folder):
    """Files that hold something."""
    save = torch.save

    def limited(value, file):
        if sum(path.stat().st_size > 0 for path in folder.iterdir()) >= count:
            raise failure(errno.ENOSPC)
        save(value, file)

    with patch("torch.save", limited):
        yield


def test_a_dead_writers_file_makes_room_for_a_write_and_for_a_new_worker(folder):
    checkpointer = worker(folder)
    for action in (lambda: worker(folder), lambda: write(checkpointer, 1)):
        (folder / PARTIAL).write_bytes(b"half")
        with room_for(1, folder):
            action()
        assert not (folder / PARTIAL).exists()
    assert saved_steps(folder) == [1]


@contextmanager
def held_up(checkpointer, step):
    """Its write of that step is whole, but not yet renamed."""
    reached, released, replace = threading.Event(), threading.Event(), Path.replace

    def slow(path, target):
        if threading.current_thread() is not threading.main_thread():
            reached.set()
            assert released.wait(DEADLINE)
        return replace(path, target)

    with patch.object(Path, "replace", slow):
        checkpointer.write_in_background(step, "run", state(1.0))
        assert reached.wait(DEADLINE)
        try:
            yield
        finally:
            released.set()
            checkpointer.wait()


def test_a_live_writers_file_stays(folder):
    slow, other = worker(folder, log := Mock()), worker(folder)
    with held_up(slow, 1):
        (partial,) = folder.glob(".*.partial")
        os.utime(partial, (0, 0))
        with room_for(1, folder), pytest.raises(elf.CheckpointError, match="No space"):
            write(other, 2)
        for step in range(2, 6):
            write(other, step)
        assert partial.exists()
    log.error.assert_not_called()


def test_a_file_that_grows_stays_although_it_has_no_lock(folder):
    checkpointer = worker(folder)
    with (folder / PARTIAL).open("wb", buffering=0) as file:
        file.write(b"some")
        grows = patch.object(files, "time", Mock(time=lambda: 0, sleep=lambda _: file.write(b"more")))
        with grows, room_for(1, folder), pytest.raises(elf.CheckpointError, match="No space"):
            write(checkpointer, 1)
    assert (folder / PARTIAL).exists()


def test_any_save_clears_old_partial_files_and_nothing_else(tmp_path):
    for name in (".best.pt.0123abcd.partial", ".download.partial"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    (tmp_path / PARTIAL).touch()
    files.save_atomically(1, tmp_path / "best.pt")
    assert {path.name for path in tmp_path.iterdir()} == {"best.pt", ".download.partial", PARTIAL}


def test_a_child_that_is_forked_during_a_write_does_not_keep_its_lock(folder):
    reader, writer = os.pipe()
    with held_up(worker(folder), 1):
        if not (child := os.fork()):
            try:
                with next(folder.glob(".*.partial")).open("rb"):
                    os.write(writer, b".")
                    threading.Event().wait(DEADLINE)
            finally:
                os._exit(0)
        os.close(writer)
        os.read(reader, 1)
    try:
        with path_of(folder, 1).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)
        os.close(reader)


def test_a_volume_with_room_for_three_goes_on_taking_checkpoints_and_never_has_under_two(folder):
    checkpointer = worker(folder)
    with room_for(3, folder):
        for step in range(1, 6):
            write(checkpointer, step)
    assert saved_steps(folder) == [3, 4, 5]
    for step in (6, 7):
        with room_for(0, folder), pytest.raises(elf.CheckpointError, match="No space"):
            write(checkpointer, step)
    assert saved_steps(folder) == [4, 5]


# A disk that falters


def failing(owner, name, error, times):
    real, errors = getattr(owner, name), iter([error] * times)

    def call(*arguments, **options):
        if raised := next(errors, None):
            raise raised
        return real(*arguments, **options)

    return patch.object(owner, name, call)


FAULTS = [
    (os, "listdir", failure(errno.ESTALE)),
    (io, "open", failure(errno.EIO)),
    (io, "open", failure(errno.ENOENT)),
    (io, "open", failure(errno.EMFILE)),
    (zipfile, "_EndRecData", failure(errno.EIO)),  # which zipfile reports as "not a zip file"
    (zipfile.ZipExtFile, "read", failure(errno.EIO)),
    (torch, "load", failure(errno.ETIMEDOUT)),
    (torch, "load", RuntimeError("unable to mmap 9 bytes from file <x>: Cannot allocate memory (12)")),
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault[1]}: {fault[2]}")
def test_an_io_error_is_tried_again_and_is_never_damage(folder, fault):
    checkpointer = worker(folder)
    for step in (1, 2):
        write(checkpointer, step)
    for times in (1, 2):
        with failing(*fault, times):
            assert codec.decode(checkpointer.read(after=-1))["model"]["weight"] == 2
    with failing(*fault, 100), pytest.raises(elf.CheckpointError, match=r"cannot (read|list)"):
        checkpointer.read(after=-1)
    assert saved_steps(folder) == [1, 2]


def test_one_garbled_read_is_not_damage(folder):
    write(checkpointer := worker(folder), 1)
    with failing(zipfile.ZipExtFile, "read", zipfile.BadZipFile("Bad CRC-32"), 1):
        assert checkpointer.read(after=-1)


def test_damage_is_damage_while_the_caller_handles_an_io_error(folder):
    for step in (1, 2):
        write(worker(folder), step)
    path_of(folder, 2).write_bytes(b"not a checkpoint" * 10)
    try:
        raise failure(errno.ENOENT)
    except OSError:
        assert elf.load_checkpoint(folder)["model"]["weight"] == 1


def test_a_write_is_tried_again(folder):
    checkpointer = worker(folder)
    with failing(os, "fsync", failure(errno.EIO), 1):
        write(checkpointer, 1)
    assert saved_steps(folder) == [1]


# A slow disk


@pytest.fixture
def held():
    """How many snapshots were in memory as each was taken, with no help from the garbage collector."""
    counts, storages, copy = [], [], codec.Encoded.copy

    def counted(encoded):
        snapshot = copy(encoded)
        storages.append(StorageWeakRef(snapshot.tensors[0].untyped_storage()))
        counts.append(sum(not storage.expired() for storage in storages))
        return snapshot

    gc.disable()
    with patch.object(codec.Encoded, "copy", counted):
        yield counts
    gc.enable()


def test_a_slow_disk_holds_two_snapshots(folder, held):
    checkpointer = worker(folder)
    with held_up(checkpointer, 1):
        for step in (2, 3, 4):
            checkpointer.write_in_background(step, "run", state(1.0))
    assert held == [1, 2, 2, 2]
    assert saved_steps(folder) == [1, 4]


class Full(io.FileIO):
    def write(self, data):
        if self.tell() > 10_000:
            raise failure(errno.ENOSPC)
        return super().write(data)


def test_a_failed_write_holds_no_snapshot(folder, held):
    checkpointer = worker(folder, log := Mock())
    with patch.object(Path, "open", lambda path, mode: Full(path, mode)):
        for step in (1, 2, 3):
            checkpointer.write_in_background(step, "run", state(*[1.0] * 10_000))
            checkpointer.wait()
    assert log.error.call_count == 3
    assert held == [1, 1, 1]
