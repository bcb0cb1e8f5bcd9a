"""An evaluation: micro-batches shared out among the members, and their results joined in dataset order."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from elf._base import codec
from elf._base.seeding import derive_seed, seed_generators
from elf._comm.group import Group
from elf._data.loader import Loader, Request
from elf._data.shares import even_share, siblings
from elf._train import scalars
from elf_proto._errors import UsageError


class Results:
    """Of each micro-batch. They are kept through a failure, so that a retry computes only what the lost member had."""

    def __init__(self, fn: Callable[[Any], Any], seed: int, device: torch.device) -> None:
        self._fn, self._seed, self._device = fn, seed, device
        self._results: dict[int, dict[str, Any]] = {}

    def __contains__(self, number: int) -> bool:
        return number in self._results

    def clear(self) -> None:
        self._results.clear()

    def compute(self, number: int, batch: Any, *, is_filler: bool = False) -> None:
        seed_generators(derive_seed(self._seed, "forward", number), self._device)
        result = self._fn(batch)
        if is_filler:
            return
        if not isinstance(result, Mapping):
            raise UsageError(f"fn must return a dict of sums or lists, not a {type(result).__name__}")
        self._results[number] = {name: _term(name, value) for name, value in result.items()}

    def share(self, group: Group, call: str, numbers: Iterable[int]) -> None:
        """Every member gets those that each has of its `numbers`."""
        name, results = "the evaluation's result", {n: self._results[n] for n in numbers if n in self._results}
        try:
            own = codec.dumps(scalars.pack(results) if group.version > 1 else results, name)
        except (UsageError, RecursionError):
            own = codec.dumps(results, name)  # whose error says where in the user's own value the fault is
        for message in group.exchange(call, own):
            received = codec.loads(message, self._device)
            self._results |= received if isinstance(received, dict) else scalars.unpack(*received)

    def totals(self) -> dict[str, Any]:
        totals: dict[str, Any] = {}
        for number in sorted(self._results):
            for name, value in self._results[number].items():
                total = totals.setdefault(name, [] if isinstance(value, list) else 0)
                if isinstance(total, list) != isinstance(value, list):
                    raise UsageError(f"{name!r} is a list for some micro-batches and a sum for others")
                if isinstance(total, list):
                    total += value
                elif isinstance(total, numbers.Number) or total.shape == np.shape(value):
                    totals[name] = total + value
                else:
                    raise UsageError(
                        f"{name!r} is summed, but its shape differs between micro-batches: "
                        "for a value of each sample, return a list, with tensor.tolist()"
                    )
        return totals


class IndexedEvaluation:
    def __init__(self, loader: Loader, length: int, size: int, seed: int, results: Results) -> None:
        self._loader, self._length, self._size, self._seed, self._results = loader, length, size, seed, results
        self._numbers = range(-(-length // size))

    def run(self, group: Group, progress: Callable[[], None]) -> None:
        call = f"trainer.evaluate() of {self._length} samples in micro-batches of {self._size}"
        self._results.share(group, call, self._numbers)
        missing = self._missing()
        share = even_share(len(missing), group.rank, group.size)
        own = missing[share.start : share.stop]
        passes = len(even_share(len(missing), siblings(group.rank, group.replica_size)[0], group.size))
        self._compute(own, missing[:1] * (passes - len(own)), lambda: group.error is not None, progress)
        self._results.share(group, "the results of an evaluation", own)

    def start_over(self) -> None:
        self._results.clear()

    def run_alone(self, progress: Callable[[], None]) -> None:
        self._compute(self._missing(), [], lambda: False, progress)

    def _missing(self) -> list[int]:
        return [number for number in self._numbers if number not in self._results]

    def _compute(
        self, own: list[int], fillers: list[int], lost: Callable[[], bool], progress: Callable[[], None]
    ) -> None:
        numbers = own + fillers
        for place, number in enumerate(numbers):
            if lost():
                return
            progress()
            following = itertools.islice(numbers, place + 1, None)
            batch = self._loader.load(self._request(number), map(self._request, following))
            self._results.compute(number, batch, is_filler=place >= len(own))

    def _request(self, number: int) -> Request:
        indices = range(number * self._size, min((number + 1) * self._size, self._length))
        return Request(derive_seed(self._seed, "load", number), list(indices))


def _term(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.ndim == 0:
        return value.item()
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, torch.Tensor | np.ndarray | numbers.Number):
        return value
    raise UsageError(f"fn must return sums or lists, but {name!r} is a {type(value).__name__}")


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its own mode back, so that a frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training
