"""TRL's trainers gather metrics in `compute_loss`, which sees only this worker's parts, and dropped ones too."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from elf._frameworks.member import replaced

_RUNNING_TOTAL = "num_tokens"


def has_metrics(trainer: Any) -> bool:
    return isinstance(metrics := getattr(trainer, "_metrics", None), dict) and metrics.keys() == {"train", "eval"}


@contextmanager
def metrics_set_aside(trainer: Any) -> Iterator[list[dict[str, Any]]]:
    """Afterwards the list has what a part has added, for `add_metrics` on every member."""
    found: list[dict[str, Any]] = []
    if not has_metrics(trainer):
        yield found
        return
    metrics: dict[str, Any] = {"train": defaultdict(list), "eval": defaultdict(list)}
    with replaced(trainer, _metrics=metrics, _total_train_tokens=0):
        yield found
        found.append({"metrics": metrics, "tokens": trainer._total_train_tokens})


def add_metrics(trainer: Any, parts: Iterable[Mapping[str, Any]]) -> None:
    for part in parts:
        trainer._total_train_tokens = getattr(trainer, "_total_train_tokens", 0) + part["tokens"]
        for mode, metrics in part["metrics"].items():
            for name, values in metrics.items():
                if name == _RUNNING_TOTAL:
                    trainer._metrics[mode][name] = [trainer._total_train_tokens]
                else:
                    trainer._metrics[mode][name] += values


def metrics_state(trainer: Any) -> list[dict[str, Any]]:
    tokens = getattr(trainer, "_total_train_tokens", 0)
    return [{"metrics": trainer._metrics, "tokens": tokens}] if has_metrics(trainer) else []


def load_metrics_state(trainer: Any, state: list[dict[str, Any]]) -> None:
    if state:
        trainer._metrics, trainer._total_train_tokens = {"train": defaultdict(list), "eval": defaultdict(list)}, 0
        add_metrics(trainer, state)


def changing_models(trainer: Any) -> dict[str, Any]:
    """For `state=`."""
    return {"ref_model": trainer.ref_model} if getattr(trainer.args, "sync_ref_model", False) else {}
