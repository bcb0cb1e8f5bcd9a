"""Sums the gradients of a model that FSDP has sharded.

FSDP sums them within the replica, a module at a time, and hands each process its shards. Those go into buckets like
whole gradients, and are summed over the counterparts while the backward pass goes on.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch

from elf._base.fsdp import Sharding
from elf._base.shards import is_sharded, local, placed_like
from elf._comm.group import Group
from elf._comm.sharded_group import Counterparts
from elf._sync.bucketed import BucketedReducer
from elf._sync.buckets import TransientBucket, divide_by_unit
from elf._sync.reducer import Gradients
from elf_proto._errors import UsageError


class ShardedReducer(BucketedReducer):
    """A `Reducer`. It leaves the control channel alone, since that spans other shards too."""

    _BUCKET = TransientBucket

    def __init__(
        self,
        sharding: Sharding,
        parameters: Sequence[torch.Tensor],
        names: Sequence[str],
        at_start: set[int],
        wire_dtype: torch.dtype | None,
    ) -> None:
        self._sharding, self._names = sharding, names
        super().__init__(parameters, at_start, keep_local=False, wire_dtype=wire_dtype)
        self._counterparts: Counterparts | None = None

    def begin(self, group: Group) -> None:
        self._sharding.require_sharded(self._parameters, self._names)
        if self._counterparts is None or self._counterparts.group is not group:
            self._counterparts = Counterparts(group)
        super().begin(cast(Group, self._counterparts))

    def backward(self, loss: torch.Tensor, *, last_part: bool, **options: Any) -> None:
        if (inputs := options.get("inputs")) is not None:
            options["inputs"] = inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
            if any(map(is_sharded, inputs)):
                raise UsageError(
                    "inputs= has sharded parameters, which would get no gradient, since FSDP computes with whole "
                    "copies: leave it out, and detach or freeze what is not to be trained"
                )
        super().backward(loss * self._sharding.gradient_divisor(), last_part=last_part, **options)

    def pass_over(self, loss: torch.Tensor, *, last_part: bool, **options: Any) -> None:
        with self._sharding.gradients_zeroed():
            self.backward(loss, last_part=last_part, **options)

    def _on_gradient(self, index: int, parameter: torch.Tensor) -> None:
        """FSDP calls this when it has summed a gradient, and autograd only for one that has bypassed FSDP."""
        if self._sharding.size > 1 and getattr(torch._C._current_autograd_node(), "variable", None) is parameter:
            raise UsageError(
                f"the loss uses the shards of {self._names[index]} outside its module's forward pass, so that FSDP "
                "does not sum that gradient: use weight_decay, or add a penalty's gradient after the inner loop"
            )
        super()._on_gradient(index, parameter)

    def finish_reduce(self, reports: Sequence[Sequence[Any]]) -> Gradients:
        assert self._counterparts
        return super().finish_reduce([reports[rank] for rank in self._counterparts.ranks])

    def end(self, sums: Gradients, factor: float = 1.0) -> None:
        self._sharding.reshard()
        if factor != 1 and sums:
            torch._foreach_mul_(list(map(local, sums.values())), factor)
        super().end({index: placed_like(self._parameters[index], each) for index, each in sums.items()})

    def _divide(self, indices: set[int]) -> list[list[int]]:
        places, units = self._sharding.backward_order(), defaultdict(list)
        for index in sorted(indices):
            units[places.get(self._parameters[index], math.inf)].append(index)
        return divide_by_unit(self._parameters, [units[place] for place in sorted(units)])

    def _buckets_for_channel(self) -> list[int]:
        return []

    def _writable(self, gradient: torch.Tensor) -> torch.Tensor:
        """A module's shards are views of one block, and do not overlap."""
        return gradient

    def _sum_dense(self, group: Group, index: int) -> torch.Tensor:
        total = self._loose.pop(index) if index in self._loose else torch.zeros_like(local(self._parameters[index]))
        group.wait([group.start_allreduce(total)])
        return total
