"""Whom to leave out when groups keep failing although every member is alive."""

from collections import Counter
from collections.abc import Mapping, Sequence

from elf_controller._core.record import Generation, JobRecord
from elf_proto import elf_pb2 as pb

# Strikes without a commit in between. A failure that takes seconds to show, or a build, counts for more.
STRIKE_LIMIT = 10
SLOW_FAILURE_STRIKES = 5


def suspects(worker: str, failure: pb.Failure, generation: Generation) -> list[str]:
    """The workers that a reported failure may be the fault of, the likelier first."""
    if failure.cause == pb.Failure.PEER:
        return []
    named = generation.members[failure.suspect : failure.suspect + 1] if failure.HasField("suspect") else ()
    return list(named) if failure.cause == pb.Failure.TIMEOUT else [*named, worker]


def stalled(reports: Mapping[str, pb.Status], holders: Sequence[str]) -> list[str]:
    """The holders that were still in their own code when another's step timeout ran out."""
    # A joiner's timeout proves nothing: it may have waited through an evaluation. Nor does a build wait for code.
    failures = (reports[worker].failure for worker in holders)
    if any(failure.cause == pb.Failure.TIMEOUT and not failure.building for failure in failures):
        return [worker for worker in holders if reports[worker].busy]
    return []


def broke_a_build(failure: pb.Failure) -> bool:
    """Whether it is a cause, and no symptom, of a group that was never built."""
    return failure.building and failure.cause in (pb.Failure.OWN, pb.Failure.UNREACHABLE)


def _is_slow(failure: pb.Failure) -> bool:
    return failure.cause in (pb.Failure.UNREACHABLE, pb.Failure.TIMEOUT) or broke_a_build(failure)


class FailureTracker:
    """Counts the failures in a run of recoveries with no commit between them."""

    def __init__(self) -> None:
        self.strikes = 0
        self._suspected: Counter[str] = Counter()
        self._first: Counter[str] = Counter()  # to fail in a build, which the others' failures may only follow from

    def add(self, reports: Mapping[str, pb.Status], record: JobRecord) -> None:
        """`reports` are in order of arrival."""
        self.strikes += SLOW_FAILURE_STRIKES if any(_is_slow(report.failure) for report in reports.values()) else 1
        first = next(iter(reports))
        if reports[first].failure.building and reports[first].failure.cause in (pb.Failure.OWN, pb.Failure.PEER):
            self._first[first] += 1
        for worker, report in reports.items():
            generation = record.go if record.go and report.generation == record.go.number else record.current
            self._suspected.update(suspects(worker, report.failure, generation))
            if report.failure.cause == pb.Failure.TIMEOUT:
                self._suspected[worker] -= 1  # it was there, and waiting

    def culprit(self, holders: Sequence[str], replica_size: int) -> str | None:
        """Once the limit is reached: the holder most often suspected, or the youngest of several."""
        if self.strikes < STRIKE_LIMIT:
            return None
        worker = max(reversed(holders), key=lambda each: (self._suspected[each], self._first[each]))
        # The job stops without its only holder, so that takes evidence.
        return worker if len(holders) > replica_size or self._suspected[worker] > 0 else None
