"""What elf needs of a model that FSDP2 has sharded, and of the default process group, which is its replica."""

import gc
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable_state import _module_state_mapping

from elf._base.shards import is_sharded
from elf_proto._errors import UsageError

_ONE_MESH = (
    "Under elf the default process group is one replica, and fully_shard spans exactly that, with no mesh or a 1-D "
    "one. For more copies of the model, start more replicas"
)


def sharding_of(model: nn.Module) -> "Sharding | None":
    """None for a whole model."""
    units = _units(model.modules())
    if not units and any(map(is_sharded, model.parameters())):
        raise UsageError("the model has DTensors that fully_shard has not made: elf has no tensor parallelism")
    if not units and _has_units_elsewhere():
        raise UsageError(
            "fully_shard has sharded another module, such as a teacher, but not the model, so nothing would keep their "
            "processes in step: shard the model too"
        )
    return Sharding(units) if units else None


def _units(modules: Iterable[nn.Module]) -> list[Any]:
    """By name, since importing FSDP is slow."""
    return [each for each in modules if any(kind.__name__ == "FSDPModule" for kind in type(each).__mro__)]


def _has_units_elsewhere() -> bool:
    if not (_units(_module_state_mapping) and dist.is_initialized() and dist.get_world_size() > 1):
        return False
    gc.collect()
    return bool(_units(_module_state_mapping))


class Sharding:
    """`units` are the modules that `fully_shard` was called on. `rank` and `size` are within the replica."""

    def __init__(self, units: Sequence[Any]) -> None:
        self.units, self.rank, self.size = units, dist.get_rank(), dist.get_world_size()
        self._groups = list(dict.fromkeys(group for unit in units for group in _parameter_groups(unit)))
        self._held_groups: list[Any] = []
        self.reshard()
        parameters = [each for unit in units for each in unit.parameters() if is_sharded(each)]
        if not parameters:
            raise UsageError("fully_shard has sharded no parameter of the model")
        for mesh in {each.device_mesh for each in parameters}:
            if mesh.mesh.tolist() != list(range(self.size)):
                what = "has several dimensions, as for HSDP or tensor parallelism" if mesh.ndim > 1 else "lacks ranks"
                raise UsageError(f"the model's mesh, {mesh.mesh.tolist()}, {what}. {_ONE_MESH}")
        if any(type(group.offload_policy).__name__ == "CPUOffloadPolicy" for group in self._groups):
            raise UsageError("elf sums gradients where they are computed: leave CPUOffloadPolicy out of fully_shard")
        self.mesh, self._device = parameters[0].device_mesh, parameters[0].device

    def hold(self, modules: Iterable[nn.Module]) -> None:
        """Those in `state=`, such as an average of the weights, are resharded with the model."""
        units = _units(each for module in modules for each in module.modules())
        self._held_groups = [group for unit in units for group in _parameter_groups(unit)]

    def reshard(self) -> None:
        """A forward pass with no backward pass leaves whole copies in the place of the root's parameters."""
        for group in (*self._groups, *self._held_groups):
            group.reshard()

    @property
    def is_gathered(self) -> bool:
        return any(group.is_unsharded for group in self._groups)

    def backward_order(self) -> dict[torch.Tensor, int]:
        """For each parameter, when its unit is likely to hand its gradients over: after all that it contains."""
        self.reshard()
        return {each: -place for place, unit in enumerate(self.units) for each in unit.parameters()}

    def require_sharded(self, parameters: Sequence[torch.Tensor], names: Sequence[str]) -> None:
        for name, parameter in zip(names, parameters, strict=True):
            if parameter.requires_grad and not is_sharded(parameter):
                raise UsageError(
                    f"the parameter {name} is trained but not sharded, so its gradient would be one process's alone: "
                    "call fully_shard on the root module too, and make the optimizer after that. After a forward pass "
                    "with no backward pass, call model.reshard() before you take its parameters"
                )

    def gradient_divisor(self) -> float:
        """FSDP divides the sum of its processes' gradients by this."""
        if not all(group.reduce_grads for group in self._groups):
            raise UsageError("leave set_requires_gradient_sync(False) out: micro_batch_size accumulates gradients")
        divisors = {group.gradient_divide_factor or self.size for group in self._groups}
        if len(divisors) > 1:
            raise UsageError("set_gradient_divide_factor differs from module to module: leave it out")
        return float(divisors.pop())

    @contextmanager
    def gradients_zeroed(self) -> Iterator[None]:
        """Before FSDP sums them. Scaling the loss by zero would let a NaN through."""
        with ExitStack() as hooks:
            for group in self._groups:
                for parameter in group.fsdp_params:
                    whole = getattr(parameter, "_unsharded_param", None)
                    if whole is not None and whole.requires_grad:
                        hooks.enter_context(whole.register_hook(torch.zeros_like))
            yield

    def exchange(self, value: Any) -> list[Any]:
        """Each process's value, as JSON carries it. It is a collective like FSDP's, and no failure interrupts it."""
        own = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        lengths = self._all_gather(torch.tensor([len(own)])).flatten().tolist()
        rows = self._all_gather(nn.functional.pad(own, (0, max(lengths) - len(own))))
        return [json.loads(row[:length].numpy().tobytes()) for row, length in zip(rows, lengths, strict=True)]

    def _all_gather(self, own: torch.Tensor) -> torch.Tensor:
        rows = [torch.empty_like(own, device=self._device) for _ in range(self.size)]
        dist.all_gather(rows, own.to(self._device))
        return torch.stack(rows).cpu()


def _parameter_groups(unit: Any) -> list[Any]:
    """In torch 2.11 a unit has one at most."""
    state = vars(unit._get_fsdp_state())  # noqa: SLF001
    return [group for group in state.get("_fsdp_param_groups", [state.get("_fsdp_param_group")]) if group]
