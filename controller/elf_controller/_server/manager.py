"""All of a controller's jobs, their clock, and when their decisions are flushed."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping
from typing import NamedTuple

from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.history import History
from elf_controller._server.runtime import JobRuntime
from elf_controller._server.storage import Storage
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from elf_proto._log import get_logger

_TICK_SECONDS = 0.05
_POSITION_SECONDS = 5.0  # how often a position that no decision has stored is stored anyway


class Takeover(NamedTuple):
    """For a controller that takes turns with another."""

    storage: Storage
    check_turn: Callable[[], None]  # called at every tick and before anything is sent. A `ControllerError` stops it
    arrival_seconds: float  # which members get to find this controller, if that is longer than a lease


class JobManager:
    def __init__(self, storage: Storage, lease: float, takeover: Takeover | None = None) -> None:
        self._storage, self._lease, self._takeover = storage, lease, takeover
        self._jobs = {
            record.name: JobRuntime(record, self._stored_history(record.name), lease, self._schedule_flush)
            for record in storage.records()
        }
        self._log = get_logger()
        self._unflushed: set[JobRuntime] = set()
        self._stopped = False
        self._error: ControllerError | None = None

    @property
    def jobs(self) -> Mapping[str, JobRuntime]:
        return self._jobs

    @property
    def is_stopped(self) -> bool:
        return self._stopped

    def get_or_create(self, name: str) -> JobRuntime:
        if name not in self._jobs:
            record = JobRecord(name, uuid.uuid4().hex)
            self._jobs[name] = JobRuntime(record, History(), self._lease, self._schedule_flush)
        return self._jobs[name]

    def refusal(self, hello: pb.Hello) -> str | None:
        if (runtime := self._jobs.get(hello.job)) and dict(hello.description) == runtime.job.record.description:
            return None
        return self._storage.refusal(hello.job, hello.description)

    def forget(self, name: str) -> None:
        self._storage.forget(name)
        del self._jobs[name]

    def events(self, job: str, after: int) -> list[pb.Event]:
        """A page of one job's events, or of all if `job` is empty."""
        return self._storage.events(job, after)

    def stop(self) -> None:
        """From now on no decision is stored or sent, so the streams that we close are not taken for failures."""
        self._stopped = True

    async def run(self) -> None:
        """Keeps time until `stop`. Raises if a decision could not be stored."""
        last_tick = last_stored = time.monotonic()
        leases_begin = last_tick + (self._takeover.arrival_seconds if self._takeover else 0) - self._lease
        while not self._stopped:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            excused = now < leases_begin or now - last_tick > _TICK_SECONDS + self._lease / 4
            for runtime in self._jobs.values():
                runtime.tick(now, after_stall=excused)
                self._unflushed.add(runtime)
            store_position = now - last_stored >= _POSITION_SECONDS
            self._flush(store_position)
            last_tick, last_stored = now, now if store_position else last_stored
        if self._error:
            raise self._error
        for name, runtime in self._jobs.items():
            if runtime.job.record.stage is Stage.RUNNING:
                self._storage.store_history(name, runtime.history.to_json(with_points=True))

    def _stored_history(self, job: str) -> History:
        with self._storage.parsing():
            return History(self._storage.all_events(job), self._storage.history(job))

    def _schedule_flush(self, runtime: JobRuntime) -> None:
        """All that a job decides in one turn of the event loop is stored in one write."""
        if not self._unflushed:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unflushed.add(runtime)

    def _flush(self, store_position: bool = False) -> None:
        runtimes, self._unflushed = self._unflushed, set()
        try:
            if self._takeover and not self._stopped:
                self._takeover.check_turn()
            for runtime in runtimes:
                if self._stopped or self._jobs.get(runtime.name) is not runtime:
                    continue
                new, charged = runtime.flush(self._storage, store_position=store_position)
                for event in new:
                    self._log_event(event)
                if charged:
                    self._log_cost(charged)
                if runtime.is_abandoned:
                    self.forget(runtime.name)
        except ControllerError as error:
            self._error = error
            self.stop()

    def _log_cost(self, events: list[pb.Event]) -> None:
        seconds, steps = sum(event.lost_seconds for event in events), sum(event.steps_redone for event in events)
        self._log.info(
            "training goes on",
            job=events[0].job,
            step=events[0].step,
            lost_seconds=round(seconds, 3),
            steps_redone=steps,
        )

    def _log_event(self, event: pb.Event) -> None:
        is_trouble = event.kind in ("failure", "refusal", "warning", "error", "interruption", "stop")
        log = self._log.warning if is_trouble else self._log.info
        who = {"worker": event.worker} if event.worker else {}
        log(event.kind, job=event.job, **who, reason=event.reason, step=event.step, generation=event.generation)
