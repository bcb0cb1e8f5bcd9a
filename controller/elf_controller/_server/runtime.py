"""One job on the event loop: gives its state machine the time, stores its decisions, and then sends them."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

from elf_controller._core.bounds import bounded
from elf_controller._core.job import Job
from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.connection import WorkerConnection
from elf_controller._server.history import History
from elf_controller._server.rendezvous import RendezvousStore
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_COUNT, MAX_LIST_ENTRIES, MAX_NAME_CHARS


class JobRuntime:
    """A `Job` with its connections, rendezvous stores and history. Others only read `job` and `history`.

    It calls `on_input` whenever it has fed the job. What the job has decided takes effect at the next `flush`.
    """

    def __init__(
        self, record: JobRecord, history: History, lease: float, on_input: Callable[["JobRuntime"], None]
    ) -> None:
        self.name = record.name
        self.job = Job(record, lease, time.monotonic())
        self.history = history
        self._on_input = on_input
        self._connections: dict[str, WorkerConnection] = {}
        self._telemetry: dict[str, pb.Telemetry] = {}  # of those that are connected
        self._rendezvous: defaultdict[int, RendezvousStore] = defaultdict(RendezvousStore)
        self._stored_ballots = 0
        self._generation = record.current.number

    @property
    def is_abandoned(self) -> bool:
        """Whether all its workers went before it began."""
        return self.job.record.stage is Stage.WAITING and not self._connections

    def telemetry(self, worker: str) -> pb.Telemetry | None:
        return self._telemetry.get(worker)

    def connection(self, worker: str) -> WorkerConnection | None:
        return self._connections.get(worker)

    def rendezvous(self, incarnation: str, generation: int) -> RendezvousStore | None:
        """None if that generation is over."""
        if incarnation != self.job.record.incarnation or generation not in self.job.open_generations():
            return None
        return self._rendezvous[generation]

    def connect(self, first: pb.Report) -> WorkerConnection:
        """Takes a stream's first report."""
        worker = first.hello.worker
        if replaced := self._connections.get(worker):
            replaced.close()  # hellos can overtake each other, so this may be the one that its worker uses
        connection = self._connections[worker] = WorkerConnection(worker)
        self._add_telemetry(worker, first)
        self.job.on_hello(first.hello, bounded(first.status), time.monotonic())
        self._on_input(self)
        return connection

    def receive(self, connection: WorkerConnection, report: pb.Report) -> None:
        if self._is_current(connection):
            self._add_telemetry(connection.worker, report)
            if report.HasField("hello") and report.hello.worker == connection.worker and report.hello.phase:
                self.job.on_hello(report.hello, bounded(report.status), time.monotonic())
            else:
                self.job.on_status(connection.worker, bounded(report.status), time.monotonic())
            self._relay_keys(connection, report)
            if report.stacks:
                connection.on_stacks(report.stacks)
            self._on_input(self)

    def disconnect(self, connection: WorkerConnection) -> None:
        if self._is_current(connection):
            del self._connections[connection.worker], self._telemetry[connection.worker]
            self.job.on_disconnect(connection.worker, time.monotonic())
            self._on_input(self)

    def remove(self, worker: str) -> None:
        self.job.remove(worker, time.monotonic())
        self._on_input(self)

    def tick(self, now: float, *, after_stall: bool) -> None:
        """The caller flushes."""
        if after_stall:
            self.job.renew_leases(now)
        self.job.tick(now)

    def flush(self, storage: Storage, *, store_position: bool) -> tuple[list[pb.Event], list[pb.Event]]:
        """Returns the new events, and those that have just got their cost.

        With `store_position`, progress is stored even if nothing was decided.
        """
        record, effects, now = self.job.record, self.job.drain(), time.time()
        for event in effects.events:
            event.id, event.time = storage.next_event_id(), now
            generation = record.last_number + 1 if record.fence else record.current.number
            if event.kind in ("leave", "failure") and event.worker in self.history.lingering:
                generation, event.step = self.history.lingering.pop(event.worker)
            self.history.add_event(event, generation)
        self._note_lingering()
        self._sample(now)
        is_running = record.stage is Stage.RUNNING
        charged = [] if is_running and self.history.lingering else self.history.settle(now if is_running else math.inf)
        events = effects.events + charged
        has_moved = store_position and record.ballots != self._stored_ballots
        if effects.store or events or has_moved:
            # The points are many, and a recovery waits for this.
            storage.store(record, events, self.history.to_json(with_points=has_moved or not is_running))
            self._stored_ballots = record.ballots if has_moved else self._stored_ballots
        for worker, orders in effects.orders.items():
            if connection := self._connections.get(worker):
                connection.send(orders)
        for generation in self._rendezvous.keys() - self.job.open_generations():
            self._rendezvous.pop(generation).close()
        return effects.events, [event for event in charged if event.HasField("lost_seconds")]

    def _note_lingering(self) -> None:
        record = self.job.record
        if record.current.number != self._generation or record.stage is not Stage.RUNNING:
            self._generation = record.current.number
            self.history.lingering = {
                name: self.history.lingering.get(name, (self._generation, record.step))
                for worker, name in record.members.items()
                if not record.has_rank(worker)
            }

    def _sample(self, now: float) -> None:
        record = self.job.record
        if record.stage is Stage.RUNNING and not (record.fence and all(map(self.job.is_silent, record.members))):
            self.history.sample(now, training=not record.fence)
        elif record.stage is not Stage.FINISHED:
            self.history.begin_gap(now)

    def _is_current(self, connection: WorkerConnection) -> bool:
        """False once its worker has opened a newer one."""
        return self._connections.get(connection.worker) is connection

    def _relay_keys(self, connection: WorkerConnection, report: pb.Report) -> None:
        for put in report.puts[:MAX_LIST_ENTRIES]:
            store = self.rendezvous(put.rendezvous.incarnation, put.rendezvous.generation)
            if store and not store.put(put.entry):
                store.overflow()
        for query in report.queries[:MAX_LIST_ENTRIES]:
            connection.answer(query, self.rendezvous(query.rendezvous.incarnation, query.rendezvous.generation))

    def _add_telemetry(self, worker: str, report: pb.Report) -> None:
        telemetry = self._telemetry[worker] = bounded(report.telemetry)
        gpu = telemetry.gpu
        if max(len(gpu.model), len(gpu.uuid)) > MAX_NAME_CHARS:  # these become metric labels
            gpu.model, gpu.uuid = gpu.model[:MAX_NAME_CHARS], gpu.uuid[:MAX_NAME_CHARS]
        if report.status.holder and report.status.generation >= self.job.record.verdict.number:
            self.history.add_telemetry(telemetry, min(report.status.step, MAX_COUNT), time.time())
