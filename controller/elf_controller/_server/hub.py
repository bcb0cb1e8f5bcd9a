"""Runs the jobs on the event loop: gives them the time, stores their decisions, and then sends them."""

import asyncio
import time
import uuid
from dataclasses import dataclass, field

from elf_controller._core.job import Job
from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.history import History
from elf_controller._server.rendezvous import Keys
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger

_TICK_SECONDS = 0.05
_LEDGER_SECONDS = 5.0  # how often a position that no decision has stored is stored anyway


class Stream:
    """A worker's connection. Only the newest orders are kept, since each replaces the one before."""

    def __init__(self) -> None:
        self.telemetry = pb.Telemetry()
        self._orders: asyncio.Queue[pb.Orders | None] = asyncio.Queue(maxsize=1)

    def send(self, orders: pb.Orders | None) -> None:
        """None ends the stream."""
        if self._orders.full():
            self._orders.get_nowait()
        self._orders.put_nowait(orders)

    async def next_orders(self) -> pb.Orders | None:
        return await self._orders.get()


@dataclass(eq=False)
class Room:
    """A job, with its connections, rendezvous keys and history."""

    job: Job
    streams: dict[str, Stream] = field(default_factory=dict)
    keys: dict[int, Keys] = field(default_factory=dict)
    history: History = field(default_factory=History)
    stored_ballots: int = 0


class Hub:
    def __init__(self, storage: Storage, lease: float) -> None:
        self.storage = storage
        self.rooms = {record.name: Room(Job(record, lease, time.monotonic())) for record in storage.records()}
        for room in self.rooms.values():
            after = 0
            while page := storage.events(room.job.record.name, after):
                room.history.events.extend(page)
                after = page[-1].id
        self._lease = lease
        self._log = get_logger()
        self._touched: set[Room] = set()
        self._stopped = asyncio.Event()
        self._error: ControllerError | None = None

    def open(self, name: str) -> Room:
        if name not in self.rooms:
            self.rooms[name] = Room(Job(JobRecord(name, uuid.uuid4().hex), self._lease, time.monotonic()))
        return self.rooms[name]

    def forget(self, room: Room) -> None:
        self.storage.forget(room.job.record.name)
        del self.rooms[room.job.record.name]

    def touch(self, room: Room) -> None:
        """Call after feeding a job. All that one turn of the event loop has decided is stored in one write."""
        if not self._touched:
            asyncio.get_running_loop().call_soon(self._flush)
        self._touched.add(room)

    def stop(self) -> None:
        """From now on nothing is stored or sent, so the streams that we close are not taken for failures."""
        self._stopped.set()

    async def run(self) -> None:
        """Keeps time until `stop`. Raises if a decision could not be stored."""
        last_tick = last_ledger = time.monotonic()
        while not self._stopped.is_set():
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            for room in self.rooms.values():
                if now - last_tick > _TICK_SECONDS + self._lease / 4:
                    room.job.renew_leases(now)  # it was we who stood still
                room.job.tick(now)
                self._touched.add(room)
            ledger_due = now - last_ledger >= _LEDGER_SECONDS
            self._flush(ledger_due)
            last_tick, last_ledger = now, now if ledger_due else last_ledger
        if self._error:
            raise self._error

    def _flush(self, ledger_due: bool = False) -> None:
        rooms, self._touched = self._touched, set()
        try:
            for room in rooms:
                if not self._stopped.is_set() and self.rooms.get(room.job.record.name) is room:
                    self._carry_out(room, ledger_due)
        except ControllerError as error:
            self._error = error
            self.stop()

    def _carry_out(self, room: Room, ledger_due: bool) -> None:
        record, effects = room.job.record, room.job.drain()
        for event in effects.events:
            event.time = time.time()
        if effects.store or (ledger_due and record.ballots != room.stored_ballots):
            self.storage.store(record, effects.events)
            room.stored_ballots = record.ballots
        for worker, orders in effects.orders.items():
            if stream := room.streams.get(worker):
                stream.send(orders)
        for number in room.keys.keys() - room.job.open_generations():
            room.keys.pop(number).close()
        for event in effects.events:
            room.history.note(event)
            self._publish(event)
        if record.stage is Stage.RUNNING:
            room.history.sample(time.time(), training=not record.fence)
        if record.stage is Stage.WAITING and not room.streams:
            self.forget(room)

    def _publish(self, event: pb.Event) -> None:
        say = self._log.warning if event.kind in ("failure", "refusal", "interruption", "stop") else self._log.info
        who = {"worker": event.worker} if event.worker else {}
        say(event.kind, job=event.job, **who, reason=event.reason, step=event.step, generation=event.generation)
