"""Collects a step's gradients and sums them over the members, while the backward pass is still running.

Each gradient is taken off its parameter as soon as autograd has made it, and goes into a bucket. Buckets are sent in
one fixed order, so members whose graphs differ still agree. A bucket goes early once its parameters have had as many
gradients in the last part as they ever have. Whatever fits no bucket is "loose", and is summed in a second round:
a sparse gradient, one of a parameter that was frozen at the start, or one that came after its bucket had gone.
"""

import functools
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from elf._base.shards import local
from elf._base.tensors import is_plain
from elf._comm.arrays import fits_control_channel
from elf._comm.collectives import allgather_v
from elf._comm.group import Group
from elf._comm.reductions import allreduce
from elf._sync.buckets import GradBucket, divide, make_buckets
from elf._sync.reducer import Gradients, accumulate
from elf_proto._errors import CollectiveError, UsageError

_FILLING = 3  # buckets whose gradients may be waiting to be copied in, which takes their size in memory


def dense_trainable(model: nn.Module, parameters: Sequence[torch.Tensor]) -> set[int]:
    """Those that can be expected to get a gradient that fits a bucket."""
    embeddings = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    sparse = {embedding.weight for embedding in embeddings if embedding.sparse}
    return {
        index for index, each in enumerate(parameters) if each.requires_grad and each.numel() and each not in sparse
    }


