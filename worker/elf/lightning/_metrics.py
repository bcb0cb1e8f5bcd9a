"""The states of a module's torchmetrics. A part's are taken apart, so that every member can add all parts' in order."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric, MetricCollection

import elf
from elf._frameworks.attributes import leaves

_BESIDE_STATES = "_update_count", "_computed", "_forward_cache"


class Metrics:
    def __init__(self, module: nn.Module) -> None:
        unregistered = leaves({name: each for name, each in vars(module).items() if name != "_modules"})
        found = {id(each): (name, each) for name, each in (*unregistered, *module.named_modules())}
        self.named = {name: each for name, each in found.values() if isinstance(each, Metric)}
        for each in module.modules():
            if isinstance(each, MetricCollection) and not each._groups_checked:
                each._enable_compute_groups = False  # each worker would guess them from its own first part

    def state_dict(self) -> dict[str, Any]:
        return {name: _state(each) for name, each in self.named.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            _load(self.named[name], state)

    def forget_batch(self) -> None:
        """Or its value would count as a change to the model that joiners lack."""
        for metric in self.named.values():
            metric._forward_cache = None

    @contextmanager
    def set_aside(self) -> Iterator[dict[str, Any]]:
        """Afterwards the dict has the states of those that were updated meanwhile, from their defaults."""
        found: dict[str, Any] = {}
        kept = [
            (each, {n: getattr(each, n) for n in (*each._defaults, *_BESIDE_STATES)}) for each in self.named.values()
        ]
        for metric, _ in kept:
            _load(metric, {"values": copy.deepcopy(metric._defaults), "_update_count": 0})
        try:
            yield found
            found |= {name: _state(each) for name, each in self.named.items() if each._update_count}
        finally:
            for metric, values in kept:
                vars(metric).update(values)

    def add(self, parts: Sequence[Mapping[str, Any]]) -> None:
        """As one call on the whole batch would."""
        for name, metric in self.named.items():
            if states := [part[name] for part in parts if name in part]:
                earlier, value = _state(metric), None
                _load(metric, states[0])
                for state in states[1:]:
                    _append(metric, name, state)
                if any(state["has_value"] for state in states):
                    value = metric.compute()
                if earlier["_update_count"]:
                    batch = _state(metric)
                    _load(metric, earlier)
                    _append(metric, name, batch)
                metric._computed, metric._forward_cache = None, value


def _state(metric: Metric) -> dict[str, Any]:
    has_value = metric._forward_cache is not None
    return {"values": metric.metric_state, "_update_count": metric._update_count, "has_value": has_value}


def _load(metric: Metric, state: Mapping[str, Any]) -> None:
    values = tree_map_only(torch.Tensor, lambda each: each.to(metric.device), state["values"])
    vars(metric).update(values, _update_count=state["_update_count"], _computed=None, _forward_cache=None)


def _append(metric: Metric, name: str, state: Mapping[str, Any]) -> None:
    earlier = _state(metric)
    if any(metric._reductions[key] is None and torch.is_tensor(each) for key, each in earlier["values"].items()):
        raise elf.UsageError(
            f"{name}, a {type(metric).__name__}, does not say how its states add up, so training_step cannot update "
            "it: log its value for each batch, or use it in validation_step"
        )
    _load(metric, state)
    metric._update_count += earlier["_update_count"]
    metric._reduce_states(earlier["values"])
