"""A `DTensor` as this process's shard and how that is cut. Its module is slow to import, so that waits for one."""

from typing import Any, NamedTuple

import torch

from elf_proto._errors import UsageError


class Layout(NamedTuple):
    """Of a tensor over the processes of a replica."""

    dim: int | None  # None if each has all of it
    shape: list[int]  # of the whole

    def span(self, rank: int, size: int) -> range:
        """That rank's places along `dim`. As with `torch.chunk`, the last ranks may have fewer or none."""
        assert self.dim is not None
        each = -(-self.shape[self.dim] // size)
        return range(self.shape[self.dim])[rank * each : (rank + 1) * each]

    def local_shape(self, rank: int, size: int) -> list[int]:
        return [len(self.span(rank, size)) if dim == self.dim else each for dim, each in enumerate(self.shape)]


def is_sharded(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Any other tensor is its own shard."""
    return getattr(tensor, "_local_tensor", tensor)


def layout_of(tensor: Any, name: str) -> Layout:
    placement, *others = tensor.placements
    if others or placement.is_partial():
        raise UsageError(f"{name} is placed as {tensor.placements}, which elf cannot send or save: use full_tensor()")
    return Layout(placement.dim % tensor.dim() if placement.is_shard() else None, list(tensor.shape))


def as_dtensor(shard: torch.Tensor, layout: Layout, mesh: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    whole, placement = (
        torch.empty(layout.shape, device="meta"),
        Replicate() if layout.dim is None else Shard(layout.dim),
    )
    return DTensor.from_local(shard, mesh, [placement], shape=whole.shape, stride=whole.stride())


def placed_like(parameter: Any, shard: torch.Tensor) -> torch.Tensor:
    """This runs for every gradient, and `from_local` takes ten times as long."""
    if is_sharded(shard) or not is_sharded(parameter):
        return shard
    placed: torch.Tensor = type(parameter)(shard, parameter._spec, requires_grad=False)  # noqa: SLF001
    return placed
