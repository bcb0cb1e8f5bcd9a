"""What is mirrored of a job, and its form in a ConfigMap, which holds 1 MiB.

Format 1 has `format` and `job` under `data`. Under `binaryData`, each compressed with zlib, it has `record` and
`history` as JSON, and `events` as a `ListEventsResponse`.
"""

import base64
import copy
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from google.protobuf.message import DecodeError

from elf_controller._core.record import JobRecord
from elf_controller._server.kubernetes.api import ApiError, Object
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError

FORMAT_VERSION = 1
MAX_EVENTS = 1000
MAX_DESCRIPTION_BYTES = 400 << 10  # compressed. It leaves room for the identities and names of 4,096 members
_ROOM_BYTES = 1020 << 10


class TooLarge(ApiError):
    """Even the record alone does not fit."""


@dataclass(frozen=True)
class StoredJob:
    name: str
    record: str  # as JSON, which does not change under another thread's hands
    events: tuple[pb.Event, ...] = ()
    history: Mapping[str, str] = field(default_factory=dict)

    def renumbered(self, ids: Iterator[int]) -> "StoredJob":
        events = copy.deepcopy(self.events)
        for event in events:
            event.id = next(ids)
        return replace(self, events=events)

    def updated(self, record: str, events: Sequence[pb.Event], history: Mapping[str, str]) -> "StoredJob":
        """An event replaces the one that has its id. A job that was imported with more events keeps that many."""
        by_id = {event.id: event for event in self.events}
        by_id |= {event.id: pb.Event.FromString(event.SerializeToString()) for event in events}
        newest = tuple(by_id[number] for number in sorted(by_id)[-max(MAX_EVENTS, len(self.events)) :])
        return StoredJob(self.name, record, newest, {**self.history, **history})

    def to_content(self) -> Object:
        """Where room is short, the older events go, and then the history."""
        record, history = _pack(self.record.encode()), _pack(json.dumps(self.history).encode())
        if len(record) > _ROOM_BYTES:
            raise TooLarge(f"the job {self.name!r} needs {len(record)} bytes, which is more than a ConfigMap holds")
        if len(record) + len(history) > _ROOM_BYTES:
            history = _pack(b"{}")
        kept = self.events
        while True:
            events = _pack(pb.ListEventsResponse(events=kept).SerializeToString())
            if not kept or len(record) + len(history) + len(events) <= _ROOM_BYTES:
                break
            kept = kept[len(kept) // 4 + 1 :]
        parts = {"record": record, "history": history, "events": events}
        return {
            "data": {"format": str(FORMAT_VERSION), "job": self.name},
            "binaryData": {key: base64.b64encode(part).decode() for key, part in parts.items()},
        }

    @classmethod
    def from_object(cls, stored: Object) -> Self:
        what = f"the ConfigMap {stored['metadata']['name']}"
        try:
            if (version := int(stored["data"]["format"])) != FORMAT_VERSION:
                raise ControllerError(f"{what} has format {version}, which needs a newer release of elf")
            record, history, events = (
                zlib.decompress(base64.b64decode(stored["binaryData"][key])) for key in ("record", "history", "events")
            )
            name = JobRecord.from_json(record.decode()).name
            return cls(
                name, record.decode(), tuple(pb.ListEventsResponse.FromString(events).events), json.loads(history)
            )
        except (ValueError, KeyError, TypeError, zlib.error, DecodeError) as error:
            raise ControllerError(f"{what} is damaged, and deleting it forgets its job: {error!r}") from None


def description_problem(description: Mapping[str, str]) -> str | None:
    text = json.dumps(description).encode()
    if len(text) > MAX_DESCRIPTION_BYTES and (size := len(_pack(text))) > MAX_DESCRIPTION_BYTES:
        limit = f"on Kubernetes the limit is {MAX_DESCRIPTION_BYTES >> 10} KiB"
        return f"the job's config and its model's description compress to {size >> 10} KiB; {limit}"
    return None


def _pack(data: bytes) -> bytes:
    return zlib.compress(data, level=1)  # a decision waits for this
