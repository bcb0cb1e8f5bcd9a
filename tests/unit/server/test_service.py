"""The service's methods, through grpcio-testing and with no socket."""

import asyncio
import threading

import grpc
import pytest

from elf_controller._server.manager import JobManager
from elf_controller._server.service import ControllerService
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from support.wire import SECONDS, WAITING, hello

grpc_testing = pytest.importorskip("grpc_testing")

SERVICE = pb.DESCRIPTOR.services_by_name["Controller"]
Code = grpc.StatusCode


class AsyncContext:
    def __init__(self, context):
        self._context = context

    async def abort(self, code, details):
        self._context.abort(code, details)


class Bridge:
    """grpcio-testing calls servicers on threads; ours needs an event loop."""

    def __init__(self, service, loop):
        self._service, self._loop = service, loop

    def _run(self, awaitable):
        async def call():
            return await awaitable

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(SECONDS)

    def __getattr__(self, method):
        return lambda request, context: self._run(getattr(self._service, method)(request, AsyncContext(context)))

    def Attend(self, requests, context):
        async def reports():
            while report := await asyncio.to_thread(next, requests, None):
                yield report

        stream = self._service.Attend(reports(), AsyncContext(context))
        while orders := self._run(anext(stream, None)):
            yield orders


class Server:
    def __init__(self, bridge):
        self._server = grpc_testing.server_from_dictionary({SERVICE: bridge}, grpc_testing.strict_real_time())
        self._streams = []

    def begin(self, method, request):
        return self._server.invoke_unary_unary(SERVICE.methods_by_name[method], (), request, SECONDS)

    def call(self, method, request):
        response, _, code, details = self.begin(method, request).termination()
        return response if code is Code.OK else (code, details)

    def attend(self, hello=None):
        rpc = self._server.invoke_stream_stream(SERVICE.methods_by_name["Attend"], (), SECONDS)
        rpc.send_request(pb.Report(hello=hello, status=WAITING))
        self._streams.append(rpc)
        return rpc

    def start(self, job="job"):
        rpc = self.attend(hello("A", job))
        return rpc, pb.Rendezvous(job=job, incarnation=rpc.take_response().incarnation, generation=1)

    def close(self):
        for rpc in self._streams:
            rpc.requests_closed()
            rpc.termination()


class TidyManager(JobManager):
    """Can end every stream, those of forgotten jobs too. Each has a thread that would keep the process alive."""

    opened = frozenset()

    def get_or_create(self, name):
        runtime = super().get_or_create(name)
        self.opened |= {runtime}
        return runtime

    def end_streams(self):
        self.stop()
        for runtime in self.opened:
            for connection in runtime._connections.values():
                connection.close()


@pytest.fixture
def server():
    storage = Storage(None)
    with asyncio.Runner() as runner:
        loop, done = runner.get_loop(), asyncio.Event()
        thread = threading.Thread(target=runner.run, args=(done.wait(),))
        thread.start()
        manager = TidyManager(storage, lease=SECONDS)
        server = Server(Bridge(ControllerService(manager), loop))
        yield server
        loop.call_soon_threadsafe(manager.end_streams)
        server.close()
        loop.call_soon_threadsafe(done.set)
        thread.join(SECONDS)
    storage.close()


def say(rpc, **status):
    rpc.send_request(pb.Report(status=pb.Status(**status)))


def test_a_job_from_its_start_to_being_forgotten(server):
    rpc = server.attend(hello("A", total_steps=3))
    verdict = rpc.take_response().verdict
    assert (verdict.kind, verdict.seat) == (pb.Verdict.START, pb.Seat(generation=1, rank=0, size=1, holders=1))
    assert server.call("ForgetJob", pb.ForgetJobRequest(job="job"))[0] is Code.FAILED_PRECONDITION

    say(rpc, phase=pb.Status.ENDED, generation=1, holder=True, ballots=3, step=3, shard=3)
    assert rpc.take_response().verdict.leader
    (job,) = server.call("ListJobs", pb.ListJobsRequest()).jobs
    assert (job.state, job.step, job.total_steps, job.workers[0].state) == ("finished", 3, 3, "leader")
    events = server.call("ListEvents", pb.ListEventsRequest(job="job")).events
    assert [event.kind for event in events] == ["start", "join", "finish"]
    assert list(server.call("ListEvents", pb.ListEventsRequest(after=events[1].id)).events) == events[2:]

    assert server.call("ForgetJob", pb.ForgetJobRequest(job="job")) == pb.ForgetJobResponse()
    assert not server.call("ListJobs", pb.ListJobsRequest()).jobs
    assert not server.call("ListEvents", pb.ListEventsRequest()).events


def test_a_second_worker_is_proposed_and_then_given_the_go(server):
    first, _ = server.start()
    second = server.attend(hello("B"))
    assert [rpc.take_response().proposal.rank for rpc in (first, second)] == [0, 1]
    say(first, phase=pb.Status.RUNNING, generation=1, built=2)
    say(second, phase=pb.Status.WAITING, built=2)
    assert second.take_response().go == pb.Seat(generation=2, rank=1, size=2, holders=1)


