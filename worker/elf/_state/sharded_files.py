"""Checkpoint format 3: a folder of torch.distributed.checkpoint, to which each process of a replica writes its shards.

Process k writes its tensors to a folder `k-*`, and then `k.pt`, which says where they are and has their checksum. The
first also writes the tensors that are not sharded, and `codec`'s skeleton. No process waits for another: whoever finds
all there adds torch's `.metadata`, a pickle that elf itself never reads, and renames the folder.
"""

import io
import itertools
import json
import mmap
import os
import pickle
import shutil
import uuid
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils._pytree import tree_flatten_with_path

from elf._base import codec
from elf._base.checksums import digest
from elf._base.codec import Encoded
from elf._base.files import Dump, partial_path, patiently, save_once, sync_folder
from elf._base.shards import Layout
from elf._state.archives import Damaged, load_archive
from elf._state.health import health_of
from elf_proto._checkpoints import NAME, SHARDED
from elf_proto._errors import CheckpointError

_T = TypeVar("_T")

FORMAT_VERSION = 3

_UNPUBLISHED = ".partial"
_COMPARED = ("('optimizer',", "('state',")  # how those paths begin
_READ_BYTES = 16 << 20


class _Chunk(NamedTuple):
    """One process's shard of one tensor, as `torch.save` makes it."""

    places: range  # along the dimension that is cut
    file: str
    memory: mmap.mmap  # which stays readable if the folder is pruned
    offset: int
    length: int

    def load(self) -> torch.Tensor:
        data = io.BytesIO(self.memory[self.offset : self.offset + self.length])
        self.memory.madvise(mmap.MADV_DONTNEED)
        tensor: torch.Tensor = torch.load(data, weights_only=True)
        return tensor


class StoredTensor:
    """Stands for a whole tensor, of which any slice can be read."""

    def __init__(self, dtype: torch.dtype, layout: Layout) -> None:
        self.dtype, self.shape, self.cut = dtype, torch.Size(layout.shape), layout.dim
        self.chunks: list[_Chunk] = []

    def read(self, dim: int | None = None, places: range = range(0)) -> torch.Tensor:
        """Those places along `dim`, or else all."""
        wanted = [places if each == dim else range(size) for each, size in enumerate(self.shape)]
        result = torch.empty(list(map(len, wanted)), dtype=self.dtype, device="cpu")
        for chunk in self.chunks:
            has = [chunk.places if each == self.cut else range(size) for each, size in enumerate(self.shape)]
            both = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(wanted, has, strict=True)]
            if all(both):
                result[_within(wanted, both)] = chunk.load()[_within(has, both)]
        return result


def _within(outer: list[range], inner: list[range]) -> tuple[slice, ...]:
    return tuple(slice(b.start - a.start, b.stop - a.start) for a, b in zip(outer, inner, strict=True))


# Writing


def has_shard(path: Path, rank: int) -> bool:
    """Whether a counterpart has written it. In this order, since the folder may be renamed meanwhile."""
    return (_unpublished(path) / f"{rank}.pt").exists() or path.exists()


def write_shard(path: Path, state: Encoded, rank: int, size: int) -> None:
    folder, layouts, tensors = _unpublished(path), codec.layouts(state), {}
    for number, (key, tensor) in enumerate(codec.by_path(state).items()):
        if tensor.numel() and (not rank or (number in layouts and layouts[number].dim is not None)):
            tensors[key] = tensor
    own = f"{rank}-{uuid.uuid4().hex[:8]}"  # a counterpart may be writing too, where locks do not work

    def write_tensors() -> dict[str, Any]:
        stored = _save_with_torch(tensors, folder / own)
        files = {place.relative_path for place in stored.values()}
        return {
            "format": FORMAT_VERSION,
            "size": size,
            "skeleton": "" if rank else state.skeleton.decode(),
            "health": int(health_of(state)),
            "unsharded": unsharded_digests(state),
            "files": {f"{own}/{name}": _measure(folder / own / name) for name in files},
            "chunks": {key.fqn: [f"{own}/{at.relative_path}", at.offset, at.length] for key, at in stored.items()},
        }

    # Tried again apart: once the index is there, the tensors may be published.
    if index := _unless_published(path, write_tensors):
        _unless_published(path, lambda: _add_file(path, f"{rank}.pt", index))


