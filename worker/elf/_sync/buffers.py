"""The model's buffers, which forward passes change: undone after a dropped attempt, and made equal at a commit.

BatchNorm's and InstanceNorm's running statistics end up as one process would have left them. A forward pass turns a
statistic r into (1 - momentum) r + c, so a member's change to it shrinks by that factor with each later pass, and the
members' changes, so shrunk, add up. Any other buffer is taken from the batch's first member. Non-persistent buffers are
caches, and are left alone.
"""

from typing import Any, TypeAlias

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

Values: TypeAlias = dict[int, torch.Tensor | None]  # of other buffers, by index

_STATISTICS = ("running_mean", "running_var")
_COUNTER = "num_batches_tracked"


class BatchNormStats:
    """Those of all such layers, handled as one vector. `version` is the group's: 1 leaves InstanceNorm out."""

    def __init__(self, model: nn.Module, version: int) -> None:
        kinds = (_BatchNorm, _InstanceNorm) if version > 1 else (_BatchNorm,)
        self.layers: list[Any] = [
            each for each in model.modules() if isinstance(each, kinds) and each.track_running_stats
        ]
        # InstanceNorm counts no passes, but each pass raises its running mean's version.
        self._uncounted = [index for index, layer in enumerate(self.layers) if isinstance(layer, _InstanceNorm)]
        if not self.layers:
            return
        self._buffers: list[Any] = [layer._buffers for layer in self.layers]
        statistics, _ = self._live()
        self._sizes = [len(statistic) for statistic in statistics]
        like = torch.cat(statistics)
        self._dtype = torch.promote_types(like.dtype, torch.float32)
        self._layer_of = torch.arange(len(statistics)).repeat_interleave(torch.tensor(self._sizes)).to(like.device) // 2
        self._momenta: list[float | None] = []
        # Cut up once, because at a commit the GPU is idle until this is written.
        self._staged = [torch.empty_like(vector) for vector in self._read()]
        self._pieces = (self._staged[0].split(self._sizes), self._staged[1].unbind())

    def _live(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return [each[name] for each in self._buffers for name in _STATISTICS], [e[_COUNTER] for e in self._buffers]

    def _read(self) -> tuple[torch.Tensor, torch.Tensor]:
        statistics, counters = self._live()
        return torch.cat(statistics).to(self._dtype), torch.stack(counters)

    def _write(self, values: torch.Tensor, counts: torch.Tensor) -> None:
        self._staged[0].copy_(values)
        self._staged[1].copy_(counts)
        for buffers, pieces in zip(self._live(), self._pieces, strict=True):
            torch._foreach_copy_(buffers, pieces)

    def snapshot(self) -> None:
        if self.layers:
            self._values, self._counts = self._read()
            self._versions = self._read_versions()

    def roll_back(self) -> None:
        if self.layers:
            self._write(self._values, self._counts)
            self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        return [self.layers[index].running_mean._version for index in self._uncounted]

    def fraction_of_change(self, fraction: float) -> torch.Tensor:
        """This member's term if the members' parts stand for one forward pass, of which it had `fraction`."""
        values, counts = self._read()
        return torch.cat([values - self._values, counts - self._counts]) * fraction

    def change_in_sequence(self, own: int, later: int, total: int) -> torch.Tensor:
        """This member's term if it had `own` of `total` micro-batches, and `later` follow them."""
        values, counts = self._read()
        passes = (counts - self._counts).to(self._dtype)
        each = passes / max(own, 1)
        momenta = [layer.momentum for layer in self.layers]
        for index, now, before in zip(self._uncounted, self._read_versions(), self._versions, strict=True):
            each[index], momenta[index] = (now - before) / max(own, 1), momenta[index] or 0.0
        if momenta != self._momenta:
            # A negative factor marks a layer with no momentum, which keeps a plain average.
            self._momenta, self._kept = momenta, values.new_tensor([-1 if m is None else 1 - m for m in momenta])
        averaged = (self._counts + passes) / (self._counts + each * total).clamp(min=1)
        shrinkage = torch.where(self._kept < 0, averaged, self._kept ** (each * later))
        return torch.cat([(values - self._values) * shrinkage[self._layer_of], passes])

    def apply(self, terms: torch.Tensor) -> None:
        """Takes the sum of all members' terms."""
        changes, passes = terms.split([len(self._values), len(self._counts)])
        self._write(self._values + changes, self._counts + (passes - 1e-3).ceil().long())


class OtherBuffers:
    """`version` is the group's: 1 leaves out those that are None for now."""

    def __init__(self, model: nn.Module, statistics: BatchNormStats, version: int) -> None:
        layers = set(statistics.layers)
        places = {
            f"{prefix}.{name}".lstrip("."): (module._buffers, name)
            for prefix, module in model.named_modules()
            for name, buffer in module._buffers.items()
            if name not in module._non_persistent_buffers_set
            and not (module in layers and name in (*_STATISTICS, _COUNTER))
            and (buffer is not None or version > 1)
        }
        self.names, self._places = list(places), list(places.values())
        self._before: list[torch.Tensor | None] = []

    def _live(self) -> list[torch.Tensor | None]:
        return [buffers.get(name) for buffers, name in self._places]

    def snapshot(self) -> None:
        self._before = [_copy(buffer) for buffer in self._live()]

    def roll_back(self) -> None:
        self.assign(dict(enumerate(self._before)))

    def changed(self) -> list[int]:
        return [i for i, pair in enumerate(zip(self._live(), self._before, strict=True)) if not _are_equal(*pair)]

    def copy(self, indices: list[int]) -> Values:
        live = self._live()
        return {index: _copy(live[index]) for index in indices}

    def assign(self, values: Values) -> None:
        for index, value in values.items():
            buffers, name = self._places[index]
            buffer = buffers.get(name)
            if buffer is not None and value is not None and (buffer.shape, buffer.dtype) == (value.shape, value.dtype):
                buffer.detach().copy_(value)
            else:
                buffers[name] = _copy(value)


def _copy(buffer: torch.Tensor | None) -> torch.Tensor | None:
    return None if buffer is None else buffer.detach().clone()


def _are_equal(now: torch.Tensor | None, before: torch.Tensor | None) -> bool:
    if now is None or before is None:
        return now is before
    if (now.shape, now.dtype) != (before.shape, before.dtype):
        return False
    return torch.equal(now, before) if now.layout == torch.strided else _are_equal_sparse(now, before)


def _are_equal_sparse(now: torch.Tensor, before: torch.Tensor) -> bool:
    now, before = now.to_sparse().coalesce(), before.to_sparse().coalesce()
    return torch.equal(now.indices(), before.indices()) and torch.equal(now.values(), before.values())
