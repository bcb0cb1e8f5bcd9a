"""Finds a job whose members all hang in their own code, so that none is left to time another out."""

from collections import defaultdict
from collections.abc import Container

from elf_controller._core.outbox import listed
from elf_controller._core.record import JobRecord


class Hangs:
    def __init__(self) -> None:
        self._stacks: dict[str, str] = {}

    def note(self, worker: str, stack: str) -> None:
        """`stack` is empty unless that member is stuck."""
        if stack:
            self._stacks[worker] = stack
        else:
            self._stacks.pop(worker, None)

    def of_whole_job(self, record: JobRecord, retired: Container[str]) -> str | None:
        """If every member that trains is stuck, where. The rarest stack comes first."""
        if record.fence or len(self._stacks) < (record.go.holders if record.go else len(record.current.members)):
            return None
        # A leaver that is switched out, or gone, is in the current generation until the next one commits.
        members = [worker for worker in record.current.members if worker in record.members and worker not in retired]
        if not members or not all(worker in self._stacks for worker in members):
            return None
        names = defaultdict(list)
        for worker in members:
            names[self._stacks[worker]].append(record.members[worker])
        places = [f"{listed(names[stack])} at {stack}" for stack in sorted(names, key=lambda each: len(names[each]))]
        return f"every member has been in its own code for longer than step_timeout: {'; '.join(places)}"
