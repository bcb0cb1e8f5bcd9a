"""The settings that a script begins with. Two scripts that differ in one are two runs, and must not share a job."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elf_proto import elf_pb2 as pb

# These choose an implementation or hold no setting, and may differ with the hardware.
NO_SETTING = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "initial_lr"}
_VALUE_CHARS = 80


def settings_of(model: nn.Module, optimizers: Sequence[Optimizer], state: Mapping[str, Any]) -> list[pb.Trait]:
    leaves = Counter(type(module).__name__ for module in model.modules() if not module._modules)
    kinds = _text(f"{count} {name}" for name, count in sorted(leaves.items()))
    settings = [*_of_optimizers(optimizers), *_of_schedulers(state), *_of_layers(model)]
    traits = [pb.Trait(name=name, value=_text(values)) for name, values in settings]
    return [pb.Trait(name="the count of layers", value=kinds, advisory=True), *traits]


def _of_optimizers(optimizers: Sequence[Optimizer]) -> Iterator[tuple[str, list[Any]]]:
    for number, optimizer in enumerate(optimizers):
        if any(not isinstance(each, Mapping) or each.get("step", 1) for each in optimizer.state.values()):
            continue  # the script has trained with it or loaded it, so its settings may be those of any step
        groups = [group | {"lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
        owner = f"optimizer {number}" if len(optimizers) > 1 else "the optimizer"
        for key in groups[0] if groups else ():
            values = [] if key in NO_SETTING else [_plain(group.get(key)) for group in groups]
            if any(value is not None for value in values):
                yield f"{owner}'s {'learning rate, lr,' if key == 'lr' else key}", values


def _of_schedulers(state: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, holder in state.items():
        if isinstance(holder, LRScheduler) and getattr(holder, "last_epoch", 0) <= 0:
            yield f"the class of state[{name!r}]", [type(holder).__name__]
            for key, value in vars(holder).items():
                if not key.startswith("_") and key != "verbose" and _plain(value) is not None:
                    yield f"state[{name!r}].{key}", [_plain(value)]


def _of_layers(model: nn.Module) -> Iterator[tuple[str, list[Any]]]:
    """Such as a Dropout's p. Only torch's own layers, since an attribute of the user's may be a rank or a time."""
    values = defaultdict(list)
    for module in model.modules():
        if type(module).__module__.startswith("torch.nn."):
            for key, value in vars(module).items():
                if isinstance(value, float):
                    values[f"{type(module).__name__}.{key}"].append(_plain(value))
    yield from values.items()


def _plain(value: Any) -> str | None:
    """To twelve digits, since a host's maths library may round the last one otherwise."""
    if isinstance(value, bool | str):
        return str(value)
    if isinstance(value, int | float):
        return f"{value:.12g}"
    if getattr(value, "ndim", None) == 0:
        return _plain(value.item())
    if isinstance(value, tuple | list | Counter) and None not in (parts := [_plain(each) for each in value]):
        return f"({', '.join(map(str, parts))})"
    return None


def _text(values: Iterable[Any]) -> str:
    texts = list(map(str, values))
    text = ", ".join(texts[:1] if len(set(texts)) == 1 else texts)
    return text if len(text) <= _VALUE_CHARS else f"{text[:_VALUE_CHARS]}... ({zlib.crc32(text.encode()):08x})"
