"""One file for each job, to which every worker adds a record for each step that it commits."""

import struct
import time
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.contestants import Commit, Seat

_RECORD = struct.Struct("dqqqdd")


class Entry(NamedTuple):
    time: float
    worker: int
    step: int
    workers: int
    transfer: float
    checksum: float


def record(commits: Iterable[Commit], seat: Seat) -> None:
    with (seat.terms.folder / "journal").open("ab", buffering=0) as file:
        for commit in commits:
            file.write(_RECORD.pack(time.monotonic(), seat.number, *commit))


class Journal:
    def __init__(self, seat: Seat) -> None:
        self._path = seat.terms.folder / "journal"
        self._path.touch()
        self._entries: list[Entry] = []

    def read(self) -> list[Entry]:
        with self._path.open("rb") as file:
            file.seek(len(self._entries) * _RECORD.size)
            data = file.read()
        self._entries += map(Entry._make, _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]))
        return self._entries
