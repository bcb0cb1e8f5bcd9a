"""The weights that `prune` and `weight_norm` compute in a forward hook, and keep as plain attributes.

They are in no `state_dict`, yet pruning a layer again goes by them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm


class DerivedWeight(NamedTuple):
    path: str
    module: nn.Module
    attribute: str
    hook: Any

    def recompute(self) -> None:
        self.hook(self.module, ())


def derived_weights(model: nn.Module) -> Iterator[DerivedWeight]:
    for prefix, module in model.named_modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, BasePruningMethod | WeightNorm):
                name = hook.name if isinstance(hook, WeightNorm) else hook._tensor_name
                yield DerivedWeight(f"{prefix}.{name}".lstrip("."), module, name, hook)
