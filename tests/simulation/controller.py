"""The shell around the controller's real `Job`: its file, its streams and its rendezvous keys."""

from collections import defaultdict

import grpc

from elf_controller._core.job import Job
from elf_controller._core.record import JobRecord
from elf_proto import elf_pb2 as pb

LEASE = 1.0
TICK = 0.25


class Controller:
    def __init__(self, run):
        self.job = None  # None while the controller is down
        self.stored = None
        self._run, self._world = run, run.world
        self._streams = {}
        self._keys = defaultdict(list)  # by generation
        self._key_waits, self._queries = [], []
        self._incarnations = 0
        self._flush_due = False
        self.start()
        self._tick()

    def start(self):
        if self.stored is None:
            self._incarnations += 1
            record = JobRecord("job", f"file{self._incarnations}")
        else:
            record = JobRecord.from_json(self.stored)
        self.job = Job(record, LEASE, self._world.now)
        self._relays_keys = self._world.chance(0.8)  # the first release does not
        self._run.referee.controller_started(record, fresh=self.stored is None)

    def crash(self):
        self.job = None
        for stream in list(self._streams.values()):
            self._close(stream)
        self._keys.clear()
        self._answer_key_waits()

    def remove(self, worker):
        if self.job:
            self.job.remove(worker, self._world.now)
            self._touch()

    # Streams

    def reset(self, stream):
        """The connection breaks, and each end learns that in its own time."""
        stream.carry_up(self.on_disconnect)
        stream.fail()

    def on_hello(self, stream, report, state):
        status = report.status
        if self.job is None:
            self._close(stream)
            return
        worker = stream.hello.worker
        if replaced := self._streams.get(worker):
            self._close(replaced)
        self._streams[worker] = stream
        self._world.say("controller", "greets", worker, status)
        self._run.referee.told(self.job.record, worker, status, state)
        self.job.on_hello(stream.hello, status, self._world.now)
        self._touch()

    def on_report(self, stream, report, state):
        worker, status = stream.hello.worker, report.status
        if self._streams.get(worker) is stream:
            self._world.say("controller", "hears", worker, status)
            self._run.referee.told(self.job.record, worker, status, state)
            if report.HasField("hello"):
                self.job.on_hello(report.hello, status, self._world.now)
            else:
                self.job.on_status(worker, status, self._world.now)
            self._touch()

    def on_disconnect(self, stream):
        worker = stream.hello.worker
        if self._streams.get(worker) is stream:
            del self._streams[worker]
            self._world.say("controller", "loses", worker)
            self.job.on_disconnect(worker, self._world.now)
            self._touch()

    def _close(self, stream):
        if self._streams.get(stream.hello.worker) is stream:
            del self._streams[stream.hello.worker]
        stream.fail()

    # Rendezvous

    def put_key(self, call, request):
        if self._accepts(call, request.rendezvous):
            self._keys[request.rendezvous.generation].append(request.entry)
            call.answer(pb.PutKeyResponse())
            self._answer_key_waits()

    def get_keys(self, call, request):
        if self._accepts(call, request.rendezvous):
            entries = self._keys[request.rendezvous.generation]
            if any(entry.key == request.wait_for for entry in entries):
                call.answer(pb.GetKeysResponse(entries=entries[request.skip :]))
            else:
                self._key_waits.append((call, request))

    def on_keys(self, stream, report):
        if self._streams.get(stream.hello.worker) is stream:
            for put in report.puts:
                if self._is_open(put.rendezvous):
                    self._keys[put.rendezvous.generation].append(put.entry)
            self._queries += [(stream, query) for query in report.queries]
            self._answer_key_waits()

    def _query(self, stream, query):
        entries = [entry for entry in self._keys[query.rendezvous.generation] if entry.key in query.keys]
        is_open = self._is_open(query.rendezvous)
        if is_open and {entry.key for entry in entries} != set(query.keys):
            self._queries.append((stream, query))
        elif self._streams.get(stream.hello.worker) is stream:
            orders = pb.Orders(answers=[pb.KeyAnswer(number=query.number, entries=entries if is_open else [])])
            orders.MergeFrom(stream.orders)
            stream.answer(orders)

    def _answer_key_waits(self):
        waits, queries, self._key_waits, self._queries = self._key_waits, self._queries, [], []
        for call, request in waits:
            self.get_keys(call, request)
        for stream, query in queries:
            self._query(stream, query)

    def _is_open(self, rendezvous):
        job = self.job
        return (
            job and rendezvous.incarnation == job.record.incarnation and rendezvous.generation in job.open_generations()
        )

    def _accepts(self, call, rendezvous):
        """If not, the call has now failed."""
        if not (is_open := self._is_open(rendezvous)):
            call.fail(grpc.StatusCode.FAILED_PRECONDITION if self.job else grpc.StatusCode.UNAVAILABLE)
        return is_open

    # Decisions

    def _tick(self):
        self._world.after(TICK, self._tick)
        if self.job:
            self.job.tick(self._world.now)
            self._touch()

    def _touch(self):
        self._run.referee.decided(self.job.record)
        if self._flush_due:
            return
        if self._world.chance(0.9):
            self._flush()
        else:  # several decisions go in one write, and a crash may come first
            self._flush_due = True
            self._world.after(0.01, self._flush)

    def _flush(self):
        self._flush_due = False
        if self.job is None:
            return
        effects = self.job.drain()
        if effects.store:
            self.stored = self.job.record.to_json()
            for event in effects.events:
                self._world.say("controller", "stores", event)
            self._run.referee.stored(self.job.record, effects.events)
            self._run.faults.tempt()
        for worker, orders in effects.orders.items():
            if stream := self._streams.get(worker):
                self._run.referee.sent(orders)
                stream.orders = pb.Orders(relays_keys=self._relays_keys)
                stream.orders.MergeFrom(orders)
                stream.answer(stream.orders)
                if orders.HasField("dismissal"):
                    stream.answer(None)
                    del self._streams[worker]
        self._answer_key_waits()
