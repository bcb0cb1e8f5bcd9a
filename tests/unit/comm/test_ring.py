"""Sums round the control channel, among threads on loopback."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

from elf._base.settings import resolve
from elf._comm import group as group_module
from elf._comm.control_channel import ControlChannel
from elf._comm.group import CallMismatch, Group, GroupCallbacks
from elf_proto import elf_pb2 as pb
from elf_proto._errors import CollectiveError
from support.harness import DEADLINE


@contextmanager
def members(size):
    """Yields a function that has each rank sum its tensor, and returns their futures."""
    store, built = dist.HashStore(), queue.SimpleQueue()
    callbacks = GroupCallbacks(lambda _, failure: built.put(failure), Mock())
    groups = [Group(pb.Seat(generation=1, rank=rank, size=size), resolve(), None, callbacks) for rank in range(size)]

    def step(group, tensor):
        group.sum_on_channel(tensor)
        return group.exchange("the next call", b"%d" % group.rank)

    with patch.object(group_module, "build_backend", return_value=None), ThreadPoolExecutor(size) as threads:
        try:
            for group in groups:
                group.start(store, "127.0.0.1", DEADLINE)
            assert not any(built.get(timeout=DEADLINE) for _ in groups)
            yield lambda tensors: [threads.submit(step, *pair) for pair in zip(groups, tensors, strict=True)]
        finally:
            for group in groups:
                group.abort("the test is over")


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_all_get_the_sum_and_can_go_on(size, dtype):
    generator = torch.Generator().manual_seed(0)
    with members(size) as start:
        for shape in [(1,), (size + 1, 2), (40_001,), (1_400_003,)]:
            tensors = [torch.randint(-20, 20, shape, generator=generator).to(dtype) for _ in range(size)]
            total = sum(tensors)
            for future, tensor in zip(start(tensors), tensors, strict=True):
                assert future.result(DEADLINE) == [b"%d" % rank for rank in range(size)]
                assert torch.equal(tensor, total)


def test_all_round_alike():
    tensors = list(torch.randn(3, 500_000, generator=torch.Generator().manual_seed(0)))
    with members(3) as start:
        assert all(future.result(DEADLINE) for future in start(tensors))
    assert torch.equal(tensors[0], tensors[1]) and torch.equal(tensors[0], tensors[2])


@pytest.mark.parametrize("other", [torch.ones(9), torch.ones(8, dtype=torch.int32)], ids=["size", "type"])
def test_tensors_that_differ_are_an_error(other):
    with members(2) as start:
        for future in start([torch.ones(8), other]):
            assert isinstance(future.exception(DEADLINE), CallMismatch)


def test_an_interruption_ends_it_for_all():
    pass_on = ControlChannel.pass_on

    def interrupt_rank_1(channel, *memory):
        if channel._rank == 1:
            raise KeyboardInterrupt
        pass_on(channel, *memory)

    with members(3) as start, patch.object(ControlChannel, "pass_on", interrupt_rank_1):
        errors = [type(future.exception(DEADLINE)) for future in start([torch.ones(9) for _ in range(3)])]
    assert errors == [CollectiveError, KeyboardInterrupt, CollectiveError]
