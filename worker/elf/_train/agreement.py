"""What the members must agree on to share a step, where the controller could not compare it as they joined.

That is a later phase's arguments, what the code before it did to the model, and the results of the user's functions.
"""

import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from elf._comm.group import Group
from elf._data.source import Upcoming
from elf_controller._core.traits import standard
from elf_proto import elf_pb2 as pb
from elf_proto._description import difference, trait_difference


class Agreement:
    """`model` is empty unless this member has come through the phase before. The majority is believed."""

    def __init__(self, traits: Sequence[pb.Trait], model: Mapping[str, str]) -> None:
        self._traits, self._model = traits, dict(model)
        self._mark = _checksum([[each.name, each.value, *each.numbers] for each in traits])

    def forget_model(self) -> None:
        self._model = {}

    def marks(self, batch: Upcoming, *, in_full: bool) -> list[int]:
        """Checksums for a barrier. 0 says nothing."""
        model = _checksum(self._model) if in_full else 0
        return [_checksum(batch.description), self._mark if in_full else 0, model]

    def objections(self, group: Group, batch: Upcoming, marks: Sequence[Sequence[int]]) -> dict[int, str]:
        """Takes every member's marks. Returns how those that depart from the rest do so, by rank."""
        if all(len(set(filter(None, column))) <= 1 for column in zip(*marks, strict=True)):
            return {}
        own = pb.Hello(description=self._model, traits=[*as_traits(batch.description), *self._traits])
        messages = [pb.Hello.FromString(each) for each in group.exchange("what differs", own.SerializeToString())]
        traits, models = standard([], messages), [each.description for each in messages if each.description]
        counts = Counter(map(_checksum, models))
        model: Mapping[str, str] = max(models, key=lambda each: counts[_checksum(each)], default={})
        found = [
            trait_difference(each.traits, traits, "the job")
            or (difference(each.description, model, "the job") if each.description else None)
            for each in messages
        ]
        return {rank: reason for rank, reason in enumerate(found) if reason}


def as_traits(values: Mapping[str, object]) -> list[pb.Trait]:
    return [pb.Trait(name=name, value=str(value)) for name, value in values.items()]


def _checksum(value: Mapping[str, str] | list[list[object]]) -> int:
    return (
        zlib.crc32(json.dumps(sorted(value.items()) if isinstance(value, Mapping) else value).encode()) if value else 0
    )
