"""torchft, tuned for short pauses. Unless the workload is sharded, each worker is a replica group of one."""

from collections.abc import Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch.distributed as dist
import torchft
from torch.distributed.fsdp import FSDPModule
from torchft.coordination import LighthouseServer

from benchmarks.contestants import Commit, Seat, Terms
from benchmarks.contestants.with_ddp import batches, shard_over_replica
from benchmarks.workloads import Rig


def coordinate(pipe: Connection, terms: Terms) -> None:
    lighthouse = LighthouseServer(
        bind="127.0.0.1:0",
        min_replicas=terms.fewest,
        join_timeout_ms=100,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=round(terms.lease * 1000),
    )
    pipe.send(lighthouse.address())
    pipe.recv()


def train(rig: Rig, seat: Seat) -> Iterator[Commit]:
    def state_dict() -> dict[str, Any]:
        return {"model": rig.model.state_dict(), "optimizer": rig.optimizer.state_dict()}

    def load_state_dict(state: dict[str, Any]) -> None:
        rig.model.load_state_dict(state["model"])
        rig.optimizer.load_state_dict(state["optimizer"])

    terms, store = seat.terms, dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ports, size = [store.port], rig.workload.replica_size or 1
    if rig.workload.replica_size:
        shard_over_replica(rig, seat, size)
        dist.broadcast_object_list(ports)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=2 * terms.lease)),
        load_state_dict,
        state_dict,
        min_replica_size=1,
        timeout=timedelta(seconds=4 * terms.lease),
        rank=seat.number % size,
        world_size=size,
        store_addr="127.0.0.1",
        store_port=ports[0],
        lighthouse_addr=seat.address,
        replica_id=f"worker{seat.number // size}",
        init_sync=False,
        quorum_retries=100,
    )
    if rig.workload.replica_size:
        model = rig.model
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_all_reduce_hook(lambda gradients: manager.allreduce(gradients).wait())
    else:
        model = torchft.DistributedDataParallel(manager, rig.model, gradient_as_bucket_view=True)
    optimizer = torchft.Optimizer(manager, rig.optimizer)
    for batch in batches(rig, seat.number % terms.workers, terms.workers, seat.shuffle):
        committed = manager.batches_committed()
        optimizer.zero_grad()
        rig.loss(model, batch).backward()
        optimizer.step()
        if manager.batches_committed() > committed and not manager.errored():  # a joiner also loads that count
            yield Commit(manager.current_step() - 1, manager.num_participants() * size)
