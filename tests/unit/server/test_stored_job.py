"""A job's form in a ConfigMap."""

import base64
import zlib
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.kubernetes.api import ApiError, Unavailable
from elf_controller._server.kubernetes.state_import import import_state
from elf_controller._server.kubernetes.stored_job import MAX_EVENTS, StoredJob, description_problem
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from elf_proto._limits import MAX_EVENTS_PER_JOB

RECORD = JobRecord("train", "first").to_json()


def read(content):
    return StoredJob.from_object(content | {"metadata": {"name": "elf-job-1"}})


def format_1(**parts):
    parts = {"record": RECORD.encode(), "history": b'{"totals": "[1]"}', "events": b""} | parts
    packed = {key: base64.b64encode(zlib.compress(part)).decode() for key, part in parts.items()}
    return {"data": {"format": "1", "job": "train"}, "binaryData": packed}


def test_format_1_is_read():
    events = (pb.Event(id=7, kind="join"),)
    content = format_1(events=pb.ListEventsResponse(events=events).SerializeToString())
    assert read(content) == StoredJob("train", RECORD, events, {"totals": "[1]"})


def test_the_newest_events_and_each_part_of_the_history_are_kept():
    events = [pb.Event(id=number) for number in range(1, MAX_EVENTS + 3)]
    job = StoredJob("train", "").updated(RECORD, events, {"a": "1", "b": "2"})
    job = read(job.updated(RECORD, [pb.Event(id=3, kind="again")], {"b": "3"}).to_content())
    assert job.events == (pb.Event(id=3, kind="again"), *events[3:])
    assert job.history == {"a": "1", "b": "3"}


def test_a_state_file_is_imported_with_all_its_events(tmp_path):
    reason = "train-{:05x}-3 has sent nothing for 10 s, so it counts as lost"
    events = [pb.Event(id=n + 1, time=1.8e9 + n / 7, reason=reason.format(n * 97)) for n in range(MAX_EVENTS_PER_JOB)]
    with closing(Storage(tmp_path / "elf.db")) as storage:
        storage.store(JobRecord.from_json(RECORD), events, {"a": "1"})
    written = {}
    import_state(tmp_path / "elf.db", SimpleNamespace(claim_all=list, name=str, write=written.__setitem__), Mock())
    job = read(written["train"])
    assert job == StoredJob("train", RECORD, tuple(events), {"a": "1"})
    later = pb.Event(id=len(events) + 1)
    assert job.updated(RECORD, [later], {}).events == (*events[1:], later)


def test_live_jobs_are_imported_first_and_a_quota_does_not_keep_the_controller_from_starting(tmp_path):
    with closing(Storage(tmp_path / "elf.db")) as storage:
        storage.store(JobRecord("done", "", stage=Stage.FINISHED, members={"a": "a"}), [])
        storage.store(JobRecord("live", "", stage=Stage.RUNNING, members={"a": "a"}), [])
    written, errors = [], [ApiError("exceeded quota"), None, Unavailable("no answer")]

    def write(job, _):
        if error := errors.pop():
            raise error
        written.append(job)

    mirror = SimpleNamespace(claim_all=list, name=str, write=write)
    with pytest.raises(Unavailable):
        import_state(tmp_path / "elf.db", mirror, Mock())
    import_state(tmp_path / "elf.db", mirror, Mock())
    assert written == ["live"] and (tmp_path / "elf.db.imported").exists()
    with closing(Storage(tmp_path / "elf.db.left-out")) as storage:
        assert [record.name for record in storage.records()] == ["done"]


def test_an_import_spoils_nothing_that_an_earlier_one_has_kept(tmp_path):
    def contents(name):
        with closing(Storage(tmp_path / name)) as storage:
            return {job.name: [event.kind for event in storage.all_events(job.name)] for job in storage.records()}

    kinds = ["start", "finish"]
    mirror = SimpleNamespace(claim_all=list, name=str, write=Mock(side_effect=ApiError("exceeded quota")))
    for jobs in ("ab", "cb", "d"):  # each file counts its events from 1
        with closing(Storage(tmp_path / "elf.db")) as storage:
            for job in jobs:
                storage.store(JobRecord(job, ""), [pb.Event(job=job, kind=kind) for kind in kinds])
        import_state(tmp_path / "elf.db", mirror, Mock())
    assert contents("elf.db.left-out") == dict.fromkeys("abcd", kinds)
    kept = [contents(f"elf.db.imported{ending}") for ending in ("", "-2", "-3")]
    assert kept == [dict.fromkeys(jobs, kinds) for jobs in ("ab", "cb", "d")]


def test_a_damaged_state_file_does_not_stop_the_other_controller(tmp_path):
    (tmp_path / "elf.db").write_text("not a database" * 100)
    with pytest.raises(ControllerError, match="cannot open the state file"):
        import_state(tmp_path / "elf.db", None, stop_peer := Mock())
    stop_peer.assert_not_called()


def test_only_what_is_newer_in_the_file_replaces_a_configmap(tmp_path):
    def mirrored(job, time):
        events = pb.Event(id=1, kind="join", time=time), pb.Event(id=2, kind="interruption", time=9)
        stored = StoredJob(job, JobRecord(job, "").to_json(), events)
        return stored.to_content() | {"metadata": {"name": job}}

    found = [mirrored("older", 1), mirrored("same", 2), mirrored("newer", 3)]
    found.append(mirrored("of a newer release", 1) | {"data": {"format": "2"}})
    with closing(Storage(tmp_path / "elf.db")) as storage:
        for each in found:
            storage.store(JobRecord(each["metadata"]["name"], ""), [pb.Event(kind="finish", time=2)])
    written = {}
    import_state(
        tmp_path / "elf.db", SimpleNamespace(claim_all=lambda: found, name=str, write=written.__setitem__), Mock()
    )
    assert list(written) == ["older"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (format_1() | {"data": {"format": "2"}}, "has format 2, which needs a newer release"),
        (format_1(record=b"{}"), "is damaged"),
        (format_1(events=b"\xff"), "is damaged"),
        (format_1() | {"binaryData": {"record": "AAAA"}}, "is damaged"),
        ({}, "is damaged"),
    ],
)
def test_what_cannot_be_read_is_named(content, said):
    with pytest.raises(ControllerError, match=f"the ConfigMap elf-job-1 {said}"):
        read(content)


def test_a_model_of_fifty_thousand_tensors_is_not_too_large():
    names = (f"model.layers.{n // 800}.mlp.experts.{n % 800}.down_proj.weight" for n in range(50_000))
    assert description_problem(dict.fromkeys(names, "bfloat16 (7168, 2048)")) is None
