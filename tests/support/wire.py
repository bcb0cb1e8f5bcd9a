"""Raw access to a controller over a real socket, for tests that say exactly what is sent."""

import queue

import grpc
import pytest

from elf_proto import elf_pb2 as pb
from elf_proto._client import Client

SECONDS = 30
WAITING = pb.Status(phase=pb.Status.WAITING)


def hello(worker, job="job", **more):
    return pb.Hello(**{"job": job, "worker": worker, "name": worker, "host": "node"} | more)


def refusal(call, *args):
    """The code and the words with which the controller turns a call down."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*args)
    return caught.value.code().name, caught.value.details()


LISTS = {"traits", "numbers", "alerts", "unreachable", "puts", "queries", "keys"}
LISTS |= {"pauses", "stacks", "frames", "workers"}


def nonsense(dice, kind, **fixed):
    """A message whose fields are small values, which are likely to mean something, or extreme ones."""
    parts = {}
    for part in kind.DESCRIPTOR.fields:
        if part.name in fixed or dice.random() < 0.4:
            continue
        if part.name == "description":
            parts[part.name] = dice.choice([{}, {}, {}, {"seed": "1"}])
        elif part.message_type:
            parts[part.name] = nonsense(dice, getattr(pb, part.message_type.name))
        else:
            small = dice.randrange(8)
            parts[part.name] = dice.choice(
                {
                    part.TYPE_STRING: ["", "", "", "job", "\0\x1b{}%s" * 300],
                    part.TYPE_BYTES: [b"", b"\xff"],
                    part.TYPE_BOOL: [True],
                    part.TYPE_ENUM: [small, small, small, -1],
                    part.TYPE_UINT32: [0, 1, small, 2**32 - 1],
                    part.TYPE_UINT64: [0, 0, 1, small, 2**64 - 1],
                    part.TYPE_DOUBLE: [-1.0, 1e308, float("nan"), float("inf")],
                }[part.type]
            )
        if part.name in LISTS:
            parts[part.name] = [parts[part.name]] * dice.randrange(3)
    return kind(**parts | fixed)


class Line:
    """One worker's stream."""

    def __init__(self, attend, first):
        self._reports = queue.SimpleQueue()
        self._reports.put(first)
        self._call = attend(iter(self._reports.get, None), timeout=SECONDS)

    def send(self, report):
        self._reports.put(report)

    def say(self, **status):
        self.send(pb.Report(status=pb.Status(**status)))

    def orders(self, wanted=lambda orders: True):
        """The next orders that are as wanted."""
        return next(filter(wanted, self._call))

    def close(self):
        self._reports.put(None)
        self._call.cancel()


class Wire:
    def __init__(self, address):
        self._client = Client(address)
        self.stub = self._client.stub
        self._lines = []

    def attend(self, hello, status=WAITING):
        return self.open(self.stub.Attend, pb.Report(hello=hello, status=status))

    def open(self, attend, first):
        self._lines.append(Line(attend, first))
        return self._lines[-1]

    def start(self, job="job", worker="A", **more):
        """Starts a job of one worker. Returns its line, and its generation's rendezvous."""
        line = self.attend(hello(worker, job, **more))
        orders = line.orders()
        return line, pb.Rendezvous(job=job, incarnation=orders.incarnation, generation=orders.verdict.seat.generation)

    def jobs(self, job=""):
        return self.stub.ListJobs(pb.ListJobsRequest(job=job), timeout=SECONDS).jobs

    def events(self, job=""):
        return self.stub.ListEvents(pb.ListEventsRequest(job=job), timeout=SECONDS).events

    def put(self, rendezvous, key, value=b""):
        self.stub.PutKey(pb.PutKeyRequest(rendezvous=rendezvous, entry=pb.Entry(key=key, value=value)), timeout=SECONDS)

    def get(self, rendezvous, key):
        return self.stub.GetKeys(pb.GetKeysRequest(rendezvous=rendezvous, wait_for=key), timeout=SECONDS).entries

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for line in self._lines:
            line.close()
        self._client.close()
