"""Flat buffers that hold many parameters' gradients, so that each is summed by one collective."""

import sys
from collections.abc import Sequence

import torch

_ALIGNMENT_BYTES = 16  # what fused optimizers' vector loads want
# On a GPU the first bucket is small, so that communication starts early. On the CPU the two compete for cores.
_FIRST_BYTES = 1 << 20
_LATER_BYTES = 25 << 20


class GradBucket:
    def __init__(self, parameters: Sequence[torch.Tensor], indices: list[int], wire_dtype: torch.dtype | None) -> None:
        self.indices = indices
        like = parameters[indices[0]]
        sizes = [_padded(parameters[index]) for index in indices]
        flat = torch.zeros(sum(sizes), dtype=like.dtype, device=like.device)
        self.flat = torch.view_as_real(flat) if flat.is_complex() else flat
        narrower = wire_dtype is not None and self.flat.element_size() > wire_dtype.itemsize
        self.wire = torch.empty_like(self.flat, dtype=wire_dtype) if narrower else self.flat  # what is sent
        self.views = [
            # In the parameter's own memory format, as autograd and the optimizers expect.
            piece.as_strided(parameters[index].shape, torch.empty_like(parameters[index], device="meta").stride())
            for index, piece in zip(indices, flat.split(sizes), strict=True)
        ]
        self._gpu = flat.device.index if flat.is_cuda else None
        self._writers: dict[int, torch.cuda.Stream] = {}  # by handle

    def pack(self) -> torch.Tensor:
        return self.flat if self.wire is self.flat else self.wire.copy_(self.flat)

    def unpack(self) -> None:
        if self.wire is not self.flat:
            self.flat.copy_(self.wire)

    def references(self) -> tuple[int, ...]:
        """These change while someone else holds a view or its memory, or has assigned to a view's `data`."""
        users = torch._C._storage_Use_Count(self.flat.untyped_storage()._cdata)  # noqa: SLF001
        return users, sum(map(sys.getrefcount, self.views)), sum(map(torch.Tensor.data_ptr, self.views))

    def note_write(self) -> None:
        """Autograd hands each gradient over on the CUDA stream that its parameter was used on."""
        if self._gpu is not None and (handle := _current_handle(self._gpu)) not in self._writers:
            self._writers[handle] = torch.cuda.current_stream(self._gpu)

    def await_writes(self) -> None:
        """Puts the current stream, which is the only one that a collective waits for, behind all that have written."""
        if self._gpu is not None:
            self._writers.pop(_current_handle(self._gpu), None)
            while self._writers:
                torch.cuda.current_stream(self._gpu).wait_stream(self._writers.popitem()[1])


def make_buckets(
    parameters: Sequence[torch.Tensor], indices: set[int], wire_dtype: torch.dtype | None
) -> list[GradBucket]:
    """Buckets for those parameters, last parameters first, which is roughly the order of a backward pass."""
    full: list[list[int]] = []
    filling: dict[torch.dtype, list[int]] = {}
    filled: dict[torch.dtype, int] = {}
    for index in sorted(indices, reverse=True):
        dtype = parameters[index].dtype
        filling.setdefault(dtype, []).append(index)
        filled[dtype] = filled.get(dtype, 0) + parameters[index].nbytes
        if filled[dtype] >= (_LATER_BYTES if full or parameters[index].is_cpu else _FIRST_BYTES):
            full.append(filling.pop(dtype))
            del filled[dtype]
    buckets = [GradBucket(parameters, members, wire_dtype) for members in [*full, *filling.values()]]
    if buckets and buckets[0].flat.is_cpu:
        # Gradients are freed as they reach their buckets. Until glibc has seen one larger block freed, it gives their
        # pages back to the kernel in every step, which costs a tenth of a small model's time. This touches no page.
        torch.empty(_LATER_BYTES, dtype=torch.uint8, device="cpu")
    return buckets


def _current_handle(gpu: int) -> int:
    """This runs for every gradient, and `torch.cuda.current_stream` takes microseconds to make its object."""
    return torch._C._cuda_getCurrentRawStream(gpu)  # noqa: SLF001


def _padded(parameter: torch.Tensor) -> int:
    step = max(1, _ALIGNMENT_BYTES // parameter.element_size())
    return -(-parameter.numel() // step) * step
