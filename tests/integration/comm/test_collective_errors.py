"""Bad input and failures in a collective: each has an error that names it, and the next batch works."""

import re

import numpy as np
import pytest
import torch

import elf
from elf.testing import FaultPlan
from support.batches import assert_same, member, next_batch
from support.devices import also_on_fake_nccl
from support.harness import kill


def assert_works(worker, device):
    """Adds up the ranks in the open batch, and commits it."""
    total = worker.allreduce(torch.tensor([worker.rank + 1], device=device))
    assert total.item() == sum(range(worker.world_size + 1))
    next_batch(worker)


def assert_lost(worker):
    with pytest.raises(elf.CollectiveError):
        worker.barrier()
    assert not worker.end_batch()
    assert worker.begin_batch().should_continue


def refuse_each(actor):
    with member(actor) as worker:
        size, x = worker.world_size, torch.ones(2, device=actor.device)
        read_only = np.ones(2 * size, "float32")
        read_only.flags.writeable = False
        for call, arguments, cause in [
            (worker.allreduce, ([1, 2],), "must be a tensor or a NumPy array, not a list"),
            (worker.allreduce, (np.array(["a"]),), "must hold numbers or booleans, not <U1"),
            (worker.allreduce, (x.to_sparse(),), "must be a dense tensor"),
            (worker.allreduce, (read_only,), "the array is read-only"),
            (worker.allreduce, (x.expand(2, 2),), "several of its elements share their memory"),
            (worker.allreduce, (x, "mean"), "one of sum, prod, min, max, band, bor, bxor, not 'mean'"),
            (worker.allreduce, (x, "bor"), "bor is not defined for float32"),
            (worker.allreduce, (np.ones(2, "complex64"), "max"), "max is not defined for complex64"),
            (worker.broadcast, (x, size), f"root is {size}, but there are only {size} members"),
            (worker.broadcast, (x, -1), "root must be a whole number"),
            (worker.broadcast, ({"a": [print]}, worker.rank), "the value['a'][0] is a builtin_function_or_method"),
            (worker.checkpoint, (range(3),), "the value is a range"),
            (worker.allgather_v, (x, None, "tree"), "algorithm must be 'ring' or 'broadcast', not 'tree'"),
            *(
                (call, (x, out), cause)
                for call in (worker.allgather, worker.allgather_v)
                for out, cause in [
                    (read_only, "out is read-only"),
                    (x.new_ones(99), f"out is float32[99], but the result is float32[{2 * size}]"),
                    (np.ones(2 * size), "out holds float64, but the array holds float32"),
                ]
            ),
        ]:
            with pytest.raises(elf.UsageError, match=re.escape(cause)):
                call(*arguments)
        assert_same(worker.allgather(read_only), np.ones(2 * size * size, "float32"))
        assert_works(worker, actor.device)
        worker.finish()  # to the others, a member that just closes is a member lost
        return worker.step


@pytest.mark.parametrize("size", [1, 2])
def test_bad_arguments_are_refused_and_the_batch_goes_on(any_cluster, size):
    assert [worker.result() for worker in any_cluster.start(refuse_each, [{}] * size)] == [1] * size
    assert not any_cluster.events("recovery")


def differ(actor):
    with member(actor) as worker:
        size, is_odd = worker.world_size, worker.rank == 1

        def ones(*shape, dtype=torch.float32):
            return torch.ones(shape, dtype=dtype, device=actor.device)

        allreduce = (lambda: worker.allreduce(ones(4)), "allreduce(float32[4], sum)")
        broadcast = (lambda: worker.broadcast(ones(4)), "broadcast(float32[4], root=0)")
        gather = (lambda: worker.allgather_v(ones(1)), "allgather_v(float32['*'], ring)")
        for (usual, usual_text), (odd, odd_text) in [
            (allreduce, (worker.barrier, "barrier()")),
            (allreduce, (lambda: worker.allreduce(ones(100_000)), "allreduce(float32[100000], sum)")),
            (allreduce, (lambda: worker.allreduce(ones(4, dtype=torch.int32)), "allreduce(int32[4], sum)")),
            (allreduce, (lambda: worker.allreduce(ones(4), "max"), "allreduce(float32[4], max)")),
            (allreduce, (lambda: worker.checkpoint(1), "checkpoint()")),
            (broadcast, (lambda: worker.broadcast(ones(2)), "broadcast(float32[2], root=0)")),
            ((lambda: worker.broadcast("a"), "broadcast(a value, root=0)"), broadcast),
            ((broadcast[0], "broadcast(root=0)"), (lambda: worker.broadcast(ones(4), 1), "broadcast(root=1)")),
            (
                (lambda: worker.allgather(ones(2, 3)), "allgather(float32[2, 3])"),
                (lambda: worker.allgather(ones(3, 2)), "allgather(float32[3, 2])"),
            ),
            (gather, (lambda: worker.allgather_v(ones(1, 2)), "allgather_v(float32['*', 2], ring)")),
            (gather, (lambda: worker.allgather_v(ones(1), None, "broadcast"), "allgather_v(float32['*'], broadcast)")),
            (gather, (lambda: worker.allgather_v(ones(1), ones(9)), f"{gather[1]} into float32[9]")),
        ]:
            with pytest.raises(elf.CollectiveError) as caught:
                odd() if is_odd else usual()
            assert f"rank 0, 2: {usual_text}" in str(caught.value) and f"rank 1: {odd_text}" in str(caught.value)
            assert_lost(worker)
            assert_works(worker, actor.device)

        if not is_odd:
            with pytest.raises(elf.CollectiveError, match="rank 1: the end of the batch"):
                worker.allreduce(ones(4))
        assert not worker.end_batch()
        worker.begin_batch()
        assert_works(worker, actor.device)
        return size, worker.world_size, worker.step


