"""The state that must be the same on every member: model, optimizers, scaler and whatever `state=` names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from elf._base import codec
from elf._base.tensors import as_bytes, dense, dtype_name
from elf._state.validation import check_model, check_options, device_of


class TrainingState:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        state: Mapping[str, Any],
        scaler: torch.amp.GradScaler | None,
        *,
        sync_frozen: bool,
    ) -> None:
        check_model(model)
        self.model: nn.Module = getattr(model, "_orig_mod", model)  # so that a checkpoint fits it uncompiled too
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self.scaler = scaler
        self._several_optimizers = isinstance(optimizer, Sequence)
        self._state = state
        check_options(self.optimizers, state, scaler)

        named = {parameter: name for name, parameter in self.model.named_parameters()}
        optimized = [p for each in self.optimizers for group in each.param_groups for p in group["params"]]
        # Such as a temperature that belongs to the loss.
        self._outside = [parameter for parameter in dict.fromkeys(optimized) if parameter not in named]
        self.parameters: list[torch.Tensor] = [*named, *self._outside]
        self._names = [*named.values(), *(f"{i} outside the model" for i in range(len(self._outside)))]
        self.device = device_of([*self.parameters, *self.model.buffers()])
        # Indices of parameters that are neither sent nor saved.
        self._unsent = set() if sync_frozen else {i for i, p in enumerate(named) if not p.requires_grad}
        codec.encode(self.state_dict()["state"], "state")

    def describe(self) -> dict[str, str]:
        """What a checkpoint, too, must agree with."""
        description = {
            f"the parameter {name}": f"{dtype_name(p.dtype)}{list(p.shape)}"
            for name, p in zip(self._names, self.parameters, strict=True)
        }
        for name, fingerprint in self._fingerprints(sorted(self._unsent)).items():
            description[f"the frozen parameter {name}"] = f"{fingerprint % 2**64:016x} by fingerprint"
        saved = self.model.state_dict().keys()
        description |= {f"the buffer {name}": "present" for name, _ in self.model.named_buffers() if name in saved}
        description |= {f"state[{name!r}]": "present" for name in self._state}
        description["the optimizer"] = ", ".join(
            f"{type(each).__name__} of {[len(group['params']) for group in each.param_groups]} parameters"
            for each in self.optimizers
        )
        return description

    def describe_live(self) -> dict[str, str]:
        """What only live members must agree on, because it shapes their gradients in memory."""
        layout = {"the kind of device": self.device.type, "scaler": "present" if self.scaler else "missing"}
        for name, parameter in zip(self._names, self.parameters, strict=True):
            if not parameter.requires_grad:
                layout[f"requires_grad=False on {name}"] = "set"
            elif not parameter.is_contiguous():
                layout[f"the order of dimensions in {name}"] = str(parameter.dim_order())
        return layout

    def state_dict(self) -> dict[str, Any]:
        """Shares memory with the live state."""
        model = self.model.state_dict()
        for name in self._unsent_names():
            model.pop(name, None)
        optimizers = [each.state_dict() for each in self.optimizers]
        return {
            "model": model,
            "optimizer": optimizers if self._several_optimizers else optimizers[0],
            "state": {name: holder.state_dict() for name, holder in self._state.items()},
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "other_parameters": [parameter.detach() for parameter in self._outside],
            "requires_grad": [parameter.requires_grad for parameter in self.parameters],
        }

    def reusable(self) -> dict[str, torch.Tensor]:
        """The tensors into which a transfer may write directly, by their path in `state_dict`."""
        values = self.state_dict()
        # Other objects may share their tensors with something that is not to be overwritten.
        values["state"] = {k: v for k, v in values["state"].items() if isinstance(self._state[k], nn.Module)}
        return codec.by_path(codec.encode(values))

    def load_state_dict(self, values: Mapping[str, Any]) -> None:
        self._unsent -= {index for index in self._unsent if self._names[index] in values["model"]}
        _fit_buffers(self.model, values["model"])
        self.model.load_state_dict(values["model"], strict=not self._unsent)
        states = values["optimizer"] if isinstance(values["optimizer"], list) else [values["optimizer"]]
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        for name, holder in self._state.items():
            holder.load_state_dict(values["state"][name])
        if self.scaler and values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
        for parameter, value in zip(self._outside, values["other_parameters"], strict=True):
            parameter.detach().copy_(value)
        for parameter, flag in zip(self.parameters, values["requires_grad"], strict=True):
            parameter.requires_grad_(flag)

    def hyperparameters(self) -> list[dict[str, Any]]:
        """Each parameter group's learning rate and the like."""
        return [{key: value for key, value in group.items() if key != "params"} for group in self._groups()]

    def load_hyperparameters(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for group, values in zip(self._groups(), groups, strict=True):
            group.update(values)

    def mark_trained(self, indices: Iterable[int]) -> None:
        """Those parameters have had a gradient, so from now on they are sent and saved."""
        if self._unsent:
            self._unsent.difference_update(indices)

    def fingerprints(self) -> dict[str, int]:
        """A checksum of each parameter that is sent and saved, by name."""
        return self._fingerprints([index for index in range(len(self.parameters)) if index not in self._unsent])

    def _fingerprints(self, indices: Sequence[int]) -> dict[str, int]:
        sums = torch.stack([_checksum(self.parameters[index]) for index in indices]).tolist() if indices else []
        return {self._names[index]: checksum for index, checksum in zip(indices, sums, strict=True)}

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def _unsent_names(self) -> list[str]:
        unsent = {self.parameters[index] for index in self._unsent}
        return [name for name, p in self.model.named_parameters(remove_duplicate=False) if p in unsent]


def _fit_buffers(model: nn.Module, values: Mapping[str, Any]) -> None:
    """A forward pass may have given a buffer another shape, which `load_state_dict` would refuse."""
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            value = values.get(f"{prefix}.{name}".lstrip("."))
            if isinstance(value, torch.Tensor) and (buffer is None or buffer.shape != value.shape):
                module._buffers[name] = torch.empty_like(value, device=None if buffer is None else buffer.device)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of its bytes, eight at a time."""
    data = as_bytes(dense(tensor))
    if data.storage_offset() % 8 or len(data) % 8:
        data = nn.functional.pad(data, (0, 8 - len(data) % 8))
    return data.view(torch.int64).sum()
