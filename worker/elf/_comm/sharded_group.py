"""A generation of replicas that have several processes each.

The control channel spans all processes, so a ballot commits on every shard or on none. The back end joins only
counterparts: the processes that hold the same shard, one in each replica. Gradients and transfers go that way.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

from elf._base.tensors import as_bytes
from elf._comm.backends import Backend, build_backend
from elf._comm.group import Group


class ShardedGroup(Group):
    """Its sums and broadcasts are over all processes, as any group's are. They are for small tensors."""

    def _build_backend(self, store: Store, host: str) -> Backend | None:
        if self.replicas == 1:
            return None
        replica, shard = divmod(self.rank, self.replica_size)
        self._store = store  # torch holds only the C++ half of it
        return build_backend(PrefixStore(f"shard {shard}", store), replica, self.replicas, host, self._settings)

    def start_allreduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        assert op == dist.ReduceOp.SUM
        self.sum_on_channel(total := tensor.cpu())
        tensor.copy_(total)

    def wait(self, works: Sequence[Any]) -> None:
        super().wait([work for work in works if work is not None])

    def broadcast(self, tensor: torch.Tensor, root: int) -> None:
        memory = as_bytes(tensor)
        sent = self.exchange("a broadcast", memory.cpu().numpy().tobytes() if self.rank == root else b"")[root]
        memory.copy_(torch.frombuffer(bytearray(sent), dtype=torch.uint8))


class Counterparts:
    """What a reducer uses of a group, over the processes that hold this one's shard."""

    def __init__(self, group: Group) -> None:
        self.group, self.size, self.version, self.wait = group, group.replicas, group.version, group.wait
        self.ranks = range(group.rank % group.replica_size, group.size, group.replica_size)

    def start_allreduce(self, tensor: torch.Tensor) -> Any:
        return Group.start_allreduce(self.group, tensor)
