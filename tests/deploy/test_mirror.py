"""What keeps two controllers from deciding for one job, on the real API server and with the chart's permissions.

No Lease is involved: each earlier term here goes on as one would whose host was paused, clock and all.
"""

import random
from contextlib import ExitStack, closing
from unittest import mock

import grpc
import pytest

from elf_controller._core.record import JobRecord
from elf_controller._server.kubernetes.api import ApiError, Unavailable
from elf_controller._server.kubernetes.fence import Fence, Superseded
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.mirrored_storage import MirroredStorage
from elf_controller._server.kubernetes.stored_job import MAX_EVENTS, description_problem
from elf_controller._server.manager import Takeover
from elf_controller._server.server import Server
from elf_controller._server.settings import Settings
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._limits import MAX_REASON_CHARS, MAX_WORKERS_PER_JOB
from support.operating import HOSTILE, SECONDS, FakeWorker, job_info, until

pytestmark = pytest.mark.deploy


def mirror(api):
    return Mirror(Fence(api, confirm=lambda: None), "elf")


@pytest.fixture
def begin_term(api):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(MirroredStorage(mirror(api))))


def serve(storage):
    return closing(Server(Settings.parse("127.0.0.1:0", lease=600), Takeover(storage, lambda: None, 0)))


def numbers(storage):
    return {record.name: record.last_number for record in storage.records()}


def noise(characters):
    return random.randbytes(characters // 2).hex()


def test_an_earlier_term_sends_no_decision(begin_term):
    with serve(begin_term()) as old, FakeWorker(old.address, "a") as worker:
        generation = worker.wait_for_rank().status.generation
        with serve(begin_term()) as new:
            worker.report(phase=pb.Status.HELD)
            assert isinstance(until(old.error), Superseded)
            assert (worker.orders.fence, worker.orders.verdict.seat.generation) == ("", generation)
            assert job_info(new.address).generation == generation


def test_an_earlier_term_neither_forgets_a_job_nor_brings_one_back_nor_shares_a_new_one(begin_term):
    old = begin_term()
    for name in ("kept", "forgotten"):
        old.store(JobRecord(name, "", last_number=1), [])
    new = begin_term()
    with pytest.raises(Superseded):
        old.forget("kept")
    new.forget("forgotten")
    with pytest.raises(Superseded, match="deleted"):
        old.store(JobRecord("forgotten", "", last_number=2), [])

    for name, (first, second) in {"early": (old, new), HOSTILE: (new, old)}.items():
        first.store(JobRecord(name, "", last_number=1), [])
        with pytest.raises(Superseded):
            second.store(JobRecord(name, "", last_number=2), [])
    assert numbers(begin_term()) == {"kept": 1, "early": 1, HOSTILE: 1}


def test_a_lost_answer_or_a_strangers_annotation_ends_no_term(namespace, api, begin_term, monkeypatch):
    storage, call = begin_term(), api._call

    def lose_one_answer(*args, **options):
        monkeypatch.setattr(api, "_call", call)
        call(*args, **options)
        raise Unavailable("no answer")

    for number in (1, 2):
        monkeypatch.setattr(api, "_call", lose_one_answer)
        storage.store(JobRecord("train", "", last_number=number), [])
    namespace.run("kubectl", "annotate", "configmaps", "--selector=elf-state-of=elf", "backed-up=yes")
    storage.store(JobRecord("train", "", last_number=3), [])
    assert numbers(begin_term()) == {"train": 3}


def test_the_position_the_history_and_the_events_outlast_a_term(begin_term):
    old, record = begin_term(), JobRecord("train", "")
    old.store(record, [pb.Event(id=41, kind="join")], {"a": "1"})
    record.step = 9
    old.store(record, [], {"b": "2"})
    old.store_history("train", {"a": "3"})
    old.catch_up()
    new = begin_term()
    assert (new.records(), new.history("train")) == ([record], {"a": "3", "b": "2"})
    assert (new.events("train", 0), new.next_event_id()) == ([pb.Event(id=41, kind="join")], 42)


def test_jobs_whose_events_were_numbered_apart_keep_them_all(begin_term):
    terms = {"first": begin_term(), "second": begin_term()}
    for job, term in terms.items():
        term.store(JobRecord(job, ""), [pb.Event(id=1, job=job, kind="start"), pb.Event(id=2, job=job, kind="join")])
    (new := begin_term()).catch_up()
    assert {job: [(event.job, event.kind) for event in new.all_events(job)] for job in terms} == {
        job: [(job, "start"), (job, "join")] for job in terms
    }
    assert begin_term().events("", 0) == new.events("", 0)


def test_the_largest_job_fits_at_the_cost_of_its_older_events(begin_term):
    record = JobRecord("train", "", description={"config": noise(700_000)})
    assert not description_problem(record.description)
    record.members = {noise(32): f"{'a-long-name-' * 4}{noise(10)}-{n % 8}" for n in range(MAX_WORKERS_PER_JOB)}
    record.current, record.verdict, record.go = (record.new_generation(list(record.members), 1) for _ in range(3))
    events = [pb.Event(id=number + 1, reason=noise(MAX_REASON_CHARS)) for number in range(MAX_EVENTS)]
    begin_term().store(record, events, {"points": noise(30_000)})
    new = begin_term()
    kept = new.events("train", 0)
    assert new.records() == [record] and new.history("train")
    assert 100 < len(kept) < MAX_EVENTS and kept == events[-len(kept) :]


def test_a_job_that_could_not_be_stored_is_turned_away(begin_term):
    with serve(begin_term()) as server, closing(Client(server.address)) as client:
        hello = pb.Hello(job="large", worker="a", name="a", host="node", description={"config": noise(3_000_000)})
        with pytest.raises(grpc.RpcError, match="on Kubernetes the limit is 400 KiB"):
            next(client.stub.Attend(iter([pb.Report(hello=hello)]), timeout=SECONDS))
        with FakeWorker(server.address, "b") as other:
            other.wait_for_rank()


def test_a_quota_turns_a_new_job_away_and_leaves_the_others_alone(namespace, api, begin_term):
    storage = begin_term()
    storage.store(JobRecord("train", ""), [])
    namespace.limit_configmaps(1, used=1)
    until(lambda: "exceeded quota" in (storage.refusal("another", {}) or ""))
    assert storage.refusal("train", {}) is None
    with mock.patch.object(api, "create", wraps=api.create) as create:
        assert all(storage.refusal("another", {}) for _ in range(100))
    assert create.call_count <= 1


def test_an_unreadable_job_is_turned_away_until_it_is_deleted(namespace, api, begin_term):
    old, name = begin_term(), mirror(api).name("newer")
    for job in ("newer", "train"):
        old.store(JobRecord(job, "", last_number=1), [])
    api.patch(f"configmaps/{name}", {"data": {"format": "2"}})
    new = begin_term()
    assert numbers(new) == {"train": 1}
    assert new.refusal("newer", {}) == f"the ConfigMap {name} has format 2, which needs a newer release of elf"
    api.delete(f"configmaps/{name}")
    until(lambda: new.refusal("newer", {}) is None)
    new.store(JobRecord("newer", "", last_number=2), [])
    assert numbers(begin_term()) == {"newer": 2, "train": 1}


def test_the_role_stops_at_what_the_controller_needs(api):
    for call in (
        lambda: api.get("secrets/elf-token"),
        lambda: api.get("leases/another"),
        lambda: api.create("pods", {}),
    ):
        with pytest.raises(ApiError, match="forbidden"):
            call()
