"""Finds a step that no attempt gets past."""

from elf_controller._core.record import JobRecord


class Crashes:
    """All crashes in one attempt count as one: a host's fault takes its workers together, and a bad batch in turn."""

    def __init__(self, record: JobRecord) -> None:
        self._record = record
        self._attempts: set[int] = set()  # the generations of those counted against the record's `crash_step`

    def count(self, step: int, attempt: int) -> None:
        if step > self._record.crash_step or not self._record.crashes:
            self._attempts.clear()
        if attempt not in self._attempts:
            self._attempts.add(attempt)
            self._record.count_crash(step)
