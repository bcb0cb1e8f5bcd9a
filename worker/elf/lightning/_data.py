"""The training data, as Lightning's counters see it: in the job's batches, as it would under DDP."""

from collections.abc import Iterator
from typing import Any

from elf._frameworks.batching import Batching
from elf._frameworks.loaders import Loading


class SharedLoader:
    """Stands for the user's `DataLoader`, which only the user's own code iterates over."""

    def __init__(self, loader: Any, loading: Loading, batching: Batching) -> None:
        self._loader, self.loading, self.batching = loader, loading, batching
        self.samples = loading.samples(batching.batch_size)
        self.is_set_up = False  # until then Lightning would read ahead in a stream, and move it on

    def __len__(self) -> int:
        if self.samples is None:
            raise TypeError("a stream has no len()")
        return self.batching.batches_in(self.samples)

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader if self.is_set_up else ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)
