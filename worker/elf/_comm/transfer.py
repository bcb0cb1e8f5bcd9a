"""Moves whole values between members, a chunk at a time, so that no second copy of them is ever needed."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch

from elf._base import codec
from elf._base.codec import Encoded
from elf._base.tensors import as_bytes
from elf._comm.group import Group
from elf_proto import elf_pb2 as pb

_SMALL_BYTES = 1 << 20  # tensors under this size are packed together; the rest go straight from where they are
_PACK_BYTES = 8 << 20
_CHUNK_BYTES = 256 << 20


def broadcast_value(group: Group, value: Any, root: int, call: str) -> Any:
    """`root`'s value on every member."""
    encoded = codec.encode(value) if group.rank == root else None
    skeleton = group.exchange(call, encoded.skeleton if encoded else b"")[root]
    received = broadcast_encoded(group, skeleton, encoded, root)
    return value if encoded else codec.decode(received)


def broadcast_encoded(group: Group, skeleton: bytes, encoded: Encoded | None, root: int) -> Encoded:
    """The second half of a broadcast, once every member has the skeleton."""
    tensors = encoded.tensors if encoded else codec.allocate(skeleton, group.device)

    def move(chunks: Sequence[torch.Tensor]) -> None:
        for chunk in chunks:
            group.broadcast(chunk, root)

    if group.size > 1:
        _stream(tensors, group.device, move, sending=group.rank == root)
    return Encoded(skeleton, tensors)


def send_value(
    group: Group,
    senders: Mapping[int, int],
    encode: Callable[[], Encoded],
    reuse: Callable[[], Mapping[str, torch.Tensor]] = dict,
) -> Encoded | None:
    """Sends a value to each rank in `senders` from the rank that it maps to, and to no one else.

    Returns what this rank received, if it was one of them. That is written into `reuse()` where it fits.
    """
    mine = [receiver for receiver, sender in senders.items() if sender == group.rank]
    encoded = encode() if mine else None
    sizes = group.exchange("a transfer of state", b"%d" % len(encoded.skeleton) if encoded else b"")
    if encoded:
        skeleton = torch.frombuffer(bytearray(encoded.skeleton), dtype=torch.uint8).to(group.device)
        for receiver in mine:
            group.send([skeleton], receiver)
            _stream(encoded.tensors, group.device, partial(group.send, peer=receiver), sending=True)
    sender = senders.get(group.rank)
    received = None if sender is None else _receive(group, sender, int(sizes[sender]), reuse)
    group.confirm_receives()
    return received


def _receive(group: Group, sender: int, size: int, reuse: Callable[[], Mapping[str, torch.Tensor]]) -> Encoded:
    skeleton = torch.empty(size, dtype=torch.uint8, device=group.device)
    group.receive([skeleton], sender)
    text = skeleton.cpu().numpy().tobytes()
    try:
        json.loads(text)
    except ValueError:
        group.fail(f"rank {sender} aborted a transfer of state", pb.Failure.PEER)
    tensors = codec.allocate(text, group.device, reuse())
    _stream(tensors, group.device, partial(group.receive, peer=sender), sending=False)
    return Encoded(text, tensors)


def _stream(
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    move: Callable[[Sequence[torch.Tensor]], None],
    *,
    sending: bool,
) -> None:
    for in_place, chunks in groupby(_chunks(tensors), lambda pieces: len(pieces) == 1 and pieces[0].device == device):
        if in_place:
            move([piece for (piece,) in chunks])
            continue
        for pieces in chunks:
            chunk = torch.empty(sum(map(len, pieces)), dtype=torch.uint8, device=device)
            places = chunk.split(list(map(len, pieces)))
            if sending:
                torch._foreach_copy_(places, pieces)
            move([chunk])
            if not sending:
                torch._foreach_copy_(pieces, places)


def _chunks(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors' memory, cut and packed by size alone, so that both ends agree."""
    pack: list[torch.Tensor] = []
    packed = 0
    for tensor in tensors:
        if tensor.nbytes >= _SMALL_BYTES:
            yield from ([piece] for piece in as_bytes(tensor).split(_CHUNK_BYTES))
        elif tensor.nbytes:
            pack.append(as_bytes(tensor))
            packed += tensor.nbytes
            if packed >= _PACK_BYTES:
                yield pack
                pack, packed = [], 0
    if pack:
        yield pack
