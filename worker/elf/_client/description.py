"""Makes a job's description fit into a hello, however many tensors its model has."""

import hashlib
import json

from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_MESSAGE_BYTES

_ROOM_BYTES = MAX_MESSAGE_BYTES - (64 << 10)  # the rest is for the hello's other fields
_KEPT = 1000


def within_limit(description: dict[str, str]) -> dict[str, str]:
    """If it is too long, a digest stands for most of it. The shortest names stay, which are those of the settings."""
    if pb.Hello(description=description).ByteSize() <= _ROOM_BYTES:
        return description
    entries = sorted(description.items(), key=lambda entry: (len(entry[0]), entry[0]))
    digest = hashlib.sha256(json.dumps(entries[_KEPT:]).encode()).hexdigest()[:16]
    return dict(entries[:_KEPT]) | {"the digest of the other tensors' names, types and shapes": digest}
