"""`torch.save` of a value that holds `DTensor`s, as whole tensors, with only one of those in memory at a time."""

import collections
import io
import mmap
import pickle
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import torch

from elf._base.files import save_atomically
from elf._base.fsdp import Sharding
from elf._base.shards import is_sharded
from elf._base.tensors import as_bytes
from elf_proto._errors import UsageError


def save_whole(value: Any, path: Path, sharding: Sharding) -> None:
    """All processes of a replica call this. The first collects the tensors in a scratch file, and saves from that."""
    sharded = _sharded_tensors(value)
    shapes = sharding.exchange([list(each.shape) for each in sharded])
    if any(each != shapes[0] for each in shapes):
        raise UsageError("trainer.save() was given other sharded tensors on another process of this replica")
    wholes = (each.detach().full_tensor() for each in sharded)
    if sharding.rank:
        collections.deque(wholes, maxlen=0)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        offsets = []
        for whole in wholes:
            offsets.append(scratch.seek(-scratch.tell() % mmap.PAGESIZE, io.SEEK_CUR))
            scratch.write(as_bytes(whole.contiguous()).cpu().numpy().data)
        scratch.write(b"\0")  # an empty file cannot be mapped
        scratch.flush()
        memory = mmap.mmap(scratch.fileno(), 0)
    stand_ins = {id(each): _mapped(each, memory, offset) for each, offset in zip(sharded, offsets, strict=True)}
    save_atomically(value, path, lambda value, file: _dump(value, file, stand_ins, memory))


def _sharded_tensors(value: Any) -> list[Any]:
    found = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, each: Any) -> int | None:
            if is_sharded(each):
                found[id(each)] = each
            return 0 if isinstance(each, torch.Tensor) else None

    Finder(io.BytesIO()).dump(value)
    return list(found.values())


def _mapped(like: torch.Tensor, memory: mmap.mmap, offset: int) -> torch.Tensor:
    if not like.numel():
        return torch.empty(like.shape, dtype=like.dtype)
    return torch.frombuffer(memory, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape)


def _dump(value: Any, file: BinaryIO, stand_ins: dict[int, torch.Tensor], memory: mmap.mmap) -> None:
    class Pickler(pickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            return stand_ins[id(each)].__reduce_ex__(2) if is_sharded(each) else NotImplemented

    def write(data: bytes) -> int:
        written = file.write(data)
        memory.madvise(mmap.MADV_DONTNEED)  # or the pages that have been read would add up to the whole
        return written

    sink: Any = SimpleNamespace(write=write, flush=file.flush)
    torch.save(value, sink, SimpleNamespace(__name__="pickle", Pickler=Pickler))
