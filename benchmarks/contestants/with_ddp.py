"""DistributedDataParallel, with its gradients as views of its buckets. For a sharded workload, HSDP."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import in_frameworks
from benchmarks.contestants import Commit, Seat, Terms
from benchmarks.workloads import Batch, Rig, collated


def coordinate(pipe: Connection, terms: Terms) -> None:
    pipe.send((terms.folder / "store").as_uri())


def connect(seat: Seat, device: torch.device) -> None:
    backend, gpu = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(backend, seat.address, rank=seat.number, world_size=seat.terms.workers, device_id=gpu)


def shard_over_replica(rig: Rig, seat: Seat, size: int) -> None:
    """For the elastic contestants, whose default process group is one replica."""
    replica, rank = divmod(seat.number, size)
    connect(
        Seat(replace(seat.terms, workers=size), (seat.terms.folder / f"replica-{replica}").as_uri(), rank), rig.device
    )
    rig.shard(dist.init_device_mesh(rig.device.type, (size,)))


def train(rig: Rig, seat: Seat) -> Iterator[Commit]:
    connect(seat, rig.device)
    yield from in_frameworks.train(rig, seat, is_elastic=False) if rig.workload.framework else loop(rig, seat)


def loop(rig: Rig, seat: Seat, first_step: int = 0) -> Iterator[Commit]:
    model, size = rig.model, dist.get_world_size()
    if shards := rig.workload.replica_size:
        rig.shard(dist.init_device_mesh(rig.device.type, (size // shards, shards), mesh_dim_names=("copy", "shard")))
    else:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step, batch in enumerate(batches(rig, dist.get_rank(), size, seat.shuffle), first_step):
        rig.optimizer.zero_grad()
        rig.loss(model, batch).backward()
        rig.optimizer.step()
        yield Commit(step, size)


def batches(rig: Rig, rank: int, size: int, shuffle: bool) -> Iterator[Batch]:
    sampler = DistributedSampler(rig.dataset, size, rank, shuffle)
    loader = DataLoader(rig.dataset, rig.workload.samples_each, sampler=sampler, collate_fn=collated, drop_last=True)
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader
