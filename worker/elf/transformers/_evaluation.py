"""An evaluation during training. The members share its batches, and each hands all results to the stock loop."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import BatchSampler, Subset

from elf._frameworks.attributes import is_plain
from elf._frameworks.loaders import Loading
from elf._frameworks.member import Member, replaced
from elf.transformers import _subclass
from elf.transformers._accelerator import unprepared


def evaluate_together(
    trainer: Any, member: Member, stock: Callable[[Any], Any], loader: Any, loss_only: bool, ignore_keys: Any
) -> Any:
    """With `batch_eval_metrics` the results may not fit in memory, so each member evaluates by itself."""
    if trainer.args.batch_eval_metrics or type(getattr(unprepared(loader), "batch_sampler", None)) is not BatchSampler:
        output = stock(loader)
    else:
        replay = _Replay(trainer, loader.dataset, _predict(trainer, member, loader, loss_only, ignore_keys))
        hooks = {"prediction_step": replay.prediction_step, "gather_function": replay.without_padding}
        with replaced(trainer, **hooks, preprocess_logits_for_metrics=None), trainer.accelerator.in_part():
            output = stock(replay)
    # They decide when to stop and what is best, so no member's may differ by a bit.
    output.metrics.update(member.leaders({name: each for name, each in output.metrics.items() if is_plain(each)}))
    return output


def _predict(trainer: Any, member: Member, loader: Any, loss_only: bool, ignore_keys: Any) -> list[dict[str, Any]]:
    args, loading = trainer.args, Loading(unprepared(loader), trainer.args.seed)

    def predict(batch: tuple[Any, int]) -> dict[str, list[dict[str, Any]]]:
        inputs, size = batch
        main_input = inputs.get(_main_input_name(trainer))
        with trainer.accelerator.in_part(), _subclass.effects_set_aside(trainer) as effects:
            loss, logits, labels = trainer.prediction_step(trainer.model, inputs, loss_only, ignore_keys=ignore_keys)
        if logits is not None and trainer.preprocess_logits_for_metrics:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        result = {"size": size, "outputs": (loss, logits, labels), "effects": effects}
        result["input"] = main_input if "inputs" in args.include_for_metrics else torch.empty(size, 0)
        return {"batches": [tree_map_only(torch.Tensor, torch.Tensor.cpu, result)]}

    dataset = loading.dataset
    if not loading.is_stream and (loading.drop_last or not loading.is_sequential):
        dataset = Subset(dataset, loading.order(0, loading.samples(loading.part_size)))
    if callable(swap_weights := getattr(trainer.optimizer, "eval", None)):  # a schedule-free optimizer's
        swap_weights()
    assert member.job
    options = loading.options | {"collate_fn": functools.partial(_with_size, loading.options["collate_fn"])}
    return list(member.job.evaluate(dataset, predict, micro_batch_size=loading.part_size, **options).get("batches", ()))


def _with_size(collate: Callable[[Any], Any], samples: Sequence[Any]) -> tuple[Any, int]:
    """A collator may pack the samples, or make two rows of each."""
    return collate(samples), len(samples)


def _main_input_name(trainer: Any) -> str:
    return getattr(trainer.model, "main_input_name", "input_ids")


class _Replay:
    """Stands for the loader and the model."""

    def __init__(self, trainer: Any, dataset: Any, batches: Sequence[dict[str, Any]]) -> None:
        self._trainer, self.dataset, self._batches = trainer, dataset, batches
        gather = getattr(trainer.gather_function, "func", trainer.gather_function)
        self._trims = gather.__name__ == "gather_for_metrics"  # Seq2SeqTrainer's does not

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._batches:
            self._batch = batch
            _subclass.apply_effects(self._trainer, batch["effects"])
            yield {_main_input_name(self._trainer): batch["input"]}

    def prediction_step(self, *_: Any, **__: Any) -> Any:
        return self._batch["outputs"]

    def without_padding(self, tensors: Any) -> Any:
        """The stock loop repeats a batch's loss as often as a whole batch has samples."""
        size = self._batch["size"]
        is_short = self._trims and self._batch is self._batches[-1] and size < self._trainer.args.eval_batch_size
        return tree_map_only(torch.Tensor, lambda each: torch.atleast_1d(each)[: size if is_short else None], tensors)
