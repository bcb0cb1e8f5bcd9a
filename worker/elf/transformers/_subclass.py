"""What a subclass of the Trainer keeps for itself. Its `compute_loss` sees only this worker's parts."""

import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import transformers

from elf._frameworks.attributes import is_plain
from elf._frameworks.effects import append, appends_taken_back
from elf._frameworks.member import replaced
from elf.transformers import _trl

_CARRIED_ELSEWHERE = {"_member", "_loop", "_metrics", "_total_train_tokens", "_initial_global_step"}


@functools.cache
def stock_attributes() -> frozenset[str]:
    return frozenset(re.findall(r"self\.(\w+)", inspect.getsource(transformers.Trainer))) | _CARRIED_ELSEWHERE


@contextmanager
def effects_set_aside(trainer: Any) -> Iterator[list[dict[str, Any]]]:
    """Afterwards the list has what a part has logged and gathered, if anything, for `apply_effects` on every member."""
    found, logs = list[dict[str, Any]](), []
    with (
        _trl.metrics_set_aside(trainer) as metrics,
        appends_taken_back(trainer, stock_attributes()) as appended,
        replaced(trainer, log=lambda values, *_, **__: logs.append({k: v for k, v in values.items() if is_plain(v)})),
    ):
        yield found
    if metrics or appended or logs:
        found.append({"metrics": metrics, "appended": appended, "logs": logs})


def apply_effects(trainer: Any, parts: Iterable[Mapping[str, Any]]) -> None:
    for part in parts:
        _trl.add_metrics(trainer, part["metrics"])
        append(trainer, part["appended"], trainer.args.device)
        for logs in part["logs"]:
            trainer.log(logs)
