"""Lets the gradients of a compiled model be sent while its backward pass is still running.

A compiled graph hands over all of its gradients at its end. For DDP, `torch.compile` therefore cuts a graph into pieces
of about a bucket each. It does so for any graph that it compiles while it finds a DDP module active.
The user must ask for that, since a cut can fail a graph, or turn a gradient of None into zeros.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from elf._sync import buckets


def split_compiled_graphs(enabled: bool) -> None:
    stand_in: Any = SimpleNamespace(bucket_bytes_cap=buckets.BUCKET_BYTES) if enabled else None
    DistributedDataParallel._active_ddp_module = stand_in  # noqa: SLF001


@contextmanager
def compiled_graphs_split(enabled: bool) -> Iterator[None]:
    split_compiled_graphs(enabled)
    try:
        yield
    finally:
        split_compiled_graphs(False)
