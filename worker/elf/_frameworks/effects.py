"""What the user's code leaves behind in a part, which is one of several and may be dropped."""

import warnings
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

import elf
from elf._frameworks.attributes import Attributes, is_plain

_FIRST_CHECKED, _CHECKED_EVERY = range(2, 5), 1000  # parts, since a check copies the attributes
_MOST_ITEMS = 1024  # more are taken for data


@contextmanager
def appends_taken_back(owner: object, ignored: Container[str] = ()) -> Iterator[list[Any]]:
    """From its lists, and the lists in its dicts. Afterwards the result has them, for `append` on every member."""
    lengths = {id(items): (items, len(items)) for _, items in _lists(owner, ignored)}
    yield (appended := [])
    for path, items in _lists(owner, ignored):
        length = lengths.get(id(items), (items, 0 if len(path) > 1 else len(items)))[1]
        if items[length:] and is_plain(items[length:]):
            appended.append([path, items[length:]])
            del items[length:]


def append(owner: object, appended: Iterable[Any], device: torch.device) -> None:
    for (name, *key), items in appended:
        target = getattr(owner, name).setdefault(*key, []) if key else getattr(owner, name)
        target.extend(tree_map_only(torch.Tensor, lambda each: each.to(device), items))


def _lists(owner: object, ignored: Container[str]) -> Iterator[tuple[list[Any], list[Any]]]:
    for name, value in vars(owner).items():
        if name not in ignored and type(value) is list:
            yield [name], value
        elif name not in ignored and isinstance(value, dict):
            yield from (([name, key], each) for key, each in value.items() if type(each) is list and is_plain(key))


class TotalsCheck:
    """A total that parts add to would have only this member's. The first part is free to set things up."""

    def __init__(self, owner: object, ignored: Container[str]) -> None:
        self._owner, self._ignored, self._parts = owner, ignored, 0

    @contextmanager
    def around_part(self) -> Iterator[None]:
        self._parts += 1
        is_due = self._parts in _FIRST_CHECKED or self._parts % _CHECKED_EVERY == 0
        before = Attributes(self._owner, None, self._passed_over()) if is_due else None
        yield
        for name in before.changed() if before else ():
            warnings.warn(
                f"{type(self._owner).__name__}.{name} changes in a forward pass, and each worker runs only some of "
                "those: append to a list, which elf joins, or count with the global step",
                stacklevel=1,
            )

    def _passed_over(self) -> set[str]:
        return {
            name
            for name, each in vars(self._owner).items()
            if name in self._ignored or (isinstance(each, list | tuple | dict | set) and len(each) > _MOST_ITEMS)
        }


class RateCheck:
    """A part may set the learning rate, but not move it on."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._earlier: tuple[int, Sequence[Any]] | None = None

    def after_part(self, batch: int) -> None:
        rates = [each for group in self._optimizer.param_groups if isinstance(each := group.get("lr"), float)]
        if self._earlier and self._earlier[0] == batch and self._earlier[1] != rates:
            raise elf.UsageError(
                "training_step changes the learning rate at each call, but runs for each part of a batch: use a "
                "scheduler, or set the rate in a hook that runs once a batch"
            )
        self._earlier = batch, rates
