"""Tells whether other weights, such as an average, have been swapped in, at a cost that every step can bear.

A tensor's version counter cannot tell, since libraries swap through `.data`.
"""

from collections.abc import Sequence

import torch

from elf._base.checksums import digest
from elf._base.shards import local
from elf._base.tensors import is_plain

_PARAMETERS, _ELEMENTS = 4, 64


class SpotCheck:
    """Copies the start of a few trainable parameters, from the first to the last. It does not wait for a GPU."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        trainable = [each for each in parameters if each.requires_grad]
        places = {(len(trainable) - 1) * i // (_PARAMETERS - 1) for i in range(_PARAMETERS) if trainable}
        self._parameters = [trainable[place] for place in places]
        self._before = [each.clone() for each in self._spots()]

    def finds_a_change(self) -> bool:
        return digest(self._spots()) != digest(self._before)

    def _spots(self) -> list[torch.Tensor]:
        shards = (torch.atleast_1d(local(each).detach()) for each in self._parameters if is_plain(local(each)))
        return [each[(*[0] * (each.dim() - 1), slice(_ELEMENTS))] for each in shards if each.numel()]
