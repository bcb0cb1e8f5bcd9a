"""Parameters that a forward pass writes to, as `nn.Embedding(max_norm=)` does. All members must write the same."""

import json
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from elf._base.checksums import digest
from elf._base.tensors import is_plain
from elf._base.warnings import Warnings
from elf._comm.group import Group
from elf._comm.transfer import broadcast_value
from elf_proto._errors import UsageError

_VERSION = operator.attrgetter("_version")
_ROUNDINGS = 16
_ADVICE = (
    "change it after optimizer.step() instead, where all members do the same. For max_norm, leave that unset and "
    "call weight.renorm_(2, 0, max_norm) there, under torch.no_grad()"
)


class ParameterWrites:
    """Every attempt reads the parameters' version counters.

    A write through `.data` leaves those alone, so some attempts also compare the parameters' norms: this object's
    first, and those in which a member has no part, and so would miss the write.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], names: Sequence[str], warnings: Warnings) -> None:
        self._parameters, self._names, self._warnings = parameters, names, warnings
        self._indices = [i for i, p in enumerate(parameters) if is_plain(p) and not p.is_inference()]
        self._watched = [parameters[index] for index in self._indices]
        self._written: set[int] = set()
        self._audited = False

    def snapshot(self, *, some_idle: bool) -> None:
        self._audited &= not some_idle
        self._versions = list(map(_VERSION, self._watched))
        self._norms = {} if self._audited else self._read_norms()

    def report(self) -> dict[int, int]:
        """After this member's parts: a digest of each parameter that a forward pass has ever written to."""
        if (versions := list(map(_VERSION, self._watched))) != self._versions:
            self._note([i for i, now, then in zip(self._indices, versions, self._versions, strict=True) if now != then])
        if not self._audited:
            self._audited = True
            self._note([index for index, norm in self._read_norms().items() if norm != self._norms.get(index)])
        return {index: digest([self._parameters[index]]) for index in self._written}

    def _note(self, indices: Sequence[int]) -> None:
        self._written.update(indices)
        for index in indices[:1]:
            why = "with several members or a retry, that is right only if it depends on no sample and can be done twice"
            self._warnings.once("a forward pass changes a parameter", f"{why}; {_ADVICE}", parameter=self._names[index])

    def _read_norms(self) -> dict[int, str]:
        by_type = defaultdict(list)
        for index, parameter in zip(self._indices, self._watched, strict=True):
            if parameter.is_floating_point() and parameter.element_size() > 1 and parameter.numel():
                by_type[parameter.dtype].append(index)
        norms: dict[int, str] = {}
        for dtype, indices in by_type.items():
            with torch.no_grad():
                tensors = [self._parameters[index] for index in indices]
                values = torch._foreach_norm(tensors, 2, torch.promote_types(dtype, torch.float32))
            norms |= zip(indices, map(repr, torch.stack(values).tolist()), strict=True)  # so that NaN equals NaN
        return norms

    def reconcile(self, group: Group, reports: Sequence[Mapping[str, int]], working: Sequence[int]) -> None:
        """`working` are the ranks that had a part. The others take their values, if those agree up to rounding."""
        keys = {key for report in reports for key in report}
        self._written.update(map(int, keys))
        differing = sorted(int(key) for key in keys if len({report.get(key) for report in reports}) > 1)
        if not differing:
            return
        own = {index: self._parameters[index].detach() for index in differing}
        first = broadcast_value(group, own, working[0], "the parameters that a forward pass changed")
        apart = [index for index in differing if group.rank in working and not _are_close(own[index], first[index])]
        for indices in map(json.loads, group.exchange("a verdict on those", json.dumps(apart).encode())):
            for index in indices:
                what = f"the forward pass changes the parameter {self._names[index]}, and differently on each member"
                group.raise_together(UsageError(f"{what}, so their weights would drift apart: {_ADVICE}"))
        if group.rank != working[0]:
            torch._foreach_copy_(list(own.values()), list(first.values()))


def _are_close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if not (ours.is_floating_point() or ours.is_complex()):
        return torch.equal(ours, theirs)
    tolerance = _ROUNDINGS * torch.finfo(ours.dtype).eps
    return torch.allclose(ours, theirs, rtol=0, atol=tolerance * theirs.nan_to_num().abs().max().item(), equal_nan=True)
