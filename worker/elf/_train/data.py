"""Opens what the user passes as a dataset, for `steps` or `evaluate`: by index, or as a stream."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from elf._data.indexed import IndexedSource
from elf._data.loader import Loader, length_of
from elf._data.orders import Batches, Order
from elf._data.plan import StepPlan
from elf._data.schedule import BatchSchedule
from elf._data.source import BatchSource
from elf._data.streams.datasets import is_stream
from elf._data.streams.loader import StreamLoader, Surroundings
from elf._data.streams.source import StreamSource
from elf._train.evaluation import IndexedEvaluation, Results
from elf._train.stream_evaluation import StreamEvaluation
from elf_proto._errors import UsageError


def plan_steps(dataset: Any, batches: Batches | None, order: Order | None, shuffle: bool, **options: Any) -> StepPlan:
    """Checks the arguments of `steps`."""
    if not is_stream(dataset):
        return BatchSchedule(length_of(dataset), batches=batches, order=order, shuffle=shuffle, **options)
    if batches is not None or order is not None:
        raise UsageError("order and batches need indices, which a stream lacks: pick or group samples in its transform")
    if options["batch_size"] is None:
        raise UsageError("steps() needs a batch_size")
    return StepPlan(**options)


def open_source(
    dataset: Any, plan: StepPlan, loader_options: Mapping[str, Any], surroundings: Surroundings, *, shuffle: bool
) -> BatchSource:
    if isinstance(plan, BatchSchedule):
        return IndexedSource(dataset, plan, surroundings.device, loader_options)
    return StreamSource(StreamLoader(dataset, loader_options, surroundings, seed=plan.seed, shuffle=shuffle), plan)


@contextmanager
def open_evaluation(
    dataset: Any, size: int, seed: int, results: Results, loader_options: Mapping[str, Any], surroundings: Surroundings
) -> Iterator[IndexedEvaluation | StreamEvaluation]:
    if is_stream(dataset):
        with closing(StreamLoader(dataset, loader_options, surroundings, seed=seed, shuffle=False)) as stream:
            yield StreamEvaluation(stream, size, results)
    else:
        length = length_of(dataset)
        with closing(Loader(dataset, surroundings.device, loader_options)) as loader:
            yield IndexedEvaluation(loader, length, size, seed, results)
