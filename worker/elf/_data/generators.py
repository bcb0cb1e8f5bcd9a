"""Random generators that a dataset keeps for itself. elf seeds only the global ones."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_DEPTH = 4  # such as a Subset's dataset's transform's list's members
_MOST_ITEMS = 32  # a longer list holds samples


@contextmanager
def generators_kept(dataset: Any, on_draw: Callable[[str], None]) -> Iterator[None]:
    """Puts their states back afterwards. `on_draw` gets the path of each that was used."""
    found = [(path, each, _get_state(each)) for path, each in _find(dataset, "dataset", _DEPTH)]
    try:
        yield
    finally:
        for path, generator, state in found:
            if not _are_equal(_get_state(generator), state):
                _set_state(generator, state)
                on_draw(path)


def _find(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.random.Generator | np.random.RandomState | torch.Generator) or type(value) is random.Random:
        if value is not torch.default_generator and value is not np.random.mtrand._rand:
            yield path, value
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value if len(value) <= _MOST_ITEMS else ()):
            yield from _find(item, f"{path}[{index}]", depth - 1)
    elif depth and type(value).__dictoffset__ and not isinstance(value, type | type(random)):
        for name, item in vars(value).items():
            yield from _find(item, f"{path}.{name}", depth - 1)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _are_equal(first: Any, second: Any) -> bool:
    return torch.equal(first, second) if isinstance(first, torch.Tensor) else repr(first) == repr(second)
