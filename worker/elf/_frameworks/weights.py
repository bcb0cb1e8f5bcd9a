"""The weights by which the losses of a batch's parts add up to the loss of the whole."""

import warnings
from typing import Any

import elf
from elf._frameworks.batching import Batching, samples_in_part
from elf._frameworks.losses import Reduction, reduction_of

_ADVICE = "For the stock result, divide every term by the same count, or pass the per-device size as global_batch_size"


class PartWeights:
    def __init__(self, batching: Batching, part_size: int) -> None:
        self._batching, self._part_size = batching, part_size
        self._first_counts: list[float] | None = None
        self._has_warned = False

    def weigh(self, step: elf.Step, node: Any) -> tuple[float, float]:
        """A factor for the part's loss, whose `grad_fn` is `node`, and the part's weight."""
        size, batch_size = samples_in_part(step, self._part_size), self._batching.batch_size
        whole = step.batch_size - (short := step.batch_size % batch_size)
        # Accumulation gives an epoch's short last batch the weight of a whole one.
        in_short = max(0, min(size, step.offset + size - whole)) if whole else 0
        weight = size - in_short + in_short * batch_size / (short or 1)
        if 0 < in_short < size:
            warnings.warn(
                "a forward pass spans two batches, of which one is an epoch's short last, so that step differs a "
                "little from the stock one: choose a global_batch_size that the per-device size and the accumulation "
                "divide together",
                stacklevel=1,
            )
        if self._part_size == batch_size:
            return 1, weight
        reduction = reduction_of(node, size)
        if not self._has_warned and (doubt := reduction.doubt or self._compare_terms(reduction, size)):
            self._has_warned = True
            warnings.warn(f"a batch is computed in parts, and the loss {doubt}. {_ADVICE}", stacklevel=1)
        if reduction.is_sum:
            return (batch_size if step.offset < whole else short) / size, weight
        if (count := reduction.denominator) is None:
            return 1, weight
        if self._batching.accumulation > 1 and float(count) % size:
            warnings.warn(
                "the loss is a mean over tokens or class weights. elf takes it over the whole step, where the stock "
                "gradient accumulation takes it over each batch, so the two differ as far as those counts do",
                stacklevel=1,
            )
        return 1, weight * float(count) / size

    def _compare_terms(self, reduction: Reduction, size: int) -> str:
        """One weight serves all terms only while their counts keep their proportions."""
        counts = [size if each is None else float(each) for each in (reduction.denominator, *reduction.of_other_terms)]
        counts = sorted({round(each / max(counts), 6) for each in counts}) if any(counts) else []
        first = self._first_counts = self._first_counts or counts
        if not counts or counts == first:
            return ""
        return "has terms that are means over different counts, and elf weighs them all by the first one's"
