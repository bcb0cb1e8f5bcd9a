"""Turns a `DataLoader` into arguments for `steps` and `evaluate`."""

import numbers
from collections.abc import Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, IterableDataset, SequentialSampler, Subset

import elf
from elf._frameworks.member import replaced
from elf._frameworks.samplers import Orders

_MOST_WRAPPED = 4  # of a ConcatDataset's, since they are looked at in every step
_OPTIONS = "collate_fn", "num_workers", "pin_memory", "worker_init_fn", "prefetch_factor", "multiprocessing_context"


class Loading:
    def __init__(self, loader: object, seed: int) -> None:
        if not isinstance(loader, DataLoader):
            raise elf.UsageError(
                f"the training data must come from one DataLoader, not a {type(loader).__name__}: elf has to load any "
                "part of a batch again. Combine several datasets into one"
            )
        if type(batches := loader.batch_sampler) is not BatchSampler:
            raise elf.UsageError(
                "a batch_sampler, or batch_size=None, makes batches that cannot be shared out: give the DataLoader "
                "a sampler and a batch_size, or use elf.Trainer with batches="
            )
        self.dataset, self.part_size, self.drop_last = loader.dataset, batches.batch_size, batches.drop_last
        self.is_stream = isinstance(self.dataset, IterableDataset | elf.Stream)
        self.options: dict[str, Any] = {name: getattr(loader, name) for name in _OPTIONS}
        self.options["timeout"] = loader.timeout or None
        self._sampler: Any = batches.sampler
        self._seed, self.order = seed, Orders(self._sampler, self.dataset, seed).of_epoch
        if getattr(self._sampler, "num_replicas", 1) != 1:
            raise elf.UsageError(
                f"a {type(self._sampler).__name__} assumes fixed ranks: leave it out, since elf splits"
            )

    @property
    def is_sequential(self) -> bool:
        return type(self._sampler) is SequentialSampler

    def samples(self, batch_size: int) -> int | None:
        """In an epoch, if that is known."""
        if not isinstance(sized := self.dataset if self.is_stream else self._sampler, Sized):
            return None if self.is_stream else self._kept(len(self.order(0)), batch_size)
        return self._kept(len(sized), batch_size)

    def _kept(self, samples: int, batch_size: int) -> int:
        return samples - samples % batch_size if self.drop_last else samples

    def for_steps(self, batch_size: int, most: int | None = None) -> dict[str, Any]:
        """An epoch ends after the `most` samples, if it has more."""
        arguments = self.options | {"micro_batch_size": self.part_size, "seed": self._seed, "shuffle": False}
        if self.is_stream:
            return arguments | {"drop_last": self.drop_last, "shuffle": isinstance(self.dataset, elf.Stream)}
        if self.is_sequential and not self.drop_last and most is None:
            return arguments

        def order(epoch: int, _generator: torch.Generator) -> list[int]:
            indices = self.order(epoch, most)
            return indices[: self._kept(len(indices), batch_size)]

        return arguments | {"order": order}

    @contextmanager
    def left_unchanged(self) -> Iterator[None]:
        """Around hooks. Data is loaded ahead, in other processes and by joiners, none of which would see a change."""
        owners = [*_with_wrapped(self.dataset), self._sampler, self.options["collate_fn"]]
        owners = [each for each in owners if hasattr(each, "__dict__")]
        with ExitStack() as stack:
            for each in (self._sampler, self.dataset if self.is_stream else None):
                if hasattr(each, "set_epoch"):
                    stack.enter_context(replaced(each, set_epoch=lambda _: None))  # elf calls it
            before = [_marks(each) for each in owners]
            yield
            for owner, marks in zip(owners, before, strict=True):
                # None stands for what is opened at its first use.
                if names := [n for n, mark in _marks(owner).items() if marks.get(n, "") not in (None, mark)]:
                    raise elf.UsageError(
                        f"a hook has changed {type(owner).__name__}.{names[0]}, but a batch must follow from its step "
                        "alone: give the sampler a set_epoch, or change the batch once it is loaded, in compute_loss "
                        "or on_after_batch_transfer"
                    )


def _with_wrapped(dataset: Any) -> Iterator[Any]:
    yield dataset
    if isinstance(dataset, Subset | ConcatDataset):
        for each in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets[:_MOST_WRAPPED]:
            yield from _with_wrapped(each)


def _marks(owner: object) -> dict[str, Any]:
    def mark(value: Any) -> Any:
        if value is None or isinstance(value, numbers.Number | str):
            return None if value is None else repr(value)
        return id(value), value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0

    return {name: mark(value) for name, value in vars(owner).items()}
