"""Flat buffers that hold many parameters' gradients, so that each is summed by one collective."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch

from elf._base.shards import local

_ALIGNMENT_BYTES = 16  # what fused optimizers' vector loads want
# On a GPU the first bucket is small, so that communication starts early. On the CPU the two compete for cores.
_FIRST_BYTES = 1 << 20
BUCKET_BYTES = 25 << 20
_NO_STREAM = -1


class GradBucket:
    """Gradients are copied in several at a time, since launching a kernel for each takes longer than running it."""

    def __init__(self, parameters: Sequence[torch.Tensor], indices: list[int], wire_dtype: torch.dtype | None) -> None:
        self.indices = indices
        shards = {index: local(parameters[index]) for index in indices}
        like, sizes = shards[indices[0]], list(map(_padded, shards.values()))
        flat = torch.zeros(sum(sizes), dtype=like.dtype, device=like.device)
        self.flat = torch.view_as_real(flat) if flat.is_complex() else flat
        narrower = wire_dtype is not None and self.flat.element_size() > wire_dtype.itemsize
        self.wire = torch.empty_like(self.flat, dtype=wire_dtype) if narrower else self.flat  # what is sent
        self.views = {
            index: _shaped_like(shards[index], piece) for index, piece in zip(indices, flat.split(sizes), strict=True)
        }
        self.unfilled = set(indices)
        self._pending: dict[int, torch.Tensor] = {}
        self._gpu = flat.device.index if flat.is_cuda else None
        self._streams: dict[int, torch.cuda.Stream] = {}  # by handle: all that have made a gradient for it
        self._handle = _NO_STREAM  # of the one that made those pending

    def clear(self) -> None:
        """For a new attempt. The memory is left as it is."""
        self.unfilled, self._pending = set(self.indices), {}

    def add(self, index: int, gradient: torch.Tensor) -> None:
        """Autograd hands each gradient over on the CUDA stream that its parameter was used on."""
        if self._gpu is not None and (handle := _current_handle(self._gpu)) != self._handle:
            self.flush()
            self._handle, self._streams[handle] = handle, torch.cuda.current_stream(self._gpu)
        elif index in self._pending:
            self.flush()
        self._pending[index] = gradient
        if len(self._pending) == len(self.indices):
            self.flush()

    def flush(self) -> None:
        if not (pending := self._pending):
            return
        self._pending, views = {}, self.views
        first = {index: pending.pop(index) for index in self.unfilled.intersection(pending)}
        self.unfilled.difference_update(first)
        elsewhere = self._gpu is not None and self._handle != _current_handle(self._gpu)
        with torch.cuda.stream(self._streams[self._handle]) if elsewhere else nullcontext():
            if first:
                torch._foreach_copy_([views[index] for index in first], list(first.values()))
            if pending:
                torch._foreach_add_([views[index] for index in pending], list(pending.values()))

    def complete(self) -> None:
        """Leaves the sum so far in `flat`, as the current stream sees it: a collective waits for no other."""
        self.flush()
        if self._gpu is not None:
            current = _current_handle(self._gpu)
            for handle in self._streams.keys() - {current}:
                torch.cuda.current_stream(self._gpu).wait_stream(self._streams.pop(handle))
            self._handle = current if current in self._streams else _NO_STREAM
        if self.unfilled:
            torch._foreach_zero_([self.views[index] for index in self.unfilled])

    def pack(self) -> torch.Tensor:
        return self.flat if self.wire is self.flat else self.wire.copy_(self.flat)

    def unpack(self) -> None:
        if self.wire is not self.flat:
            self.flat.copy_(self.wire)

    def references(self) -> tuple[int, ...]:
        """These change while someone else holds a view or its memory, or has assigned to a view's `data`."""
        users = torch._C._storage_Use_Count(self.flat.untyped_storage()._cdata)
        views = self.views.values()
        return users, sum(map(sys.getrefcount, views)), sum(map(torch.Tensor.data_ptr, views))


class TransientBucket(GradBucket):
    """It has memory only from its first gradient until the next attempt, so the forward pass can use that."""

    def clear(self) -> None:
        super().clear()
        self._resize(is_used=False)

    def add(self, index: int, gradient: torch.Tensor) -> None:
        self._resize(is_used=True)
        super().add(index, gradient)

    def complete(self) -> None:
        self._resize(is_used=True)
        super().complete()

    def references(self) -> tuple[int, ...]:
        """Without the addresses, which change in each attempt."""
        return super().references()[:-1]

    def _resize(self, *, is_used: bool) -> None:
        for tensor in (self.flat, self.wire):
            if (storage := tensor.untyped_storage()).nbytes() != (size := tensor.nbytes * is_used):
                storage.resize_(size)


def divide(parameters: Sequence[torch.Tensor], indices: set[int]) -> list[list[int]]:
    """Those parameters by bucket, last parameters first, which is roughly the order of a backward pass."""
    full: list[list[int]] = []
    filling: dict[torch.dtype, list[int]] = {}
    filled: dict[torch.dtype, int] = {}
    for index in sorted(indices, reverse=True):
        dtype = parameters[index].dtype
        filling.setdefault(dtype, []).append(index)
        filled[dtype] = filled.get(dtype, 0) + parameters[index].nbytes
        if filled[dtype] >= (BUCKET_BYTES if full or parameters[index].is_cpu else _FIRST_BYTES):
            full.append(filling.pop(dtype))
            del filled[dtype]
    return [*full, *filling.values()]


def divide_by_unit(parameters: Sequence[torch.Tensor], units: Iterable[Iterable[int]]) -> list[list[int]]:
    """For gradients that come a unit at a time. Only those of small units wait for the next one's."""
    full: list[list[int]] = []
    filling: dict[torch.dtype, list[int]] = {}
    for unit in units:
        for index in unit:
            filling.setdefault(parameters[index].dtype, []).append(index)
        for dtype, members in list(filling.items()):
            if sum(local(parameters[index]).nbytes for index in members) >= BUCKET_BYTES // 8:
                full.append(filling.pop(dtype))
    return [*full, *filling.values()]


def make_buckets(
    parameters: Sequence[torch.Tensor],
    division: list[list[int]],
    wire_dtype: torch.dtype | None,
    kind: type[GradBucket] = GradBucket,
) -> list[GradBucket]:
    buckets = [kind(parameters, members, wire_dtype) for members in division]
    if buckets and buckets[0].flat.is_cpu:
        # Gradients are freed as they reach their buckets. Until glibc has seen one larger block freed, it gives their
        # pages back to the kernel in every step, which costs a tenth of a small model's time. This touches no page.
        torch.empty(BUCKET_BYTES, dtype=torch.uint8, device="cpu")
    return buckets


def _current_handle(gpu: int) -> int:
    """This runs for every gradient, and `torch.cuda.current_stream` takes microseconds to make its object."""
    return torch._C._cuda_getCurrentRawStream(gpu)  # noqa: SLF001


def _shaped_like(parameter: torch.Tensor, piece: torch.Tensor) -> torch.Tensor:
    """In its memory format too, as autograd and the optimizers expect."""
    return piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())


def _padded(parameter: torch.Tensor) -> int:
    step = max(1, _ALIGNMENT_BYTES // parameter.element_size())
    return -(-parameter.numel() // step) * step