class BucketedReducer:
    """A `Reducer` of whole parameters. With `keep_local`, no gradient goes into a bucket: see `take_local`.

    Each generation begins with buckets for those in `at_start`, which must then be the same on all members.
    """

    _BUCKET = GradBucket

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        at_start: set[int],
        *,
        keep_local: bool,
        wire_dtype: torch.dtype | None = None,
    ) -> None:
        self._parameters, self._keep_local, self._wire_dtype = parameters, keep_local, wire_dtype
        self._at_start = at_start
        self._hooks: dict[int, torch.utils.hooks.RemovableHandle] = {}
        self._unhooked = set(range(len(parameters)))
        self._group: Group | None = None
        self._bucketed: set[int] = set()
        self._buckets: list[GradBucket] = []
        self._numbers: dict[int, int] = {}  # of each parameter's bucket
        self._on_channel: list[int] = []  # the buckets that the control channel sums faster than gloo would
        self._references: list[tuple[int, ...]] = []  # each bucket's, while only this object holds it
        self._works: list[Any] = []
        self._open = False  # from the start of an attempt until it is committed or dropped
        self._in_backward = False
        self._expected = [0] * len(parameters)
        self._reset()

    def _reset(self) -> None:
        self._loose: Gradients = {}
        self._loose_storages: set[int] = set()
        self._filling: deque[GradBucket] = deque()
        self._arrived = [0] * len(self._parameters)
        self._awaited = [sum(map(self._expected.__getitem__, bucket.indices)) for bucket in self._buckets]
        for bucket in self._buckets:
            bucket.clear()
        self.sent = 0
        self._last_part = self._is_held = False

    def set_parameters(self, parameters: Sequence[torch.Tensor]) -> None:
        self.close()
        self._parameters, self._hooks, self._unhooked = parameters, {}, set(range(len(parameters)))
        self._expected += [0] * (len(parameters) - len(self._expected))
        bucketed, self._bucketed = self._bucketed, set()
        self._lay_out(bucketed & self._unhooked)  # without any that are gone

    def begin(self, group: Group) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        if group is not self._group:
            # Joiners know nothing of what the others have learned, so all go back to what they have in common.
            self._group = group
            self._lay_out(set() if self._keep_local or group.size == 1 else set(self._at_start))
        for number, bucket in enumerate(self._buckets):
            if bucket.references() != self._references[number]:  # the user has kept or rebound a `.grad`
                self._buckets[number] = self._BUCKET(self._parameters, bucket.indices, self._wire_dtype)
                self._references[number] = self._buckets[number].references()
        self._reset()
        self._open = True

    def _lay_out(self, indices: set[int]) -> None:
        # A collective that was abandoned may still write to its bucket.
        if indices != self._bucketed or self._works:
            self._bucketed, self._buckets, self._works = indices, [], []  # free before allocating
            self._buckets = make_buckets(self._parameters, self._divide(indices), self._wire_dtype, self._BUCKET)
            self._references = [bucket.references() for bucket in self._buckets]
        self._numbers = {index: number for number, bucket in enumerate(self._buckets) for index in bucket.indices}
        self._on_channel = self._buckets_for_channel()
        for index in [index for index in self._unhooked if self._parameters[index].requires_grad]:
            hook = functools.partial(self._on_gradient, index)
            self._hooks[index] = self._parameters[index].register_post_accumulate_grad_hook(hook)
            self._unhooked.remove(index)

    def _divide(self, indices: set[int]) -> list[list[int]]:
        return divide(self._parameters, indices)

    def _buckets_for_channel(self) -> list[int]:
        size = self._group.size if self._group else 1
        small = [number for number, each in enumerate(self._buckets) if fits_control_channel(each.flat, size)]
        return small or ([0] if self._has_nothing_to_overlap() else [])

    def _has_nothing_to_overlap(self) -> bool:
        """A lone bucket is complete only when the backward pass is over."""
        if len(self._buckets) != 1 or self._wire_dtype or not self._group:
            return False
        return self._buckets[0].flat.is_cpu and self._group.version > 1

    def backward(self, loss: torch.Tensor, *, last_part: bool, **options: Any) -> None:
        self._in_backward, self._last_part = True, last_part
        try:
            loss.backward(**options)
            for index in self._unhooked:
                if self._parameters[index].grad is not None:
                    self._on_gradient(index, self._parameters[index])
            while self._filling:  # now, since a CUDA graph makes its next gradients in the same memory
                self._filling.popleft().flush()
        finally:
            self._in_backward = False

    def pass_over(self, loss: torch.Tensor, *, last_part: bool, **options: Any) -> None:
        """No other process needs its backward pass."""

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        if not self._in_backward:
            if self._open:
                raise UsageError(
                    "inside the inner loop, call step.backward(loss) and not loss.backward(); in a Trainer of "
                    "Transformers, self.accelerator.backward(loss)"
                )
            return
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        gradient, number = local(gradient), self._numbers.get(index, -1)
        if number < self.sent or gradient.is_sparse:
            self._keep_loose(index, gradient)
        else:
            if (bucket := self._buckets[number]) not in self._filling:
                self._begin_filling(bucket)
            bucket.add(index, gradient)
        if self._last_part and number >= 0:
            self._arrived[index] += 1
            if self._arrived[index] > self._expected[index]:
                self._expected[index] += 1
            else:
                self._awaited[number] -= 1
                if not self._awaited[number]:
                    self._send_ready()

    def _keep_loose(self, index: int, gradient: torch.Tensor) -> None:
        total = self._loose.get(index)
        if total is None or total.is_sparse:
            gradient = self._writable(gradient)
        self._loose[index] = gradient if total is None else accumulate(total, gradient)

    def _writable(self, gradient: torch.Tensor) -> torch.Tensor:
        """Autograd may give two parameters views of one gradient, or zeros that have no memory."""
        values = gradient._values() if gradient.is_sparse else gradient  # noqa: SLF001
        if not is_plain(values):
            return gradient
        storage = values.untyped_storage()._cdata
        if storage in self._loose_storages or values._is_zerotensor():  # noqa: SLF001
            return gradient.clone()
        self._loose_storages.add(storage)
        return gradient

    def _begin_filling(self, bucket: GradBucket) -> None:
        if len(self._filling) == _FILLING:
            self._filling.popleft().flush()
        self._filling.append(bucket)

    def hold(self, *, held: bool) -> None:
        self._is_held = held

    def catch_up(self, sent: int) -> None:
        while self.sent < sent:
            self._send_next()

    def _send_ready(self) -> None:
        with suppress(CollectiveError):  # the attempt is lost, which shows once the user's code has returned
            while not self._is_held and self.sent < len(self._buckets) and not self._awaited[self.sent]:
                self._send_next()

    def _send_next(self) -> None:
        assert self._group
        bucket = self._buckets[self.sent]
        bucket.complete()
        if self.sent not in self._on_channel:
            self._works.append(self._group.start_allreduce(bucket.pack()))
        self.sent += 1

    def start_reduce(self) -> list[Any]:
        self.catch_up(len(self._buckets))
        unfilled = [index for bucket in self._buckets for index in bucket.unfilled]
        loose = [[index, g.sparse_dim() if g.is_sparse else 0] for index, g in self._loose.items()]
        return [unfilled, loose, self._buckets[0].flat.numpy().data.hex()] if self._fits_report() else [unfilled, loose]

    def _fits_report(self) -> bool:
        """All of a tiny model's gradients go with the report, which saves an exchange."""
        assert self._group
        if len(self._buckets) != 1 or not self._on_channel or self._group.version == 1:
            return False
        flat = self._buckets[0].flat
        return fits_control_channel(flat, self._group.size) and flat.dtype in (torch.float32, torch.float64)

    def _sum_on_channel(self, group: Group, copies: Sequence[Sequence[str]]) -> None:
        """`copies` has the bucket from each member's report, if it went with that."""
        if all(copies) and len({len(text) for (text,) in copies}) == 1:
            own = self._buckets[0].flat.numpy()
            rows = np.frombuffer(bytes.fromhex("".join([text for (text,) in copies])), own.dtype)
            with np.errstate(all="ignore"):
                np.add.reduce(rows.reshape(group.size, *own.shape), out=own)
            return
        for number in self._on_channel:
            if fits_control_channel(flat := self._buckets[number].flat, group.size):
                allreduce(group, flat, "sum")
            else:
                group.sum_on_channel(flat)

    def finish_reduce(self, reports: Sequence[Sequence[Any]]) -> Gradients:
        group = self._group
        assert group
        if group.size == 1:
            return self._loose
        self._sum_on_channel(group, [report[2:] for report in reports])
        group.wait(self._works)
        self._works = []
        sums: Gradients = {}
        for number, bucket in enumerate(self._buckets):
            if self._wire_dtype and number not in self._on_channel:
                bucket.unpack()
            sums |= bucket.views
        for index in set(reports[0][0]).intersection(*(report[0] for report in reports[1:])):
            del sums[index]  # it had a gradient on no member
        sparse_dims: dict[int, int] = {}  # 0 if it is dense on any member
        for _, loose, *_ in reports:
            for index, dims in loose:
                sparse_dims[index] = min(dims, sparse_dims.get(index, dims))
        for index, dims in sorted(sparse_dims.items()):
            total = self._sum_sparse(group, index, dims) if dims else self._sum_dense(group, index)
            sums[index] = sums[index].add_(total) if index in sums else total
        if sparse_dims:
            # Next time the dense ones have a bucket, and the sparse ones waste none.
            self._lay_out((self._bucketed | set(sparse_dims)) - {i for i in sparse_dims if sums[i].is_sparse})
        return sums

    def _sum_dense(self, group: Group, index: int) -> torch.Tensor:
        total = torch.zeros_like(self._parameters[index])
        if index in self._loose:
            total += self._loose.pop(index)
        allreduce(group, total, "sum")
        return total

    def _sum_sparse(self, group: Group, index: int, dims: int) -> torch.Tensor:
        parameter = self._parameters[index]
        places = torch.empty((0, dims), dtype=torch.int64, device=parameter.device)
        values = parameter.new_empty((0, *parameter.shape[dims:]))
        if index in self._loose:
            own = self._loose.pop(index).coalesce()
            places, values = own.indices().T, own.values()
        gathered: list[Any] = [allgather_v(group, each, None, "broadcast")[0] for each in (places, values)]
        return torch.sparse_coo_tensor(gathered[0].T.contiguous(), gathered[1], parameter.shape, check_invariants=False)

    def take_local(self) -> Gradients:
        loose, self._loose, self._loose_storages = self._loose, {}, set()
        return loose

    def end(self, sums: Gradients, factor: float = 1.0) -> None:
        self._open, self._loose = False, {}
        if factor != 1 and sums:
            torch._foreach_mul_(list(sums.values()), factor)
        for index, gradient in sums.items():
            self._parameters[index].grad = gradient

    def close(self) -> None:
        self._open = False
        for hook in self._hooks.values():
            hook.remove()