@also_on_fake_nccl
def test_calls_that_differ_lose_the_batch_with_the_difference_named(any_cluster):
    assert [worker.result() for worker in any_cluster.start(differ, [{}] * 3)] == [(3, 3, 13)] * 3


def reduce_badly(actor):
    def interrupt(a, b):
        raise KeyboardInterrupt

    with member(actor) as worker:
        for rank, bad, kind, cause in [
            (1, lambda a, b: 1 / 0, elf.CollectiveError, "the reducer failed on rank 1: ZeroDivisionError"),
            (2, lambda a, b: a[:1], elf.CollectiveError, "must return an array of shape [3]"),
            (1, interrupt, KeyboardInterrupt, "allreduce failed on rank 1: KeyboardInterrupt"),
        ]:
            with pytest.raises(kind if worker.rank == rank else elf.CollectiveError) as caught:
                worker.allreduce(torch.ones(3, device=actor.device), bad if worker.rank == rank else torch.add)
            assert caught.type is KeyboardInterrupt or cause in str(caught.value)
            assert_lost(worker)
            assert_works(worker, actor.device)
        return worker.world_size


def test_a_reducer_that_fails_on_one_rank_is_named_on_all(any_cluster):
    assert [worker.result() for worker in any_cluster.start(reduce_badly, [{}] * 3)] == [3] * 3


def lose_a_peer(actor):
    with member(actor) as worker:

        def add(a, b):
            actor.at("reducing", 0)
            return a + b

        with pytest.raises(elf.CollectiveError, match="w1"):
            worker.allreduce(torch.ones(100_000, device=actor.device), add)
        assert_lost(worker)
        assert_works(worker, actor.device)
        return worker.world_size


@also_on_fake_nccl
def test_a_member_that_dies_inside_a_collective(any_cluster):
    a, _, c = any_cluster.start(lose_a_peer, [{}, {("reducing", 0): kill}, {}])
    assert a.result() == c.result() == 2


def follow_a_plan(actor):
    plan, device = FaultPlan(), actor.device
    calls = {
        "allreduce": lambda: worker.allreduce(torch.tensor(worker.rank + 1, device=device)).item(),
        "broadcast": lambda: worker.broadcast(f"from {worker.rank}"),
        "allgather": lambda: worker.allgather_v(torch.tensor([worker.rank], device=device))[0].tolist(),
        "checkpoint": lambda: worker.checkpoint(worker.step),
        "load_checkpoint": lambda: worker.load_checkpoint(),
    }
    for operation in calls:
        plan.on(operation, rank=0, outcomes=[False, True]).on(operation, rank=1, outcomes=[False])
        plan.on(operation, rank=2, outcomes=[True])
    plan.on("allreduce", rank=0, outcomes=[False])
    history = []
    with member(actor, faults=plan) as worker:
        for operation in ["allreduce"] * 2 + sorted([*calls] * 2, key=list(calls).index):
            try:
                result = calls[operation]()
            except elf.CollectiveError as error:
                assert "a scripted failure" in str(error)
                result = error
            committed = worker.end_batch()
            assert not (committed and isinstance(result, Exception))
            history.append(result if committed else "lost")
            worker.begin_batch()
    return history


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_scripted_failures_lose_the_batch_on_all_and_are_used_up_in_order(any_cluster, size):
    total = sum(range(size + 1))
    results = [total, total, "from 0", list(range(size)), None, (1, 4)]
    for worker in any_cluster.start(follow_a_plan, [{}] * size):
        assert worker.result() == [outcome for result in results for outcome in ("lost", result)]