def _unless_published(path: Path, write: Callable[[], _T]) -> _T | None:
    """Another process may rename the folder at any moment. A write then fails, or makes the folder anew."""

    def attempt() -> _T | None:
        try:
            return write()
        except (OSError, RuntimeError):
            if not path.exists():
                raise
            return None

    result = patiently(attempt)
    if path.exists():
        shutil.rmtree(_unpublished(path), ignore_errors=True)
    return result


def _add_file(path: Path, name: str, value: Any, dump: Dump | None = None) -> None:
    """It is written outside the folder, or a rename of that could publish it half done."""
    save_once(value, _unpublished(path) / name, partial_path(path), dump)
    sync_folder(_unpublished(path))


def unsharded_digests(state: Encoded) -> dict[str, int]:
    """Of the optimizers' and holders' tensors that only the first process writes."""
    layouts, tensors = codec.layouts(state), codec.by_path(state).items()
    unsharded = (each for number, each in enumerate(tensors) if number not in layouts or layouts[number].dim is None)
    return {path: digest([tensor]) for path, tensor in unsharded if path.startswith(_COMPARED)}


def unshared_tensor(digests: Sequence[Mapping[str, int]]) -> str | None:
    """What is wrong, if the siblings' differ."""
    for path in dict.fromkeys(itertools.chain(*digests)):
        if len({each.get(path) for each in digests}) > 1:
            return (
                f"{path} is no DTensor, and differs among the processes of a replica, so a checkpoint would hold only "
                "the first one's: keep it as a DTensor, as torch.zeros_like(parameter) is, and not as to_local()"
            )
    return None


def _save_with_torch(tensors: dict[str, torch.Tensor], folder: Path) -> dict[Any, Any]:
    """Returns where each is. torch's own way for several processes would take collectives, beside the training's."""
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemWriter
    from torch.distributed.checkpoint.state_dict_saver import save

    stored: dict[Any, Any] = {}

    class Writer(FileSystemWriter):
        def finish(self, metadata: Any, results: list[list[Any]]) -> None:
            """In place of a `.metadata` for this shard alone."""
            stored.update({each.index: each.storage_data for each in results[0]})

    warnings.filterwarnings("ignore", r"torch\.distributed is .* single process")
    try:
        save(tensors, storage_writer=Writer(folder, per_thread_copy_ahead=0), no_dist=True)  # or it would use the GPU
    except CheckpointException as error:
        shutil.rmtree(folder, ignore_errors=True)
        cause = error.failures[0][0]
        raise cause.__context__ if isinstance(cause.__context__, OSError) else cause from None
    sync_folder(folder)
    return stored


