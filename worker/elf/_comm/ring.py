"""A sum on the CPU, passed round the control channel. Without gloo's threads it takes half of gloo's time."""

import torch

from elf._base.tensors import as_bytes
from elf._comm.control_channel import ControlChannel

_HOP_BYTES = 512 << 10  # so that what has arrived is added while it is still in the cache


def ring_sum(channel: ControlChannel, tensor: torch.Tensor, rank: int, size: int) -> None:
    """In place. Each chunk is summed on its way to one rank and then copied to the rest, so all get the same bits."""
    hop = _HOP_BYTES // tensor.element_size()
    arrived = tensor.new_empty(hop)
    for segment in tensor.view(-1).split(hop * size):
        chunks = segment.tensor_split(size)
        for turn in range(2 * (size - 1)):
            outgoing, incoming = chunks[(rank + turn) % size], chunks[(rank + turn + 1) % size]
            is_summing = turn < size - 1
            target = arrived[: len(incoming)] if is_summing else incoming
            channel.pass_on(as_bytes(outgoing).numpy().data, as_bytes(target).numpy().data)
            if is_summing:
                incoming.add_(target)