def test_a_dismissal_is_a_streams_last_word(server):
    server.start()
    rpc = server.attend(hello("B", description={"seed": "2"}))
    assert rpc.take_response().dismissal.reason == "seed is 2 here, but missing in the job"
    assert rpc.termination()[1] is Code.OK


def test_a_stream_must_begin_with_a_hello(server):
    assert server.attend(None).termination()[1] is Code.INVALID_ARGUMENT
    assert not server.call("ListJobs", pb.ListJobsRequest()).jobs


def test_get_keys_waits_for_its_key_and_brings_all_that_are_new(server):
    _, rendezvous = server.start()
    entries = [pb.Entry(key=key, value=key.encode()) for key in "abc"]
    waiting = server.begin("GetKeys", pb.GetKeysRequest(rendezvous=rendezvous, wait_for="c", skip=1))
    for entry in entries:
        server.call("PutKey", pb.PutKeyRequest(rendezvous=rendezvous, entry=entry))
    assert list(waiting.termination()[0].entries) == entries[1:]


def test_a_fence_ends_the_wait_for_a_key(server):
    rpc, rendezvous = server.start()
    waiting = server.begin("GetKeys", pb.GetKeysRequest(rendezvous=rendezvous, wait_for="never"))
    say(rpc, phase=pb.Status.HELD, generation=1, holder=True)
    assert waiting.termination()[2:] == (Code.FAILED_PRECONDITION, "generation 1 is over")


def relay(rpc, rendezvous, puts=(), queries=()):
    report = pb.Report(status=pb.Status(phase=pb.Status.RUNNING, generation=1, holder=True))
    for key, value in puts:
        report.puts.add(rendezvous=rendezvous, entry=pb.Entry(key=key, value=value))
    for number, keys in queries:
        report.queries.add(number=number, rendezvous=rendezvous, keys=keys)
    rpc.send_request(report)


def answers(rpc):
    while not (orders := rpc.take_response()).answers:
        pass
    assert orders.relays_keys and orders.verdict.seat.generation  # they go with whole orders
    return {answer.number: [(entry.key, entry.value) for entry in answer.entries] for answer in orders.answers}


def test_a_query_waits_for_its_keys_and_brings_no_others_however_they_were_put(server):
    rpc, rendezvous = server.start()
    relay(rpc, rendezvous, [("a", b"1"), ("b", b"2")], [(7, ["c", "a"]), (8, ["b"])])
    assert answers(rpc) == {8: [("b", b"2")]}
    server.call("PutKey", pb.PutKeyRequest(rendezvous=rendezvous, entry=pb.Entry(key="c", value=b"3")))
    assert answers(rpc) == {7: [("c", b"3"), ("a", b"1")]}
    assert len(server.call("GetKeys", pb.GetKeysRequest(rendezvous=rendezvous, wait_for="a")).entries) == 3


@pytest.mark.parametrize("keys", [["large"], ["small"] * 129, ["k" * 254]], ids=["bytes", "keys", "characters"])
def test_a_query_past_a_limit_gets_an_empty_answer_at_once(server, keys):
    rpc, rendezvous = server.start()
    relay(rpc, rendezvous, [("large", bytes(64 << 10)), ("small", b"")], [(1, keys)])
    assert answers(rpc) == {1: []}


def test_a_fence_ends_a_query(server):
    rpc, rendezvous = server.start()
    relay(rpc, rendezvous, queries=[(1, ["never"])])
    say(rpc, phase=pb.Status.HELD, generation=1, holder=True)
    assert answers(rpc) == {1: []}


def test_a_relayed_put_that_does_not_fit_ends_every_wait_and_says_why(server, monkeypatch):
    monkeypatch.setattr("elf_controller._server.rendezvous.MAX_RENDEZVOUS_BYTES", 4096)
    rpc, rendezvous = server.start()
    relay(rpc, rendezvous, queries=[(1, ["large"])])
    relay(rpc, rendezvous, [("large", bytes(4096))])
    assert answers(rpc) == {1: []}
    request = pb.GetKeysRequest(rendezvous=rendezvous, wait_for="large")
    assert server.call("GetKeys", request)[0] is Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"job": "another"}, Code.NOT_FOUND),
        ({"incarnation": "an earlier job of that name"}, Code.FAILED_PRECONDITION),
        ({"generation": 2}, Code.FAILED_PRECONDITION),
    ],
)
def test_keys_are_for_an_open_generation_only(server, change, code):
    _, rendezvous = server.start()
    rendezvous.MergeFrom(pb.Rendezvous(**change))
    assert server.call("PutKey", pb.PutKeyRequest(rendezvous=rendezvous))[0] is code
    assert server.call("GetKeys", pb.GetKeysRequest(rendezvous=rendezvous))[0] is code


def test_removing_a_worker_takes_a_name_that_means_just_one(server):
    rpc, _ = server.start("one")
    server.start("two")
    assert server.call("RemoveWorker", pb.RemoveWorkerRequest(name="Z"))[0] is Code.NOT_FOUND
    assert server.call("RemoveWorker", pb.RemoveWorkerRequest(name="A"))[0] is Code.FAILED_PRECONDITION
    server.call("RemoveWorker", pb.RemoveWorkerRequest(job="one", name="A"))
    assert rpc.take_response().leave == "removed by an operator"