def _measure(path: Path) -> list[int]:
    """Its length and checksum."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]


def publish(path: Path, size: int) -> bool:
    """If all shards are there. True for the one process that has done it."""
    folder = _unpublished(path)

    def rename_if_complete() -> bool:
        if not {f"{rank}.pt" for rank in range(size)} <= set(os.listdir(folder)):
            return False
        if obstacle := unshared_tensor([load_archive(folder / f"{rank}.pt")["unsharded"] for rank in range(size)]):
            raise RuntimeError(obstacle)
        _add_file(path, ".metadata", _metadata_for_torch(*_open(folder, slice(0))), pickle.dump)
        folder.rename(path)
        return True

    if not _unless_published(path, rename_if_complete):
        return False
    patiently(lambda: sync_folder(path.parent))
    return True


def _metadata_for_torch(skeleton: dict[str, Any], stored: list[StoredTensor]) -> Any:
    """It names each tensor by its keys in the state, as in `model.layers.0.weight`."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    state = _as_state(skeleton, stored)
    by_identity = dict(zip(map(id, state.tensors), stored, strict=True))
    metadata = dcp.Metadata({}, planner_data={}, storage_data={})
    for keys, leaf in tree_flatten_with_path(codec.decode(state))[0]:
        if tensor := by_identity.get(id(leaf)):
            parts = tuple(getattr(key, "key", getattr(key, "idx", None)) for key in keys)
            name, chunks = ".".join(map(str, parts)), []
            for chunk in tensor.chunks:
                box = [chunk.places if dim == tensor.cut else range(size) for dim, size in enumerate(tensor.shape)]
                offsets = torch.Size(each.start for each in box)
                chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(map(len, box))))
                place = _StorageInfo(chunk.file, chunk.offset, chunk.length)
                metadata.storage_data[dcp.MetadataIndex(name, offsets)] = place
            properties = dcp.TensorProperties(tensor.dtype)
            metadata.state_dict_metadata[name] = dcp.TensorStorageMetadata(properties, tensor.shape, chunks)
            metadata.planner_data[name] = tuple(map(str, parts))
    return metadata


def remove_folder(path: Path) -> None:
    """At once, as readers see it."""
    with suppress(FileNotFoundError):
        shutil.rmtree(_unpublished(path), ignore_errors=True)
        shutil.rmtree(path.rename(_unpublished(path)))


def remove_unpublished(folder: Path, before: int) -> None:
    """What is left of earlier steps, by a replica that has lost a process."""
    for path in folder.glob(f".*{SHARDED}{_UNPUBLISHED}"):
        if (match := NAME.search(path.name)) and int(match[1]) < before:
            shutil.rmtree(path, ignore_errors=True)


def _unpublished(path: Path) -> Path:
    return path.with_name(f".{path.name}{_UNPUBLISHED}")


# Reading


def read_folder(path: Path, checked: slice) -> Encoded:
    """The skeleton describes whole tensors. In the place of each that was sharded stands a `StoredTensor`."""
    try:
        return _as_state(*_open(path, checked))
    except FileNotFoundError as error:
        raise Damaged(f"{error.filename} is missing") from None


def _open(folder: Path, checked: slice) -> tuple[dict[str, Any], list[StoredTensor]]:
    if (first := load_archive(folder / "0.pt"))["format"] != FORMAT_VERSION:
        raise CheckpointError(f"{folder} has format {first['format']}, which needs a newer release of elf")
    indexes = [first, *(load_archive(folder / f"{rank}.pt") for rank in range(1, first["size"]))]
    memory = {}
    for rank, index in enumerate(indexes):
        for name, (length, checksum) in index["files"].items():
            is_checked = rank in range(len(indexes))[checked]
            if (folder / name).stat().st_size != length or (is_checked and _measure(folder / name)[1] != checksum):
                raise Damaged(f"{name} fails its checksum")
            with (folder / name).open("rb") as file:
                memory[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    skeleton, stored = json.loads(first["skeleton"]), []
    skeleton["health"] = min(index["health"] for index in indexes)
    for number, spec in enumerate(skeleton["tensors"]):
        key, dtype, shape, *_ = spec
        layout = Layout(*skeleton.get("layouts", {}).get(str(number), (None, shape)))
        stored.append(tensor := StoredTensor(getattr(torch, dtype), layout))
        for rank, index in enumerate(indexes[: 1 if layout.dim is None else None] if tensor.shape.numel() else ()):
            if places := (range(1) if layout.dim is None else layout.span(rank, len(indexes))):
                file, offset, length = index["chunks"][key]
                tensor.chunks.append(_Chunk(places, file, memory[file], offset, length))
        if layout.dim is not None:
            spec[2:4] = layout.shape, torch.empty(layout.shape, device="meta").stride()
    return skeleton, stored


def _as_state(skeleton: dict[str, Any], stored: list[StoredTensor]) -> Encoded:
    tensors: list[Any] = [each.read() if each.cut is None else each for each in stored]
    return Encoded(json.dumps(skeleton).encode(), tensors)
