"""Tells the kinds of dataset apart, and makes a stream of torch's `IterableDataset`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import IterableDataset

from elf._data.streams import hugging_face
from elf._data.streams.shard import has_state
from elf._data.streams.stream import DEFAULT_WINDOW, Stream, StreamSpec, spec_of
from elf_proto._errors import UsageError

_UNSHUFFLED_WINDOW = 250  # smaller, since it then only holds memory


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, Stream | IterableDataset) or hugging_face.is_iterable_dataset(dataset)


def keeps_position(dataset: Any) -> bool:
    """In itself, so that it cannot be read at two places at once."""
    is_torchs = isinstance(dataset, IterableDataset) and not hugging_face.is_iterable_dataset(dataset)
    return is_torchs and (has_state(dataset) or isinstance(dataset, Iterator))


@contextmanager
def as_stream(dataset: Any, *, shuffle: bool) -> Iterator[StreamSpec]:
    """Afterwards a dataset that keeps its position is back where it was."""
    window = DEFAULT_WINDOW if shuffle else _UNSHUFFLED_WINDOW
    if isinstance(dataset, Stream):
        yield spec_of(dataset)
    elif hugging_face.is_iterable_dataset(dataset):
        yield hugging_face.spec(dataset, window, shuffle=shuffle)
    else:
        shard = _WholeDataset(dataset)
        try:
            yield StreamSpec(1, shard.open, shard.name, window=window, can_seek=has_state(dataset))
        finally:
            shard.rewind()


class _WholeDataset:
    def __init__(self, dataset: Any) -> None:
        for attribute in ("world_size", "num_replicas"):
            if isinstance(count := getattr(dataset, attribute, None), int) and count > 1:
                raise UsageError(
                    f"the dataset's {attribute} is {count}, so it would yield only one rank's share: set that to 1 and "
                    "its rank to 0, or pass its shards to elf.Stream. elf divides the data among the workers"
                )
        self._dataset = dataset
        self._start = copy.deepcopy(dataset.state_dict()) if has_state(dataset) else None

    def open(self, _shard: int, epoch: int) -> Any:
        self.rewind()
        if set_epoch := getattr(self._dataset, "set_epoch", None):
            set_epoch(epoch)
        return self._dataset

    def rewind(self) -> None:
        if self._start is not None:
            self._dataset.load_state_dict(copy.deepcopy(self._start))

    def name(self, _shard: int, _opened: Any) -> str:
        return f"the {type(self._dataset).__name__}"
