"""Loads parts of batches: in this process, or ahead of time in DataLoader processes that last as long as it does."""

import copy
import dataclasses
import functools
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from elf._base import forks
from elf._base.seeding import seed_generators
from elf._data.loader_process import prepare_process
from elf_proto._errors import UsageError

_REFUSED = {
    "sampler": "pass order=lambda epoch, generator: indices",
    "batch_sampler": "pass batches=lambda epoch, generator: lists of indices",
    "generator": "pass seed",
    "in_order": "parts always come in order",
    "batch_size": "pass micro_batch_size",
    "shuffle": "an evaluation goes in dataset order",
    "drop_last": "an evaluation counts every sample",
}


class Request(NamedTuple):
    seed: int
    indices: list[int]


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise UsageError("pass the dataset itself, with the DataLoader's options as keywords, not a DataLoader")
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise UsageError(
            f"a {type(dataset).__name__} cannot be read again after a failure: pass a map-style dataset, with __len__ "
            "and __getitem__, an IterableDataset or an elf.Stream"
        )
    return len(dataset)


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & _REFUSED.keys():
        raise UsageError(f"{name} is not supported: {_REFUSED[name]}")
    return given


class Loader:
    def __init__(self, dataset: Any, device: torch.device, options: Mapping[str, Any]) -> None:
        options = given_options(options)
        options.pop("persistent_workers", None)
        self._parts = _Parts(dataset, options.pop("collate_fn", default_collate))
        self._device = device
        self._requested: deque[Request | None] = deque()
        self._upcoming: Iterator[Request] = iter(())
        self._ahead: tuple[Request, Any] | None = None
        self._iterator: Iterator[Any] | None = None
        if not options:
            return
        prepare = functools.partial(prepare_process, options.pop("worker_init_fn", None))
        options["pin_memory"] = options.get("pin_memory", False) and device.type == "cuda"
        try:
            loader = DataLoader(
                self._parts,
                batch_size=None,
                sampler=self._requests(),
                collate_fn=_unchanged,
                worker_init_fn=prepare,
                generator=torch.Generator(),
                **options,
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"the loader's options are wrong: {error}") from None
        self._iterator = iter(loader) if loader.num_workers or loader.pin_memory else None
        forks.in_child(self._disown)

    def load(self, request: Request, following: Iterator[Request]) -> Any:
        """The part, on the device. `following` is what will be asked for next if nothing changes."""
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] == request:
            part = ahead[1]
        elif self._iterator is None:
            part = self._parts.fetch(request)
        else:
            part = self._take(self._iterator, request, following)
        if isinstance(part, _Failed):
            part.error.reraise()
        return to_device(part, self._device)

    def preload(self, request: Request) -> None:
        """Uses time that this process would spend waiting."""
        if self._iterator is None:
            part = self._parts[request]
            # A failure is left to happen again when the part is due, with its own traceback.
            self._ahead = None if isinstance(part, _Failed) else (request, part)

    def close(self) -> None:
        self._iterator = None  # its destructor ends the processes

    def _disown(self) -> None:
        forks.never_destroy(self._iterator)

    def _take(self, iterator: Iterator[Any], request: Request, following: Iterator[Request]) -> Any:
        if request not in self._requested:
            self._upcoming = itertools.chain([request], following)
        while True:
            part = next(iterator)
            if self._requested.popleft() == request:  # else it was fetched for a share that has since changed
                return part

    def _requests(self) -> Iterator[Request | None]:
        while True:
            self._requested.append(next(self._upcoming, None))
            yield self._requested[-1]


@dataclasses.dataclass
class _Failed:
    """An exception as data, since the part may turn out not to be needed."""

    error: ExceptionWrapper


class _Parts(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    def __getitem__(self, request: Request | None) -> Any:
        try:
            return request and self.fetch(request)
        except Exception:
            return _Failed(ExceptionWrapper(where="while loading data"))

    def fetch(self, request: Request) -> Any:
        dataset = self.dataset
        if type(dataset) is TensorDataset and self._collate is default_collate:
            indices = torch.from_numpy(np.array(request.indices, np.int64))  # several times faster than torch.tensor
            return [tensor.index_select(0, indices.to(tensor.device)) for tensor in dataset.tensors]
        seed_generators(request.seed)
        if getattr(dataset, "__getitems__", None):
            return self._collate(dataset.__getitems__(request.indices))
        return self._collate([dataset[index] for index in request.indices])


def _unchanged(part: Any) -> Any:
    return part


def to_device(part: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return part
    return tree_map(functools.partial(_move_leaf, device=device), part, is_leaf=_is_leaf)


def _is_leaf(value: Any) -> bool:
    # pytree would make a tuple of a Size, and drop an OrderedDict's attributes.
    return _moves_itself(value) or isinstance(value, torch.Size | OrderedDict)


def _moves_itself(value: Any) -> bool:
    return callable(getattr(value, "to", None))


def _move_leaf(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.to(device, non_blocking=True)
    if _moves_itself(leaf):
        return leaf.to(device)
    # The user's own container types, which pytree takes for leaves unless they are registered.
    if isinstance(leaf, Mapping):
        moved = copy.copy(leaf) if isinstance(leaf, MutableMapping) else {}
        moved.update(to_device(dict(leaf), device))
        return moved
    if isinstance(leaf, list | tuple):
        return type(leaf)(to_device(list(leaf), device))
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf) if field.init}
        return dataclasses.replace(leaf, **to_device(fields, device))
    return leaf
