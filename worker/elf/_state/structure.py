"""Which parameters a job has. The user may replace, resize, cast and regroup them between steps."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from elf._base.fsdp import Sharding

_LAYOUT = operator.attrgetter("shape", "dtype")
_ADVICE = "make it before the Trainer, and leave it frozen or unused until it is wanted"


class Structure:
    """A parameter's index in `parameters` is the same on every member, and passes to whatever replaces it."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], sharding: Sharding | None = None) -> None:
        self._model, self._optimizers, self._sharding = model, optimizers, sharding
        self.parameters: list[torch.Tensor] = []
        self.names: list[str] = []
        self.outside: list[int] = []  # those that only an optimizer has, such as a loss's temperature
        self.scans = 0  # rises with each change
        self._retired: list[torch.Tensor] = []
        self._own_outside: set[torch.Tensor] = set()  # those that the model never had
        self.accept()

    def accept(self) -> None:
        """Takes what there is now for what the script builds, and so what a joiner or a resume will have."""
        self._scan()
        self._initial_keys = self._parameter_keys()
        self._initial_ties = self._ties()
        self._initial_modules = dict(self._model.named_modules())
        self._initial_outside = len(self.outside)
        self._own_outside = {self.parameters[index] for index in self.outside}.difference(self._retired)

    def renumber(self) -> None:
        """At a later phase. What the model once had comes last, since one that passed over a phase may lack it."""
        known = set(self.parameters)
        self._scan()
        named = dict(self._model.named_parameters())
        in_model, retired = set(named.values()), dict.fromkeys(self._retired)
        outside = [each for each in map(self.parameters.__getitem__, self.outside) if each not in in_model]
        own = [each for each in outside if each in self._own_outside or not (each in known or each in retired)]
        optimized = (p for each in self._optimizers for group in each.param_groups for p in group["params"])
        placed = in_model.union(own)
        former = [each for each in dict.fromkeys([*outside, *optimized]) if each not in placed]
        self.parameters[:], self.names[:], self.outside[:] = named.values(), named, []
        for parameter in [*own, *former]:
            self._add_outside(parameter)
        self._retired = former
        self.accept()
        self._own_outside = set(own)

    def refresh(self) -> None:
        """Follows any change. This runs in every step."""
        if self._sharding:
            self._sharding.reshard()
        if self._signature() != self._seen:
            self._scan()

    def _signature(self) -> tuple[Any, ...]:
        members = itertools.chain.from_iterable(map(dict.values, self._dicts))
        optimized = [list(map(id, group["params"])) for each in self._optimizers for group in each.param_groups]
        layouts = [*map(_LAYOUT, self.parameters), *map(torch.Tensor.is_contiguous, self.parameters)]
        return list(map(id, members)), optimized, list(map(len, self._buffer_dicts)), layouts

    def _scan(self) -> None:
        if self._sharding:
            self._sharding.reshard()
        named = dict(self._model.named_parameters())
        in_model, known = set(named.values()), set(self.parameters)
        for index, (name, parameter) in enumerate(zip(self.names, self.parameters, strict=True)):
            if parameter not in in_model and name in named and named[name] not in known:
                self._retired.append(parameter)
                self.parameters[index] = named[name]
        known = set(self.parameters)
        for name, parameter in named.items():
            if parameter not in known:
                self._append(name, parameter)
        optimized = dict.fromkeys(
            p for each in self._optimizers for group in each.param_groups for p in group["params"]
        )
        for parameter in optimized:
            if parameter not in known and parameter not in in_model:
                self._add_outside(parameter)
        self._retired = [parameter for parameter in self._retired if parameter in optimized]
        self._modules = list(self._model.modules())  # held, so that no id is used again
        mutable = [module for module in self._modules if not isinstance(module, torch.jit.ScriptModule)]
        self._dicts: list[Any] = [each for module in mutable for each in (module._parameters, module._modules)]
        self._buffer_dicts = [module._buffers for module in mutable]
        self.scans += 1
        self._seen = self._signature()

    def add_retired(self, parameter: torch.Tensor) -> None:
        """Stands for one that the job has replaced in the model, and still has in an optimizer."""
        self._add_outside(parameter)
        self._retired.append(parameter)

    def drop_retired(self, outside: int) -> None:
        """The job has only that many outside the model: its loop had taken the rest out of the optimizer."""
        while len(self.outside) > outside and self.outside[-1] == len(self.parameters) - 1:
            del self.outside[-1], self.parameters[-1], self.names[-1]

    def _add_outside(self, parameter: torch.Tensor) -> None:
        self._append(f"{len(self.outside)} outside the model", parameter)
        self.outside.append(len(self.parameters) - 1)

    def _append(self, name: str, parameter: torch.Tensor) -> None:
        self.names.append(name)
        self.parameters.append(parameter)

    def _parameter_keys(self) -> dict[str, bool]:
        """The parameters' names in a `state_dict`, which wrappers keep as they were, and which of them are trained."""
        values = self._model.state_dict(keep_vars=True)
        return {key: value.requires_grad for key, value in values.items() if isinstance(value, nn.Parameter)}

    def _ties(self) -> dict[str, str]:
        """For each parameter's key, the first key of that same tensor."""
        first: dict[torch.Tensor, str] = {}
        values = self._model.state_dict(keep_vars=True)
        return {key: first.setdefault(value, key) for key, value in values.items() if isinstance(value, nn.Parameter)}

    # What a joiner or a resume could not follow, since it has only what the script builds

    def obstacle(self) -> str | None:
        """A change that surely matters."""
        keys, modules = self._parameter_keys(), dict(self._model.named_modules())
        for key in self._initial_keys.keys() - keys.keys():
            return (
                f"the parameter {key} was removed or renamed during training: apply pruning, parametrizations and the "
                "like before the Trainer is made, and change only their masks or values later"
            )
        for key, trained in keys.items():
            if trained and key not in self._initial_keys:
                return f"the parameter {key} was added to the model during training: {_ADVICE}"
        for key, first in self._ties().items():
            if self._initial_ties.get(key, first) != first:
                return (
                    f"the parameter {key} was tied to another during training, or untied: settle that before the "
                    "Trainer is made, and copy values from one to the other instead"
                )
        for index in self.outside[self._initial_outside :]:
            if not any(self.parameters[index] is retired for retired in self._retired):
                shape = list(self.parameters[index].shape)
                return f"a parameter of shape {shape} that is not the model's was added to the optimizer: {_ADVICE}"
        present = set(modules.values())
        for name, module in self._initial_modules.items():
            if module not in present and type(modules.get(name)) is not type(module):
                return (
                    f"the module {name}, a {type(module).__name__}, was removed or replaced by another kind during "
                    "training: keep both in the model, and choose between them by step.index or an attribute"
                )
        return None

    def doubt(self) -> str | None:
        """A change that may be harmless."""
        added = [name for name, _ in self._model.named_modules() if name not in self._initial_modules]
        added += [key for key in self._parameter_keys() if key not in self._initial_keys]
        return f"{added[0]} was added to the model during training: {_ADVICE}" if added else None
