"""Finds a job whose members all hang in their own code, so that none is left to time another out."""

from collections import defaultdict

from elf_controller._core.record import JobRecord

_NAMES_SHOWN = 4


class Hangs:
    def __init__(self) -> None:
        self._stacks: dict[str, str] = {}

    def note(self, worker: str, stack: str) -> None:
        """`stack` is empty unless that member is stuck."""
        if stack:
            self._stacks[worker] = stack
        else:
            self._stacks.pop(worker, None)

    def of_whole_job(self, record: JobRecord) -> str | None:
        """If every member is stuck, where. The rarest stack comes first."""
        members = record.current.members
        if record.fence or len(self._stacks) < len(members) or not all(worker in self._stacks for worker in members):
            return None
        names = defaultdict(list)
        for worker in members:
            names[self._stacks[worker]].append(record.members[worker])
        places = [f"{_list(names[stack])} at {stack}" for stack in sorted(names, key=lambda each: len(names[each]))]
        return f"every member has been in its own code for longer than step_timeout: {'; '.join(places)}"


def _list(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
