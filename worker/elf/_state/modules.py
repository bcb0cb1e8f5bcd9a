"""All of a module's state: its `state_dict`, and the modes, attributes and non-persistent buffers that this lacks."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from elf._base.derived_weights import derived_weights
from elf._base.tensors import dense, is_plain
from elf._state.attributes import Attributes, Values, snapshot
from elf_proto._errors import UsageError


class ModuleState:
    """Changes count from when this is made. One that `is_late`, from between two phases, may have inherited some."""

    def __init__(self, module: nn.Module, *, is_late: bool = False) -> None:
        self.module = module
        self._at_end_of_phase: tuple[dict[str, nn.Module], Values] | None = ({}, {}) if is_late else None
        self._attributes = Attributes(module.named_modules())
        self._buffer_names = {name for name, _ in module.named_buffers()}
        self._caches = {} if is_late else {name: _mark(buffer) for name, buffer in self._non_persistent()}

    def end_phase(self) -> None:
        modules = dict(self.module.named_modules())
        self._at_end_of_phase = modules, snapshot(modules.items())

    def begin_phase(self) -> None:
        if self._at_end_of_phase:
            (earlier, before), self._at_end_of_phase = self._at_end_of_phase, None
            modules = dict(self.module.named_modules())
            new = {name for name, module in modules.items() if earlier.get(name) is not module}
            self._attributes.adopt_objects(before, snapshot(modules.items()), new)

    def extras(self, *, live: bool) -> tuple[dict[str, Any], list[str]]:
        """What its `state_dict` lacks, and the names of the attributes that cannot be carried.

        A `live` member also gets the non-persistent buffers that have not changed, since they may be random.
        """
        modules = list(self.module.named_modules())
        attributes, left = self._attributes.changed(modules)
        caches = {
            name: buffer.detach()
            for name, buffer in self._non_persistent()
            if live or self._caches.get(name) != _mark(buffer)
        }
        modes = {name: module.training for name, module in modules}
        buffers = [name for name, _ in self.module.named_buffers() if name not in self._buffer_names]
        derived = {each.path: getattr(each.module, each.attribute).detach() for each in derived_weights(self.module)}
        tensors = {"buffers": buffers, "non_persistent_buffers": caches, "derived_weights": derived}
        return {"training": modes, "attributes": attributes} | tensors, left

    def attributes(self) -> Values:
        """Something comparable for each attribute and non-persistent buffer."""
        values = snapshot(self.module.named_modules())
        for name, buffer in self._non_persistent():
            prefix, _, key = name.rpartition(".")
            values[prefix][key] = _mark(buffer)
        return values

    def adopt_flags(self, before: Values) -> None:
        """`before` are the `attributes` from before a forward pass."""
        self._attributes.adopt_flags(before, self.attributes())

    def load(
        self, values: Mapping[str, Any], extras: Mapping[str, Any] | None, *, live: bool, unsent: Container[str] = ()
    ) -> None:
        """`extras` is None from an earlier release. A resume keeps this script's memory format."""
        modules = dict(self.module.named_modules(remove_duplicate=False))
        mutable = {name for name, module in modules.items() if not isinstance(module, torch.jit.ScriptModule)}
        buffers = set(extras["buffers"] if extras else ())
        for name, value in values.items():
            prefix, _, key = name.rpartition(".")
            if prefix in mutable and isinstance(value, torch.Tensor) and is_plain(value):
                if name in buffers and key not in modules[prefix]._buffers:  # the job has registered it since
                    vars(modules[prefix]).pop(key, None)
                    modules[prefix].register_buffer(key, None)
                _make_room(modules[prefix], key, value, same_strides=live)
        own = self.module.state_dict()
        if extras and (odd := sorted(name for name in own.keys() ^ values.keys() if name not in unsent)):
            raise UsageError(
                f"the job's model and this script's differ in {', '.join(odd[:5])}, which was added or removed during "
                "training: build the whole model before the Trainer, and freeze what is not yet to be trained"
            )
        if unsent:
            self.module.load_state_dict(values, strict=False)
        else:
            self.module.load_state_dict(values)
        if extras:
            self._load_extras(modules, extras)

    def _load_extras(self, modules: Mapping[str, nn.Module], extras: Mapping[str, Any]) -> None:
        for name in extras["training"].keys() & modules.keys():
            modules[name].training = extras["training"][name]
        self._attributes.load(dict(self.module.named_modules()), extras["attributes"])
        for each in derived_weights(self.module):
            each.recompute()  # for its device
            if (value := extras["derived_weights"].get(each.path)) is not None:
                setattr(each.module, each.attribute, value.to(getattr(each.module, each.attribute).device))
        for name, value in extras["non_persistent_buffers"].items():
            prefix, _, key = name.rpartition(".")
            if (module := modules.get(prefix)) is None:
                continue
            own = module._buffers.get(key)
            if own is None or (own.shape, own.dtype) != (value.shape, value.dtype):
                vars(module).pop(key, None)
                module.register_buffer(key, value.to(value.device if own is None else own.device), persistent=False)
            elif not torch.equal(own, value.to(own.device)):
                module._buffers[key] = value.to(own.device)

    def _non_persistent(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, module in self.module.named_modules():
            for key in sorted(module._non_persistent_buffers_set):
                if (buffer := module._buffers.get(key)) is not None and is_plain(buffer):
                    yield f"{prefix}.{key}".lstrip("."), buffer


def _mark(buffer: torch.Tensor) -> tuple[int, int]:
    return id(buffer), 0 if buffer.is_inference() else buffer._version


def _make_room(module: nn.Module, key: str, value: torch.Tensor, *, same_strides: bool) -> None:
    """Training may have given a tensor another shape or type, which `load_state_dict` would refuse or cast."""
    parameter = module._parameters.get(key)
    own = module._buffers.get(key) if parameter is None else parameter
    if own is None:
        if key in module._buffers:
            module._buffers[key] = torch.empty_like(value)
        return
    other_strides = same_strides and is_plain(own) and dense(own).stride() != value.stride()
    if (own.shape, own.dtype) != (value.shape, value.dtype) or other_strides:
        room = torch.empty_like(value, device=own.device)
        if parameter is None:
            module._buffers[key] = room
        else:
            parameter.data, parameter.grad = room, None
