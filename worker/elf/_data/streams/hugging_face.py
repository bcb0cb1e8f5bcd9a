"""Makes a stream of an `IterableDataset` of Hugging Face's `datasets`, which elf itself never imports.

What was done to such a dataset shows only in its private chain of iterables. A link that is not known here is safe: the
dataset is then read whole, in one lane.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from unittest import mock

from elf._data.streams.stream import DEFAULT_LANES, StreamSpec
from elf_proto._errors import UsageError

# Those that give the same examples when each file is read by itself.
_BY_FILE = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
}
_MIXTURE = "CyclingMultiSourcesExamplesIterable"
_SHUFFLE_BUFFER = "BufferShuffledExamplesIterable"


def is_iterable_dataset(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def spec(dataset: Any, window: int, *, shuffle: bool) -> StreamSpec:
    by_file = all(type(link).__name__ in _BY_FILE and not getattr(link, "with_indices", 0) for link in _links(dataset))
    shards = _Shards(dataset, max(1, dataset.num_shards) if shuffle and by_file else 1)
    lanes, is_plain = min(shards.count, DEFAULT_LANES), not _has_shuffle_buffer(dataset)
    return StreamSpec(
        shards.count, shards.open, shards.name, lanes, window, can_seek=is_plain, has_fixed_lengths=is_plain
    )


def for_one_pass(dataset: Any) -> Any:
    """An object of its own, since a position that is loaded stays. Without `state_dict` where that loses examples."""
    _refuse_split(dataset)
    own = dataset.shard(1, 0)
    own.set_epoch(dataset.epoch)
    return (each for each in own) if _has_shuffle_buffer(own) else own


def maps_in_batches(dataset: Any) -> bool:
    """If so, a seek maps the current batch again."""
    return any(getattr(link, "batched", False) for link in _links(dataset))


def maps_on_threads(dataset: Any) -> bool:
    mixtures = [link for link in _links(dataset) if type(link).__name__.endswith(_MIXTURE)]
    return any(hasattr(link, "function") for mixture in mixtures for link in _links_from(mixture))


def closing_at_once() -> AbstractContextManager[Any]:
    """A mixture of Parquet files sleeps for five seconds as it is closed, in case the process is about to exit."""
    config = sys.modules.get("datasets.config")
    return mock.patch.object(config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, create=True) if config else nullcontext()


class _Shards:
    def __init__(self, dataset: Any, count: int) -> None:
        _refuse_split(dataset)
        self._dataset, self.count = dataset, count

    def open(self, shard: int, epoch: int) -> Any:
        own = self._dataset.shard(self.count, shard)
        if _has_shuffle_buffer(own):
            own.set_epoch(epoch)
        return own

    def name(self, shard: int, opened: Any) -> str:
        name = f"shard {shard} of the dataset" if self.count > 1 else "the dataset"
        with suppress(Exception):  # the error that this is for must get through
            dataset = opened if is_iterable_dataset(opened) else self.open(shard, 0)
            if files := [file for link in _links(dataset) for file in _open_files(link)]:
                return f"{name} (in {' or '.join(map(repr, dict.fromkeys(files)))})"
        return name


def _refuse_split(dataset: Any) -> None:
    if (split := dataset._distributed) and split.world_size > 1:  # noqa: SLF001
        raise UsageError(
            "leave split_dataset_by_node out, and pass the whole dataset: elf divides it among the workers"
        )


def _has_shuffle_buffer(dataset: Any) -> bool:
    return any(type(link).__name__ == _SHUFFLE_BUFFER for link in _links(dataset))


def _links(dataset: Any) -> Iterator[Any]:
    return _links_from(dataset._ex_iterable)  # noqa: SLF001


def _links_from(first: Any) -> Iterator[Any]:
    links = [first]
    while links:
        yield (link := links.pop())
        links += [link.ex_iterable] if hasattr(link, "ex_iterable") else getattr(link, "ex_iterables", [])


def _open_files(link: Any) -> list[str]:
    """Nothing unless it is a source."""
    state = link._state_dict or {"shard_idx": 0}  # noqa: SLF001
    if not hasattr(link, "kwargs") or (number := state["shard_idx"]) >= link.num_shards:
        return []
    lists = [
        each for each in link.shard_data_sources(link.num_shards, number).kwargs.values() if isinstance(each, list)
    ]
    return [str(item) for items in lists for item in items if isinstance(item, str | os.PathLike)]
