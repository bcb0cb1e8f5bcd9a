"""The controller's SQLite file: each job's record, its newest events, and its history."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from elf_controller._core.record import JobRecord
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from elf_proto._limits import MAX_EVENTS_PER_JOB

FORMAT_VERSION = 2
_APPLICATION_ID = int.from_bytes(b"elf ")
_PAGE = 1000

# What takes a file to each format from the one before.
_MIGRATIONS = {
    1: f"""
        CREATE TABLE jobs (name TEXT PRIMARY KEY, record TEXT NOT NULL);
        CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL, event BLOB NOT NULL);
        CREATE INDEX events_by_job ON events (job, id);
        PRAGMA application_id = {_APPLICATION_ID};
    """,
    2: "CREATE TABLE history (job TEXT NOT NULL, part TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (job, part));",
}


class Storage:
    """With no path, the database is in memory."""

    def __init__(self, path: str | PathLike[str] | None) -> None:
        # SQLite would take "" for a temporary file, and ":memory:" for none.
        self._path = ":memory:" if path is None else Path(path).absolute()
        with self._explaining("open"):
            self._db = sqlite3.connect(self._path, timeout=1, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        # The lock is held until the file is closed, which keeps a second controller out.
        self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        if not self._value("SELECT count(*) FROM sqlite_master"):
            self._migrate(to=1)
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise ControllerError(f"{self._path} is not an elf state file")
        if (version := self._value("PRAGMA user_version")) not in _MIGRATIONS:
            raise ControllerError(f"{self._path} has format {version}, which needs a newer release of elf")
        if self._value("PRAGMA quick_check") != "ok":
            raise ControllerError(f"the state file {self._path} is damaged")
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        for later in range(version + 1, FORMAT_VERSION + 1):
            self._migrate(to=later)
        self._last_event_id: int = self._value("SELECT ifnull(max(seq), 0) FROM sqlite_sequence")

    def _migrate(self, to: int) -> None:
        self._db.executescript(f"BEGIN; {_MIGRATIONS[to]} PRAGMA user_version = {to}; COMMIT")

    def records(self) -> list[JobRecord]:
        with self.parsing():
            return [JobRecord.from_json(text) for (text,) in self._db.execute("SELECT record FROM jobs")]

    def history(self, job: str) -> dict[str, str]:
        """JSON, by the name of each part."""
        with self._explaining("read"):
            return dict(self._db.execute("SELECT part, json FROM history WHERE job = ?", (job,)))

    def next_event_id(self) -> int:
        self._last_event_id += 1
        return self._last_event_id

    def store(self, record: JobRecord, events: Sequence[pb.Event], history: Mapping[str, str] = {}) -> None:
        """An event replaces the one with its id. Parts of the history that are not given stay as they are."""
        with self._explaining("write"), self._db:
            self._put_history(record.name, history)
            self._db.execute("INSERT OR REPLACE INTO jobs VALUES (?, ?)", (record.name, record.to_json()))
            if events:
                rows = [(event.id or self.next_event_id(), record.name, event.SerializeToString()) for event in events]
                self._last_event_id = max(self._last_event_id, *(event.id for event in events))
                self._db.executemany("INSERT OR REPLACE INTO events VALUES (?, ?, ?)", rows)
                self._db.execute(
                    "DELETE FROM events WHERE job = :job AND id <= "
                    "(SELECT id FROM events WHERE job = :job ORDER BY id DESC LIMIT 1 OFFSET :keep)",
                    {"job": record.name, "keep": MAX_EVENTS_PER_JOB},
                )

    def store_history(self, job: str, history: Mapping[str, str]) -> None:
        with self._explaining("write"), self._db:
            self._put_history(job, history)

    def events(self, job: str, after: int) -> list[pb.Event]:
        """A page of one job's events, or of all if `job` is empty."""
        query = "SELECT id, event FROM events WHERE id > ? AND ? IN ('', job) ORDER BY id LIMIT ?"
        events = []
        with self._explaining("read"):
            for number, data in self._db.execute(query, (after, job, _PAGE)):
                events.append(pb.Event.FromString(data))
                events[-1].id = number
        return events

    def all_events(self, job: str) -> Iterator[pb.Event]:
        after = 0
        while page := self.events(job, after):
            yield from page
            after = page[-1].id

    def refusal(self, job: str, description: Mapping[str, str]) -> str | None:
        """Why that job with this description could not be stored. A file has room for any."""
        return None

    def forget(self, job: str) -> None:
        with self._explaining("write"), self._db:
            self._db.execute("DELETE FROM jobs WHERE name = ?", (job,))
            self._db.execute("DELETE FROM events WHERE job = ?", (job,))
            self._db.execute("DELETE FROM history WHERE job = ?", (job,))

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """Around making sense of what was read."""
        with self._explaining("read"):
            try:
                yield
            except (ValueError, KeyError, TypeError) as error:
                raise ControllerError(f"the state file {self._path} is damaged: {error!r}") from None

    def _put_history(self, job: str, history: Mapping[str, str]) -> None:
        rows = [(job, part, text) for part, text in history.items()]
        self._db.executemany("INSERT OR REPLACE INTO history VALUES (?, ?, ?)", rows)

    def _value(self, query: str) -> Any:
        return self._db.execute(query).fetchone()[0]

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except DecodeError as error:
            raise ControllerError(f"the state file {self._path} is damaged: {error}") from None
        except sqlite3.Error as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            why = "another controller is using it" if busy else error
            raise ControllerError(f"cannot {action} the state file {self._path}: {why}") from None
