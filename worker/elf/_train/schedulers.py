"""Finds schedulers that a joiner or a resume would not get as they are."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR


def has_scheduler_outside(optimizers: Sequence[Optimizer], holders: Iterable[Any]) -> bool:
    """An optimizer does not know its schedulers, so this searches the heap, which takes some milliseconds."""
    live = set()
    for referrer in gc.get_referrers(*optimizers):
        fields = referrer if type(referrer) is dict else vars(referrer) if type(referrer).__dictoffset__ else {}
        if "last_epoch" in fields and any(fields.get("optimizer") is each for each in optimizers):
            live.add(id(fields))
    return bool(live) and len(live) > _count_schedulers([holder.state_dict() for holder in holders])


def _count_schedulers(values: Any) -> int:
    if isinstance(values, Mapping):
        return ("last_epoch" in values) + _count_schedulers(list(values.values()))
    return sum(map(_count_schedulers, values)) if isinstance(values, list | tuple) else 0


def has_function_for_each_group(holders: Iterable[Any]) -> bool:
    return any(isinstance(each, LambdaLR | MultiplicativeLR) for each in holders)
