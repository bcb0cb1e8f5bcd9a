"""The state that must be the same on every member: model, optimizers, scaler and whatever `state=` names."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elf._base import codec
from elf._base.checksums import digest, word_sums
from elf._base.fsdp import sharding_of
from elf._base.shards import is_sharded, layout_of, local
from elf._base.tensors import dtype_name, is_plain
from elf._state.aliases import Aliases
from elf._state.attributes import Attributes, Values, changed_names, snapshot
from elf._state.bags import mark, rewind
from elf._state.modules import ModuleState
from elf._state.optimizers import load_optimizer, regroup
from elf._state.structure import Structure
from elf._state.validation import check_model, check_options, check_sharded, device_of
from elf._sync.bucketed import dense_trainable
from elf_proto._errors import UsageError


class Settings(NamedTuple):
    """What the user's code is apt to change before a step's inner loop. It is cheap to copy."""

    groups: list[list[dict[str, Any]]]
    marks: dict[str, Any]

    def holders(self) -> dict[str, Any]:
        return {name: rewind(each) for name, each in self.marks.items()}


class Traces(NamedTuple):
    """What the user's code may change in passing, in a form that can be compared."""

    attributes: Values
    held_buffers: dict[str, int]
    learning_rates: list[float]

    def changed_attributes(self, before: "Traces") -> list[str]:
        return changed_names(before.attributes, self.attributes)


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
        self._given_optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self.optimizers = list(self._given_optimizers)
        self.holders, self.scaler = state, scaler
        self._several_optimizers = isinstance(optimizer, Sequence)
        check_options(self.optimizers, state, scaler)

        self.sharding = sharding_of(self.model)
        self.structure = Structure(self.model, self.optimizers, self.sharding)
        self.parameters = self.structure.parameters
        self._check_sharding()
        self.device = device_of([*self.parameters, *self.model.buffers()])
        frozen = {i for i, parameter in enumerate(self.model.parameters()) if not parameter.requires_grad}
        self._unsent = set() if sync_frozen else frozen  # unless their values change
        codec.encode(
            {name: holder.state_dict() for name, holder in state.items()}, "state", with_shards=bool(self.sharding)
        )

    def _check_sharding(self) -> None:
        check_sharded(self.model, self.sharding)
        if self.sharding:
            self.sharding.require_sharded(self.parameters, self.structure.names)
            self.sharding.hold(each for each in self.holders.values() if isinstance(each, nn.Module))

    def begin(self) -> None:
        """Training begins. What changes from now on is the job's doing, and not the script's."""
        self.structure.accept()
        self._check_sharding()
        self.modules = ModuleState(self.model)
        self._held_modules = {name: ModuleState(v) for name, v in self.holders.items() if isinstance(v, nn.Module)}
        self._optimizer_attributes = Attributes(self._custom_optimizers().items())
        self._aliases = Aliases(self.holders)
        self._frozen_digests = {index: digest([self.parameters[index]]) for index in self._unsent}
        # Gradients are laid out by this, so a joiner gets it with the state.
        self.trained_at_start = dense_trainable(self.model, self.parameters)

    def end_phase(self) -> None:
        for module in (self.modules, *self._held_modules.values()):
            module.end_phase()
        self._aliases.end_phase()

    def begin_phase(self) -> None:
        """A later one. Every process runs the code between two, so that may change what no step could."""
        check_model(self.model)
        check_options(self._given_optimizers, self.holders, self.scaler)
        earlier, self.optimizers[:] = self._custom_optimizers(), self._given_optimizers
        new = {name: each for name, each in self._custom_optimizers().items() if earlier.get(name) is not each}
        self._optimizer_attributes.adopt_objects({}, snapshot(new.items()), new)
        frozen = {self.parameters[index]: self._frozen_digests[index] for index in self._unsent}
        self.structure.renumber()
        self._check_sharding()
        if device_of([*self.parameters, *self.model.buffers()]) != self.device:
            raise UsageError(f"the model has left {self.device}, where it must stay from phase to phase")
        self._frozen_digests = {index: frozen[each] for index, each in enumerate(self.parameters) if each in frozen}
        self._unsent = set(self._frozen_digests)
        known = {each.module: each for each in self._held_modules.values()}
        held = {name: each for name, each in self.holders.items() if isinstance(each, nn.Module)}
        self._held_modules = {name: known.get(each) or ModuleState(each, is_late=True) for name, each in held.items()}
        for module in (self.modules, *self._held_modules.values()):
            module.begin_phase()
        self._aliases.begin_phase(self.holders)
        self.trained_at_start = dense_trainable(self.model, self.parameters)

    def describe(self) -> dict[str, str]:
        """What a checkpoint, too, must agree with."""
        names, unsent = self.structure.names, sorted(self._unsent)
        description = {
            f"the parameter {name}": f"{dtype_name(p.dtype)}{list(p.shape)}"
            for name, p in zip(names, self.parameters, strict=True)
        }
        for index, checksum in zip(unsent, word_sums(_whole(self.parameters[i]) for i in unsent), strict=True):
            description[f"the frozen parameter {names[index]}"] = f"{checksum % 2**64:016x} by fingerprint"
        saved = self.model.state_dict().keys()
        description |= {f"the buffer {name}": "present" for name, _ in self.model.named_buffers() if name in saved}
        description |= {f"state[{name!r}]": "present" for name in self.holders}
        description["the optimizer"] = ", ".join(
            f"{type(each).__name__} of {[len(group['params']) for group in each.param_groups]} parameters"
            for each in self.optimizers
        )
        return description

    def describe_live(self) -> dict[str, str]:
        """What only live members must agree on, because it shapes their gradients in memory."""
        layout = {"the kind of device": self.device.type, "scaler": "present" if self.scaler else "missing"}
        for name, parameter in zip(self.structure.names, self.parameters, strict=True):
            if not parameter.requires_grad:
                layout[f"requires_grad=False on {name}"] = "set"
            elif not parameter.is_contiguous():
                layout[f"the order of dimensions in {name}"] = str(parameter.dim_order())
        return layout

    def describe_shards(self) -> dict[str, str]:
        """What live members must agree on, and a resume may change."""
        dims = [layout_of(each, "a parameter").dim if is_sharded(each) else None for each in self.parameters]
        used = sorted({dim for dim in dims if dim is not None})
        shown = f"along the dimensions {used} ({zlib.crc32(repr(dims).encode()):08x})"
        return {"the model's sharding": shown if self.sharding else "none"}

    def require_same_on_siblings(self) -> None:
        """Of a new job. FSDP never compares what it has not sharded."""
        if self.sharding:
            tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
            own = {name: digest([each]) for name, each in tensors.items() if is_plain(each)}
            everyone = self.sharding.exchange(own)
            if differing := [name for name in own if any(each.get(name) != own[name] for each in everyone)]:
                raise UsageError(
                    f"{differing[0]} is not sharded, and differs among the processes of this replica: seed them alike, "
                    "and initialise buffers too after to_empty"
                )

    # Sending and saving

    def state_dict(self) -> dict[str, Any]:
        """What torch's own `state_dict`s hold. It shares memory with the live state."""
        self.structure.refresh()
        return self._state_dict([i for i in self._unsent if digest([self.parameters[i]]) == self._frozen_digests[i]])

    def _state_dict(self, without: Iterable[int]) -> dict[str, Any]:
        model = self.model.state_dict()
        for name in self._names_in_model(without):
            model.pop(name, None)
        optimizers = [each.state_dict() for each in self.optimizers]
        return {
            "model": model,
            "optimizer": optimizers if self._several_optimizers else optimizers[0],
            "state": {name: holder.state_dict() for name, holder in self.holders.items()},
            "scaler": self.scaler.state_dict() if self.scaler else None,
            "other_parameters": [self.parameters[index].detach() for index in self.structure.outside],
            "requires_grad": [parameter.requires_grad for parameter in self.parameters],
        }

    def check_encodable(self) -> None:
        """Raises now what a join or a checkpoint would raise later."""
        codec.encode(self._state_dict(without=self._unsent), "the job's state", with_shards=bool(self.sharding))

    def encoded(self) -> codec.Encoded:
        return codec.encode(self.state_dict(), with_shards=True)

    def extras(self, *, live: bool) -> tuple[dict[str, Any], list[str]]:
        """The rest of the state, and the names of any attributes that have changed and cannot be carried."""
        model, left = self.modules.extras(live=live)
        held = {name: module.extras(live=live) for name, module in self._held_modules.items()}
        optimizers, left_on_optimizers = self._optimizer_attributes.changed(self._custom_optimizers().items())
        index_of = {parameter: index for index, parameter in enumerate(self.parameters)}
        extras = {
            "model": model,
            "state": {name: values for name, (values, _) in held.items()},
            "optimizers": optimizers,
            "groups": [[[index_of[p] for p in g["params"]] for g in each.param_groups] for each in self.optimizers],
            "unsent": sorted(self._unsent),
            "aliases": self._aliases.intact(),
        }
        if live:
            extras["trained_at_start"] = sorted(self.trained_at_start)
        return extras, [*left, *left_on_optimizers, *(name for _, names in held.values() for name in names)]

    def reusable(self) -> dict[str, torch.Tensor]:
        """The tensors into which a transfer may write directly, by their path in `state_dict`."""
        values = self.state_dict()
        # Other objects may share their tensors with something that is not to be overwritten.
        values["state"] = {name: values["state"][name] for name in self._held_modules}
        return codec.by_path(codec.encode(values, with_shards=True))

    def own_objects(self) -> dict[str, Any]:
        """For `codec.decode`: what this script has made and a decoder cannot, such as a defaultdict's factory."""
        return codec.typed_objects({"state": {name: holder.state_dict() for name, holder in self.holders.items()}})

    def load_state_dict(self, values: Mapping[str, Any], *, live: bool) -> None:
        """Takes `state_dict`, with `extras` under that key unless it is from an earlier release."""
        extras, structure = values.get("extras"), self.structure
        structure.refresh()
        if odd := sorted(self.holders.keys() ^ values["state"].keys()):
            raise UsageError(f"only one of the job and this script has state[{odd[0]!r}]: add it before steps()")
        sent = {index for index in self._unsent if structure.names[index] in values["model"]}
        self._unsent = self._unsent & set(extras["unsent"]) if extras else self._unsent - sent
        unsent = set(self._names_in_model(self._unsent))
        self.modules.load(values["model"], extras and extras["model"], live=live, unsent=unsent)
        for value in values["other_parameters"][len(structure.outside) :]:
            structure.add_retired(nn.Parameter(value.to(self.device)))
        structure.drop_retired(len(values["other_parameters"]))
        for index, value in zip(structure.outside, values["other_parameters"], strict=False):
            self._load_outside(self.parameters[index], value)
        weights = [value for value in values["model"].values() if isinstance(value, torch.Tensor)]
        move_to = self.device if self.device.type == "cuda" and all(each.is_cpu for each in weights) else None
        self._load_optimizers(values["optimizer"], extras, move_to if weights else None)
        for name, holder in self.holders.items():
            if name in self._held_modules:
                self._held_modules[name].load(values["state"][name], extras and extras["state"][name], live=live)
            elif isinstance(holder, Optimizer):
                load_optimizer(holder, values["state"][name], move_to)
            else:
                holder.load_state_dict(values["state"][name])
        if extras:
            self._aliases.restore(extras["aliases"])
        if extras and live:
            self.trained_at_start.clear()
            self.trained_at_start.update(extras["trained_at_start"])
        if self.scaler and values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
        for parameter, flag in zip(self.parameters, values["requires_grad"], strict=False):
            parameter.requires_grad_(flag)

    def _load_outside(self, parameter: torch.Tensor, value: torch.Tensor) -> None:
        if (parameter.shape, parameter.dtype) == (value.shape, value.dtype):
            parameter.detach().copy_(value)
        else:
            parameter.data, parameter.grad = value.to(parameter.device), None

    def _load_optimizers(self, saved: Any, extras: Mapping[str, Any] | None, move_to: torch.device | None) -> None:
        if extras:
            for optimizer, groups in zip(self.optimizers, extras["groups"], strict=True):
                regroup(optimizer, [[self.parameters[index] for index in group] for group in groups])
            self._optimizer_attributes.load(self._custom_optimizers(), extras["optimizers"])
        for optimizer, state in zip(self.optimizers, saved if isinstance(saved, list) else [saved], strict=True):
            load_optimizer(optimizer, state, move_to)

    # From step to step

    def settings(self) -> Settings:
        groups = [[dict(group) for group in each.param_groups] for each in self.optimizers]
        marks = {name: each.state_dict() for name, each in self.holders.items() if isinstance(each, LRScheduler)}
        bags = {
            name: mark(each.state_dict()) for name, each in self.holders.items() if isinstance(each, SimpleNamespace)
        }
        return Settings(groups, marks | bags)

    @contextmanager
    def groups_as_in(self, settings: Settings) -> Iterator[None]:
        current = [each.param_groups for each in self.optimizers]
        try:
            for optimizer, groups in zip(self.optimizers, settings.groups, strict=True):
                optimizer.param_groups = groups
            yield
        finally:
            for optimizer, groups in zip(self.optimizers, current, strict=True):
                optimizer.param_groups = groups

    def traces(self) -> Traces:
        held = {
            f"state[{name!r}].{key}": digest([buffer])
            for name in self._held_modules
            for key, buffer in self.holders[name].named_buffers()
            if is_plain(buffer)
        }
        return Traces(self.modules.attributes(), held, self.learning_rates())

    def hyperparameters(self) -> list[dict[str, Any]]:
        """Each parameter group's learning rate and the like."""
        return [{key: value for key, value in group.items() if key != "params"} for group in self._groups()]

    def load_hyperparameters(self, groups: Sequence[Mapping[str, Any]]) -> None:
        for group, values in zip(self._groups(), groups, strict=False):  # a group may have been added in this step
            group.update(values)

    def learning_rates(self) -> list[float]:
        """Those that can be read without waiting for a GPU."""
        return [rate for group in self._groups() if isinstance(rate := group.get("lr"), float)]

    def mark_trained(self, indices: Iterable[int]) -> None:
        """Those parameters have had a gradient, so from now on they are sent and saved."""
        if self._unsent:
            self._unsent.difference_update(indices)

    def weights(self, *, with_buffers: bool) -> dict[str, torch.Tensor]:
        """What members compare, by name."""
        self.structure.refresh()
        names = self.structure.names
        weights = {names[i]: local(parameter) for i, parameter in enumerate(self.parameters) if i not in self._unsent}
        for prefix, module in self.model.named_modules() if with_buffers else ():
            for key, buffer in module._buffers.items():
                if buffer is not None and key not in module._non_persistent_buffers_set:
                    weights[f"{prefix}.{key}".lstrip(".")] = buffer
        return {name: tensor.to(self.device) for name, tensor in weights.items() if is_plain(tensor)}

    def checksum(self) -> int:
        """Of all that `state_dict` has."""
        skeleton, tensors = self.encoded()
        on_devices = [digest(each for each in tensors if each.is_cuda is kind) for kind in (False, True)]
        return zlib.crc32(skeleton + repr(on_devices).encode())

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def _custom_optimizers(self) -> dict[str, object]:
        custom = [(i, each) for i, each in enumerate(self.optimizers) if not type(each).__module__.startswith("torch.")]
        return {f"optimizer {number}": optimizer for number, optimizer in custom}

    def _names_in_model(self, indices: Iterable[int]) -> list[str]:
        wanted = {self.parameters[index] for index in indices}
        return (
            [name for name, p in self.model.named_parameters(remove_duplicate=False) if p in wanted] if wanted else []
        )


def _whole(parameter: Any) -> torch.Tensor:
    """All processes of a replica call this together."""
    whole: torch.Tensor = parameter.detach().full_tensor() if is_sharded(parameter) else parameter
    return whole
