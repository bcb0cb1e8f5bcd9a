"""One generation's rendezvous keys. They live in memory: a build that a restart interrupts is redone."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_ANSWER_BYTES, MAX_RENDEZVOUS_BYTES

_OVERHEAD = 256  # bytes of bookkeeping for each key, so that tiny ones are limited too


class RendezvousStore:
    """A key-value store whose readers can wait for a key, like torch's `Store`."""

    def __init__(self) -> None:
        self._entries: list[pb.Entry] = []
        self._newest: dict[str, pb.Entry] = {}
        self._present: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._bytes = 0
        self.closed = self.overflowed = False

    def put(self, entry: pb.Entry) -> bool:
        """False if there is no room."""
        if not self._reserve(entry.ByteSize()):
            return False
        entry = self._newest[entry.key] = pb.Entry(key=entry.key, value=entry.value)  # or its whole message is kept
        self._entries.append(entry)
        self._present[entry.key].set()
        return True

    def overflow(self) -> None:
        """For a put that did not fit, and whose sender cannot be told: nobody must go on waiting for it."""
        self.overflowed = True
        self.close()

    def entries(self, skip: int) -> list[pb.Entry]:
        """In the order in which they were put."""
        return self._entries[skip:]

    async def wait(self, key: str) -> bool:
        """Returns once the key is there or the generation is over; false at once if there is no room to wait."""
        if key not in self._present and not self._reserve(len(key.encode())):
            return False
        if not self.closed:
            await self._present[key].wait()
        return True

    async def query(self, keys: Sequence[str]) -> list[pb.Entry]:
        """Waits for those entries. Gives none if they will not come, or are too large for an answer."""
        for key in keys:
            if not await self.wait(key) or self.closed:
                return []
        entries = [self._newest[key] for key in keys]
        return entries if sum(len(entry.key) + len(entry.value) for entry in entries) <= MAX_ANSWER_BYTES else []

    def close(self) -> None:
        self.closed = True
        for event in self._present.values():
            event.set()

    def _reserve(self, size: int) -> bool:
        fits = self._bytes + size + _OVERHEAD <= MAX_RENDEZVOUS_BYTES
        if fits:
            self._bytes += size + _OVERHEAD
        return fits
