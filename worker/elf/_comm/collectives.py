"""Broadcast and all-gather, on tensors and NumPy arrays.

Each begins with an exchange on the control channel, so that calls that differ never reach the back end.
"""

import itertools
import json
from typing import Any

import numpy as np
import torch

from elf._base import codec
from elf._base.settings import whole_number
from elf._comm.arrays import Array, Operand, assign, fits_control_channel
from elf._comm.group import Group
from elf._comm.transfer import broadcast_encoded
from elf_proto._errors import UsageError

_RING_BYTES = 4 << 20  # from here on our ring beats gloo's all-gather, which goes through a second buffer


def broadcast(group: Group, x: Any, root: int, label: str = "") -> Any:
    root = whole_number("root", root, least=0)
    if root >= group.size:
        raise UsageError(f"root is {root}, but there are only {group.size} members")
    is_root, call = group.rank == root, f"broadcast({label}root={root})"
    operand = encoded = None
    if isinstance(x, torch.Tensor | np.ndarray):
        operand = Operand(x, group.device, "the array", written=not is_root)
    elif is_root:
        encoded = codec.encode(x)
    # An array's type and shape, or the root's skeleton, which alone begins with a brace.
    offer = str(operand).encode() if operand else encoded.skeleton if encoded else b""
    if operand and is_root and fits_control_channel(operand.bytes, 1):
        offer += b"\0" + operand.bytes.numpy().tobytes()
    messages = [message.partition(b"\0") for message in group.exchange(call, offer)]
    offers, small_array = [message[0] for message in messages], messages[root][2]
    is_value = offers[root].startswith(b"{")
    if any(offer and offer != offers[root] for offer in offers) or not (is_value or all(offers)):
        return _broadcast_unevenly(group, x, root, offers)
    if is_value:
        received = broadcast_encoded(group, offers[root], encoded, root)
        return x if is_root else codec.decode(received)
    assert operand
    if small_array and not is_root:
        operand.bytes.numpy()[:] = np.frombuffer(small_array, np.uint8)
    elif not small_array and group.size > 1 and operand.bytes.numel():
        group.broadcast(operand.bytes, root)
    if not is_root:
        operand.write_back()
    return x


def _broadcast_unevenly(group: Group, x: Any, root: int, offers: list[bytes]) -> Any:
    """Some members passed an array. That is fine if it is like the root's, and the others passed none."""
    kinds = ["a value" if offer.startswith(b"{") else offer.decode() for offer in offers]
    if any(kind and kind != kinds[root] for kind in kinds):
        group.fail_mismatch([f"broadcast({kind or kinds[root]}, root={root})" for kind in kinds])
    encoded = codec.encode(x) if group.rank == root else None
    skeleton = group.exchange("broadcast", encoded.skeleton if encoded else b"")[root]
    value = codec.decode(broadcast_encoded(group, skeleton, encoded, root))
    if not kinds[group.rank]:
        return value
    if group.rank != root:
        assign(x, value)
    return x


def allgather(group: Group, x: Array, out: Array | None) -> Array:
    part = Operand(x, group.device, "the array", written=False)
    shape = (_rows(part) * group.size, *part.shape[1:])
    whole = _destination(group, part, out, shape)
    if whole.shape != shape:
        raise UsageError(f"out is {whole}, but the result is {part.dtype}{list(shape)}")
    is_small = fits_control_channel(part.bytes, group.size)
    parts = group.exchange(f"allgather({part})", part.bytes.numpy().tobytes() if is_small else b"")
    if is_small:
        whole.bytes.numpy()[:] = np.frombuffer(b"".join(parts), np.uint8)
    elif part.bytes.is_cpu and part.bytes.numel() >= _RING_BYTES:
        segments = whole.bytes.chunk(group.size)
        _place(segments[group.rank], part.bytes)
        _ring(group, segments)
    elif part.bytes.numel():
        own = part.bytes
        if group.size == 1 or _overlap(own, whole.bytes):  # the back ends allow no overlap but the rank's own slice
            own = whole.bytes.chunk(group.size)[group.rank]
            _place(own, part.bytes)
        if group.size > 1:
            group.allgather(whole.bytes, own)
    whole.write_back()
    return whole.array


def allgather_v(group: Group, x: Array, out: Array | None, algorithm: str) -> tuple[Array, list[int]]:
    if algorithm not in ("ring", "broadcast"):
        raise UsageError(f"algorithm must be 'ring' or 'broadcast', not {algorithm!r}")
    part = Operand(x, group.device, "the array", written=False)
    whole = None if out is None else _destination(group, part, out, ())
    call = f"allgather_v({part.dtype}{['*', *part.shape[1:]]}, {algorithm})"
    own = json.dumps([_rows(part), whole.shape if whole else None]).encode()
    counts, outs = zip(*map(json.loads, group.exchange(call, own)), strict=True)
    offsets = [0, *itertools.accumulate(counts)]
    shape = (offsets[-1], *part.shape[1:])
    fits = [each in (None, list(shape)) for each in outs]
    if not any(fits):
        raise UsageError(f"out is {whole}, but the result is {part.dtype}{list(shape)}")
    if not all(fits):
        group.fail_mismatch([f"{call} into {part.dtype}{list(shape) if each is None else each}" for each in outs])
    whole = whole or _destination(group, part, None, shape)
    segments = whole.bytes.split([count * part.row_bytes for count in counts])
    _place(segments[group.rank], part.bytes)
    if algorithm == "ring":
        _ring(group, segments)
    elif group.size > 1:
        for root, segment in enumerate(segments):
            if len(segment):
                group.broadcast(segment, root)
    whole.write_back()
    return whole.array, offsets


def _ring(group: Group, segments: tuple[torch.Tensor, ...]) -> None:
    """In each round every rank passes on to the next the segment that it got in the round before."""
    rank, size = group.rank, group.size
    for round_ in range(size - 1):
        moves = [
            (group.send, segments[(rank - round_) % size], (rank + 1) % size),
            (group.receive, segments[(rank - round_ - 1) % size], (rank - 1) % size),
        ]
        # If all sent first, none would be receiving.
        for move, segment, peer in reversed(moves) if rank % 2 else moves:
            if len(segment):
                move([segment], peer)


def _rows(part: Operand) -> int:
    return part.shape[0] if part.shape else 1


def _destination(group: Group, part: Operand, out: Array | None, shape: tuple[int, ...]) -> Operand:
    if out is None:
        out = part.array.new_empty(shape) if isinstance(part.array, torch.Tensor) else np.empty(shape, part.dtype)
    whole = Operand(out, group.device, "out", written=True)
    if whole.dtype != part.dtype:
        raise UsageError(f"out holds {whole.dtype}, but the array holds {part.dtype}")
    return whole


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return -b.nbytes < b.data_ptr() - a.data_ptr() < a.nbytes


def _place(segment: torch.Tensor, part: torch.Tensor) -> None:
    if segment.data_ptr() != part.data_ptr():
        segment.copy_(part.clone() if _overlap(segment, part) else part)
