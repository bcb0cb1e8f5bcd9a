"""The state file: every way in which it can be unusable, and its size."""

import gc
import re
import sys
from contextlib import closing

import pytest

from elf_controller import create_controller
from elf_controller._server.storage import FORMAT_VERSION, Storage
from elf_proto._errors import ControllerError
from support.scene import Scene
from support.state_file import run_sql, stored_file


@pytest.fixture
def state(tmp_path):
    return stored_file(tmp_path, version=1)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def foreign(path):
    path.unlink()
    run_sql(path, "CREATE TABLE recipes (name)")


SPOILERS = {
    "text": (lambda path: path.write_text("listen: 127.0.0.1\n" * 100), "not a database"),
    "another program's": (foreign, "is not an elf state file"),
    "newer": (lambda path: run_sql(path, f"PRAGMA user_version = {FORMAT_VERSION + 1}"), "a newer release"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:6000]), "malformed|damaged"),
    "a page overwritten": (lambda path: overwrite(path, 4096, b"\xff" * 4096), "malformed|damaged"),
    "a torn record": (lambda path: run_sql(path, "UPDATE jobs SET record = substr(record, 1, 99)"), "damaged"),
    "a torn history": (lambda path: run_sql(path, "INSERT INTO history VALUES ('job', 'figures', '{')"), "damaged"),
    "a record of another shape": (lambda path: run_sql(path, "UPDATE jobs SET record = '[]'"), "damaged"),
}


@pytest.mark.parametrize("kind", SPOILERS)
def test_an_unusable_file_gives_a_clear_error_and_is_left_as_it_was(state, kind):
    spoil, words = SPOILERS[kind]
    Storage(state).close()
    spoil(state)
    before = state.read_bytes()
    with pytest.raises(ControllerError, match=words) as caught:
        create_controller(state=state)
    assert str(state) in str(caught.value)
    assert state.read_bytes() == before
    assert list(state.parent.iterdir()) == [state]


@pytest.mark.parametrize("path", ["", "no/such/folder/state"])
def test_a_path_that_cannot_be_a_file(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ControllerError, match=f"cannot open the state file {re.escape(str(tmp_path))}"):
        create_controller(state=path)


def test_a_damaged_event_is_named_as_such(state):
    run_sql(state, "UPDATE events SET event = x'ff'")
    with closing(Storage(state)) as storage, pytest.raises(ControllerError, match="damaged"):
        storage.events("", 0)


def test_memory_and_file_stay_bounded_over_10_000_generations(tmp_path, monkeypatch):
    monkeypatch.setattr("elf_controller._server.storage.MAX_EVENTS_PER_JOB", 100)
    monkeypatch.setattr("elf_controller._core.outbox.MAX_WORKERS_PER_JOB", 100)  # how many dismissals are remembered
    storage, s = Storage(tmp_path / "state"), Scene(["first"])

    def churn(until_generation):
        """Returns the blocks in use on the heap, and the pages in the file."""
        while s.record.last_number < until_generation:
            old, new = s.record.current.members[0], f"{s.record.last_number:05}"
            s.arrive(new)
            s.talk()
            s.train([old])
            s.train([old, new])
            s.crash([old])
            s.forget(old)
            s.talk()
            if len(s.events) > 50:
                storage.store(s.record, s.events)
                s.events.clear()
        gc.collect()
        return sys.getallocatedblocks(), storage._value("PRAGMA page_count")

    early, late = churn(2_000), churn(10_000)
    storage.close()
    assert late[0] - early[0] < 1_000  # a leak of one object a generation would be 8,000
    assert late[1] <= early[1] + 2
