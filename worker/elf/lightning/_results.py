"""`self.log`. A part's calls are recorded. Once the step is committed, every member logs the whole batch's values."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torchmetrics import Metric

from elf._frameworks.losses import reduction_of
from elf._frameworks.member import replaced
from elf.lightning._metrics import Metrics

_OF_ENTRY = "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx", "metric_attribute"
_TOTALS = "value", "cumulated_batch_size"
_OF_CONNECTOR = "_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter"


class Results:
    def __init__(self, trainer: Any, metrics: Metrics) -> None:
        self._trainer, self._module, self._metrics = trainer, trainer.lightning_module, metrics
        self._names = {id(each): name for name, each in metrics.named.items()}
        self._module._metric_attributes = dict(self._names)  # now, or it would count as a change to the model
        self._option_names = list(inspect.signature(LightningModule.log).parameters)[3:]

    @contextmanager
    def recorded(self, samples: int) -> Iterator[list[dict[str, Any]]]:
        calls = []

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def log(name: str, value: Any, *arguments: Any, **options: Any) -> None:
            options |= dict(zip(self._option_names, arguments, strict=False))
            options = {key: each for key, each in options.items() if key not in ("enable_graph", "sync_dist_group")}
            options["reduce_fx"] = _name_of(options.get("reduce_fx", "mean"))
            if isinstance(value, Metric):
                value, options["metric_attribute"] = None, options.get("metric_attribute") or self._names[id(value)]
            count, is_sum, *_ = reduction_of(getattr(value, "grad_fn", None), samples)
            calls.append({"name": name, "value": value, "options": options, "count": count, "is_sum": is_sum})

        with replaced(self._module, log=log):
            yield calls

    def log(self, parts: Sequence[Mapping[str, Any]]) -> None:
        """Those of one batch. A name's second call in each part is the batch's second."""
        calls = defaultdict(list)
        for part in parts:
            counts: dict[str, int] = defaultdict(int)
            for call in part["calls"]:
                counts[call["name"]] += 1
                size = call["options"].get("batch_size") or part["size"]
                calls[call["name"], counts[call["name"]]].append({**call, "size": float(size)})
        for (name, _), entries in calls.items():
            value, size = None if entries[0]["value"] is None else _reduce(entries), sum(e["size"] for e in entries)
            self._log("training_step", name, value, entries[0]["options"] | {"batch_size": size})

    def _log(self, hook: str, name: str, value: Any, options: Mapping[str, Any]) -> None:
        value = self._metrics.named[options["metric_attribute"]] if value is None else value.to(self._module.device)
        with replaced(self._module, _current_fx_name=hook):
            LightningModule.log(self._module, name, value, **options)

    def state_dict(self) -> dict[str, Any]:
        """The epoch's sums so far, and what callbacks monitor."""
        entries = [
            {
                "hook": each.meta.fx,
                "name": each.meta.name,
                "options": {name: getattr(each.meta, name) for name in _OF_ENTRY}
                | {"reduce_fx": _name_of(each.meta.reduce_fx), "rank_zero_only": each.meta.sync.rank_zero_only},
                "totals": {name: getattr(each, name) for name in _TOTALS if each.is_tensor and hasattr(each, name)},
            }
            for each in self._trainer.fit_loop.epoch_loop._results.values()
            if each.meta.on_epoch and not each.has_reset
        ]
        connector = self._trainer._logger_connector
        return {"entries": entries, "connector": {name: getattr(connector, name) for name in _OF_CONNECTOR}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        results, connector = self._trainer.fit_loop.epoch_loop._results, self._trainer._logger_connector
        results.clear()
        connector._first_loop_iter = False  # or each call would reset those before it
        for entry in state["entries"]:
            self._log(entry["hook"], entry["name"], entry["totals"].get("value"), entry["options"] | {"batch_size": 1})
            totals = {name: each.to(self._module.device) for name, each in entry["totals"].items()}
            vars(results[f"{entry['hook']}.{entry['name']}"]).update(totals)
        vars(connector).update(state["connector"])
        connector._first_loop_iter = None if connector._first_loop_iter is None else False


def _name_of(reduction: Any) -> str:
    return str(getattr(reduction, "__name__", reduction)).lower().replace("avg", "mean")


def _reduce(calls: Sequence[Mapping[str, Any]]) -> torch.Tensor:
    """A loss is put together as it was reduced."""
    tensors = [torch.as_tensor(each["value"]) for each in calls]
    if len(tensors) == 1:
        return tensors[0]
    stacked = torch.stack([each.squeeze() for each in tensors])
    if (reduction := "sum" if calls[0]["is_sum"] else calls[0]["options"]["reduce_fx"]) != "mean":
        reduced: torch.Tensor = getattr(torch, reduction)(stacked)
        return reduced
    by = "size" if any(each["count"] is None for each in calls) else "count"
    weights = torch.tensor([float(each[by]) for each in calls], dtype=torch.float64)
    mean = weights @ stacked.double().where(weights != 0, 0) / weights.sum()
    return mean.to(torch.promote_types(stacked.dtype, torch.get_default_dtype()))
