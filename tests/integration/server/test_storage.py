"""The state file: restarts, and every way in which the file can be unusable."""

import re
import resource
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from elf_controller import create_controller
from elf_controller._server.storage import FORMAT_VERSION, Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from support.operating import Background
from support.wire import SECONDS, Wire, hello, refusal

FORMAT_1 = Path(__file__).parents[2] / "data" / "state-format-1.sql"


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.fixture
def state(tmp_path):
    run_sql(tmp_path / "state", FORMAT_1.read_text())
    return tmp_path / "state"


def test_a_file_of_format_1_opens_and_its_job_goes_on(state):
    with create_controller(state=state, lease=SECONDS) as controller, Wire(controller.address) as wire:
        (job,) = wire.jobs()
        assert (job.name, job.state, job.step, job.shard, job.total_steps) == ("job", "running", 2, 4, 10)
        assert [(event.kind, event.worker) for event in wire.events()] == [("start", ""), ("join", "A"), ("join", "B")]
        orders = wire.attend(hello("B"), pb.Status(phase=pb.Status.RUNNING, generation=1)).orders()
        assert (orders.go, orders.leave) == (pb.Seat(generation=2, rank=1, size=3, holders=2), "removed by an operator")
        assert "seed" in wire.attend(hello("K")).orders().dismissal.reason


def test_a_controller_that_is_killed_restarts_where_it_was(tmp_path):
    state = tmp_path / "state"
    held = pb.Status(phase=pb.Status.HELD, generation=1, holder=True, ballots=5, step=5, shard=5)
    with Background("controller", "--listen", "127.0.0.1:0", "--state", state) as first, Wire(first.address()) as wire:
        line, _ = wire.start()
        line.send(pb.Report(status=held))
        verdict, events = line.orders().verdict, wire.events()
        first.process.kill()
        first.wait()
    with create_controller(state=state, lease=SECONDS) as second, Wire(second.address) as wire:
        assert wire.attend(hello("A"), held).orders().verdict == verdict
        assert (verdict.ballots, wire.jobs()[0].step, wire.events()) == (5, 5, events)


def test_stopping_the_controller_is_no_failure_of_its_workers(tmp_path):
    with create_controller(state=tmp_path / "state", lease=SECONDS) as first, Wire(first.address) as wire:
        wire.start()
        first.stop()
    with closing(Storage(tmp_path / "state")) as storage:
        assert [(record.members, record.fence) for record in storage.records()] == [({"A": "A"}, "")]


def test_a_second_controller_on_the_same_file_is_turned_away(state):
    with create_controller(state=state, lease=SECONDS) as first, Wire(first.address) as wire:
        with pytest.raises(ControllerError, match="another controller is using it"):
            create_controller(state=state)
        with Background("controller", "--listen", "127.0.0.1:0", "--state", state) as second:
            assert second.wait() != 0
            assert "another controller is using it" in second.output
        wire.start("another")
    with closing(Storage(state)) as storage:
        assert {record.name for record in storage.records()} == {"job", "another"}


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


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_stops_the_controller_before_it_announces_what_it_cannot_store(state):
    arguments = "controller", "--listen", "127.0.0.1:0", "--state", state, "--lease", SECONDS
    with Background(*arguments) as controller, Wire(controller.address()) as wire:
        wire.start("before")
        resource.prlimit(controller.process.pid, resource.RLIMIT_FSIZE, (1, 1))
        assert refusal(wire.start, "after")[0] in ("UNAVAILABLE", "CANCELLED")
        assert controller.wait() != 0
        assert f"cannot write the state file {state}" in controller.output
        assert "Traceback" not in controller.output
    with closing(Storage(state)) as storage:
        assert {record.name for record in storage.records()} == {"job", "before"}
