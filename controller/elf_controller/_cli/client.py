"""The calls that commands make to a controller."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import ControllerError, UsageError
from elf_proto._limits import name_problem
from elf_proto._log import get_logger

T = TypeVar("T")

_CALL_SECONDS = 10
_POLL_SECONDS = 1
_EVENTS_WATCHED = 200  # for their costs


class Unreachable(ControllerError):
    """The controller does not answer, which may pass."""


class NotFound(ControllerError):
    """The controller has no such job or worker."""


_ERRORS = {
    grpc.StatusCode.UNAVAILABLE: Unreachable,
    grpc.StatusCode.DEADLINE_EXCEEDED: Unreachable,
    grpc.StatusCode.CANCELLED: Unreachable,  # it stopped during the call
    grpc.StatusCode.NOT_FOUND: NotFound,
}


class AdminClient:
    """An empty `job` means all jobs."""

    def __init__(self, address: str) -> None:
        self._client = Client(address)
        self._stub = self._client.stub

    def jobs(self, job: str) -> list[pb.JobInfo]:
        return list(self._call(self._stub.ListJobs, pb.ListJobsRequest(job=_job(job))).jobs)

    def events(self, job: str, after: int = 0) -> Iterator[pb.Event]:
        while page := self._call(self._stub.ListEvents, pb.ListEventsRequest(job=_job(job), after=after)).events:
            yield from page
            after = page[-1].id

    def stacks(self, job: str, worker: str | None) -> pb.ListStacksResponse:
        name = "" if worker is None else checked_name("worker's name", worker)
        stacks: pb.ListStacksResponse = self._call(
            self._stub.ListStacks, pb.ListStacksRequest(job=_job(job), name=name)
        )
        return stacks

    def remove(self, job: str, worker: str) -> None:
        request = pb.RemoveWorkerRequest(job=_job(job), name=checked_name("worker's name", worker))
        self._call(self._stub.RemoveWorker, request)

    def forget(self, job: str) -> None:
        self._call(self._stub.ForgetJob, pb.ForgetJobRequest(job=_job(job)))

    def watch_jobs(self, job: str) -> Iterator[list[pb.JobInfo]]:
        for jobs in _poll(lambda: self.jobs(job)):
            yield jobs or []

    def follow_events(self, job: str) -> Iterator[pb.Event]:
        """An event comes a second time if it gets its cost afterwards."""
        recent: dict[tuple[int, float], bool] = {}  # whether each had a cost, by id and time

        def news() -> list[pb.Event]:
            # If the known ones are not there, this controller counts its events from the start.
            events = list(self.events(job, min(recent, default=(1, 0))[0] - 1))
            if recent and not any((event.id, event.time) in recent for event in events):
                last_time = max(recent)[1]
                events = [event for event in self.events(job) if event.time > last_time]
                if events:
                    recent.clear()
            return events

        for events in _poll(news):
            for event in events or []:
                if recent.get(key := (event.id, event.time)) != event.HasField("lost_seconds"):
                    recent[key] = event.HasField("lost_seconds")
                    yield event
            for key in sorted(recent)[:-_EVENTS_WATCHED]:
                del recent[key]

    def close(self) -> None:
        self._client.close()

    def _call(self, method: Any, request: Any) -> Any:
        try:
            return method(request, timeout=_CALL_SECONDS, metadata=self._client.metadata)
        except grpc.RpcError as error:
            raise _ERRORS.get(error.code(), ControllerError)(str(self._client.explain(error))) from None


def checked_name(what: str, name: str) -> str:
    if problem := name_problem(what, name.strip()):
        raise UsageError(problem)
    return name.strip()


def _job(name: str) -> str:
    return name and checked_name("job's name", name)


def _poll(ask: Callable[[], T]) -> Iterator[T | None]:
    """Asks for ever. Gives None while the job is not there, and outlasts a controller's restart."""
    first, trouble = True, None
    while True:
        try:
            answer, trouble = ask(), None
        except (Unreachable, NotFound) as error:
            if first and isinstance(error, Unreachable):
                raise
            if trouble is not type(error):
                get_logger().warning(f"{error}; still trying")
            answer, trouble = None, type(error)
        if trouble is not Unreachable:
            yield answer
        first = False
        time.sleep(_POLL_SECONDS)
