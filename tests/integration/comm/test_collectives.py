"""The collectives give known answers, on tensors and NumPy arrays, at 1, 2, 3 and 7 workers.

Starting processes costs more than a case does, so one job runs all the cases.
"""

import ctypes
import functools
import hashlib
import itertools
import os
import socket
import subprocess
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import elf
from support.batches import as_numpy, assert_same, makers, member, next_batch
from support.devices import FAKE_NCCL

NEW_USERS, NEW_NETWORK = 0x10000000, 0x40000000  # unshare(2)

ALGORITHMS = ("ring", "broadcast")
UFUNCS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}
INTEGERS = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
FLOATS = ["float16", "float32", "float64"]
PAIRS = [
    *((dtype, op) for dtype in INTEGERS for op in UFUNCS),
    *((dtype, op) for dtype in FLOATS for op in ("sum", "prod", "min", "max")),
    *((dtype, op) for dtype in ("complex64", "complex128") for op in ("sum", "prod")),
]

CASES = {}


def case(function):
    """Each rank runs `function(worker, device)` in a batch of its own. All must return the same."""
    CASES[function.__name__] = function
    return function


def sample(random, dtype, shape):
    """Integers over their whole range, which wrap round. Floats whose sums and products are exact in any order."""
    if dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    if "int" in dtype:
        return np.asarray(random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    values = random.choice([-2, -1, 0.5, 1, 2], (2, *shape))
    return np.asarray(values[0] + 1j * values[1] if "complex" in dtype else values[0], dtype)


def reduced(op, parts):
    with np.errstate(over="ignore"):
        return np.asarray(functools.reduce(UFUNCS[op], parts))


def strided(array):
    """The same values, in every other place of a larger array."""
    shape = (*array.shape, 2)
    view = (array.new_empty(shape) if isinstance(array, torch.Tensor) else np.empty(shape, array.dtype))[..., 0]
    view[...] = array
    return view


@case
def max_and_sum(worker, device):
    for make in makers(device):
        for op, modulus in [("max", 111), ("sum", 131)]:
            parts = [(np.arange(1000) * (r + 1) % modulus).astype("float32") for r in range(worker.world_size)]
            x = make(parts[worker.rank])
            assert worker.allreduce(x, op) is x
            assert_same(x, reduced(op, parts))


@case
def a_function_that_adds(worker, device):
    for make in makers(device):
        for length, value in [(13, 0.0), (1, 1.0), (314, 1.5)]:
            x = worker.allreduce(make(np.full(length, value)), lambda a, b: a + b)
            assert_same(x, np.full(length, value * worker.world_size))


@case
def a_function_is_folded_in_rank_order_on_whole_arrays(worker, device):
    parts = [np.array([[r + 1.0, 1], [2, r]]) for r in range(worker.world_size)]
    for make in makers(device):
        x = make(parts[worker.rank])

        def multiply(a, b, x=x):
            assert type(a) is type(b) is type(x) and len({getattr(each, "device", None) for each in (a, b, x)}) == 1
            return a @ b

        assert_same(worker.allreduce(x, multiply), functools.reduce(np.matmul, parts))
        assert_same(worker.allreduce(make(worker.rank), lambda a, b: a), np.array(0))
        digits = worker.allreduce(make(worker.rank + 1), lambda a, b: int(a) * 10 + int(b))
        assert int(digits) == int("1234567"[: worker.world_size])


@case
def bitwise_or(worker, device):
    x = np.zeros(worker.world_size, "uint32")
    x[worker.rank] = 0xFFFFFFFF
    for make in makers(device):
        assert_same(worker.allreduce(make(x), "bor"), np.full_like(x, 0xFFFFFFFF))


@case
def every_type_and_operation(worker, device):
    random, kinds = np.random.default_rng(0), makers(device)
    # On the CPU, short arrays do not go through the back end.
    lengths = (37, 16_411) if device.type == "cpu" else (37,)
    for index, (length, (dtype, op)) in enumerate(itertools.product(lengths, PAIRS)):
        parts = [sample(random, dtype, (length,)) for _ in range(worker.world_size)]
        make = kinds[(index + worker.rank) % len(kinds)]  # ranks need not agree on the kind of array
        assert_same(worker.allreduce(make(parts[worker.rank]), op), reduced(op, parts))


@case
def types_that_only_one_library_has(worker, device):
    parts = [np.array([1, -1, 1 + (r == 1), 0.5 * (r == 0)]) for r in range(worker.world_size)]
    for op in ("sum", "prod", "min", "max"):
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
            x = torch.from_numpy(parts[worker.rank]).float().to(device).to(dtype)
            assert_same(worker.allreduce(x, op).float().double(), reduced(op, parts))
        for dtype in (np.longdouble, ">f4"):
            assert_same(worker.allreduce(parts[worker.rank].astype(dtype), op), reduced(op, parts).astype(dtype))


@case
def sums_that_round_have_the_same_bits_on_every_rank(worker, device):
    parts = [torch.randn(20_011, generator=torch.Generator().manual_seed(r)) for r in range(worker.world_size)]
    bits = hashlib.sha256()
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        for length in (5, 20_011):
            x = worker.allreduce(parts[worker.rank][:length].to(device, dtype, copy=True)).cpu()
            exact = sum(part[:length].to(dtype).double() for part in parts)
            torch.testing.assert_close(x.double(), exact, rtol=0, atol=32 * torch.finfo(dtype).eps)
            bits.update(x.view(torch.uint8).numpy())
    return bits.hexdigest()


@case
def min_and_max_keep_a_nan_from_any_rank(worker, device):
    for make, op, length in itertools.product(makers(device), ("min", "max"), (8, 4096)):
        parts = np.arange(worker.world_size * length, dtype=float).reshape(-1, length)
        np.fill_diagonal(parts, np.nan)
        assert_same(worker.allreduce(make(parts[worker.rank]), op), reduced(op, parts))


@case
def broadcast_of_a_string(worker, device):
    for root in range(worker.world_size):
        for length in (0, 3, 100_000):
            text = "".join(chr(i % 126 + 1) for i in range(length))
            assert worker.broadcast(text if worker.rank == root else None, root) == text


@case
def broadcast_of_containers(worker, device):
    root = worker.world_size - 1
    plain = {"bytes": bytes(range(256)), 3: [1.5, None, ("é\0", True)]}
    tensors = [torch.arange(6, device=device).view(2, 3).T, torch.ones(3), torch.arange(300_000, device=device)]
    value = worker.broadcast([plain, tensors] if worker.rank == root else None, root)
    assert value[0] == plain
    torch.testing.assert_close(value[1], tensors, rtol=0, atol=0)
    assert worker.broadcast(None, root) is None


@case
def broadcast_of_an_array_to_members_with_and_without_one(worker, device):
    expected = np.arange(6.0).reshape(2, 3)
    for make in makers(device):
        x = make(expected * (worker.rank == 0))
        assert worker.broadcast(x) is x
        assert_same(x, expected)
        x = None if worker.rank == 1 else make(expected * (worker.rank == 0))
        value = worker.broadcast(x)
        assert value is x or (x is None and type(value) is type(make(expected)))
        assert_same(value, expected)


@case
def allgather_in_place(worker, device):
    rank, size = worker.rank, worker.world_size
    for make in makers(device):
        for length in (1, 8192):
            expected = np.concatenate([np.arange(r, r + length, dtype="int32") for r in range(size)])
            out = make(np.where(np.arange(size * length) // length == rank, expected, -1))
            assert worker.allgather(out[rank * length : (rank + 1) * length], out) is out
            assert_same(out, expected)


@case
def allgather_of_parts_large_enough_for_the_ring(worker, device):
    parts = [np.arange(1 << 20, dtype="int32") + r for r in range(worker.world_size)]
    assert_same(worker.allgather(parts[worker.rank]), np.concatenate(parts))


@case
def allgather_from_another_part_of_out(worker, device):
    parts = [np.arange(8192, dtype="int32") + r for r in range(worker.world_size)]
    for gather in (worker.allgather, worker.allgather_v):
        memory = torch.zeros(8192 * worker.world_size + 1, dtype=torch.int32, device=device)
        gather(memory[:8192].copy_(torch.from_numpy(parts[worker.rank])), memory[1:])
        assert_same(memory[1:], np.concatenate(parts))


def gather_both_ways(worker, device, counts):
    offsets = [sum(counts[:r]) for r in range(len(counts) + 1)]
    expected = np.repeat(np.arange(len(counts), dtype="int32"), counts)
    own = slice(*offsets[worker.rank : worker.rank + 2])
    for algorithm, make in zip(ALGORITHMS * 2, [makers(device)[0]] * 2 + [np.array] * 2, strict=True):
        data, found = worker.allgather_v(make(expected[own]), algorithm=algorithm)
        assert_same(data, expected)
        out = make(np.where(expected == worker.rank, expected, -1))
        data, found_in_place = worker.allgather_v(out[own], out, algorithm)
        assert data is out and found == found_in_place == offsets
        assert_same(out, expected)


@case
def allgather_v_of_one_value_a_rank(worker, device):
    gather_both_ways(worker, device, [1] * worker.world_size)


@case
def allgather_v_of_sizes_that_differ(worker, device):
    gather_both_ways(worker, device, [r + 1 for r in range(worker.world_size)])


@case
def allgather_v_with_an_empty_part(worker, device):
    gather_both_ways(worker, device, [65_536 * r for r in range(worker.world_size)])


@case
def empty_zero_dimensional_and_strided_arrays(worker, device):
    random = np.random.default_rng(1)
    for make in makers(device):
        for shape in [(), (0,), (3, 0), (2, 3), (3, 3000)]:
            parts = [sample(random, "int16", shape) for _ in range(worker.world_size)]
            joined = np.concatenate([np.atleast_1d(part) for part in parts])
            x, y, z = (strided(make(parts[worker.rank])) for _ in range(3))
            out = strided(make(np.zeros_like(joined)))
            worker.allgather(x, out)
            assert_same(out, joined)
            assert_same(worker.allgather_v(x)[0], joined)
            assert_same(worker.allreduce(x), reduced("sum", parts))
            assert_same(worker.allreduce(y, lambda a, b: a ^ b), reduced("bxor", parts))
            assert_same(worker.broadcast(z), parts[0])


@case
def parameters_and_inference_tensors(worker, device):
    size = worker.world_size
    parameter = torch.ones(2, 3, device=device, requires_grad=True)
    assert_same(worker.allreduce(parameter), np.full((2, 3), size, "float32"))
    assert not worker.allgather(parameter).requires_grad

    def use(x, out):
        assert (worker.allreduce(x) == size).all()
        assert (worker.allreduce(x, torch.maximum) == size).all()
        assert (worker.broadcast(x) == size).all()
        assert worker.allgather(x, out).tolist() == worker.allgather_v(x)[0].tolist() == [size] * len(x) * size

    with torch.inference_mode():
        use(torch.ones(9000, dtype=torch.int16, device=device), None)
        x, out = torch.ones(9000, dtype=torch.int16, device=device), torch.zeros(9000 * size, dtype=torch.int16)
    use(x, out)


@case
def random_calls_agree_with_numpy(worker, device):
    random, rank, size = np.random.default_rng(worker.world_size), worker.rank, worker.world_size
    for _ in range(20):
        dtype, op = PAIRS[random.integers(len(PAIRS))]
        shape = tuple(random.choice([0, 1, 2, 3, 17, 41], random.integers(4), p=[0.05, 0.15, 0.2, 0.2, 0.2, 0.2]))
        make, gaps = random.choice(makers(device), size)[rank], random.random(size)[rank] < 0.3

        def own(parts, make=make, gaps=gaps):
            return strided(make(parts[rank])) if gaps else make(parts[rank])

        parts, root = [sample(random, dtype, shape) for _ in range(size)], random.integers(size)
        assert_same(worker.allreduce(own(parts), op), reduced(op, parts))
        assert_same(worker.broadcast(own(parts), root), parts[root])
        assert_same(worker.allgather(own(parts)), np.concatenate([np.atleast_1d(part) for part in parts]))
        parts = [sample(random, dtype, (rows, *shape)) for rows in random.integers(4, size=size)]
        data, offsets = worker.allgather_v(own(parts), algorithm=str(random.choice(ALGORITHMS)))
        assert_same(data, np.concatenate(parts))
        assert_same(as_numpy(data)[offsets[root] : offsets[root + 1]], parts[root])


def run_cases(actor, names):
    with member(actor) as worker:
        for name in names:
            try:
                actor.tell(name, (True, CASES[name](worker, actor.device)))
            except Exception:
                actor.tell(name, (False, traceback.format_exc()))
            worker.begin_batch()
        next_batch(worker)
        worker.finish()  # to the others, a member that just closes is a member lost
        return worker.world_size


def assert_passed(workers, name):
    outcomes = [worker.wait_for(name) for worker in workers]
    assert all(passed for passed, _ in outcomes), "\n".join(text for passed, text in outcomes if not passed)
    assert len({value for _, value in outcomes}) == 1, name


def assert_all_pass(cluster, size):
    workers = cluster.start(run_cases, [{}] * size, list(CASES))
    for name in CASES:
        assert_passed(workers, name)
    assert [worker.result() for worker in workers] == [size] * size
    assert not cluster.events("recovery")


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_every_case(any_cluster, size):
    assert_all_pass(any_cluster, size)


def test_every_case_on_the_fake_nccl(make_cluster):
    assert_all_pass(make_cluster(device=FAKE_NCCL), 3)


def with_small_buffers(actor):
    """Moves this process to a network of its own, and runs its workers on threads. False if that is not allowed."""
    user = os.getuid()
    if ctypes.CDLL(None).unshare(NEW_USERS | NEW_NETWORK):
        return False
    Path("/proc/self/uid_map").write_text(f"0 {user} 1")
    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "1500"], env={"PATH": "/usr/sbin:/usr/bin"}, check=True)
    for name in ("tcp_rmem", "tcp_wmem"):
        Path("/proc/sys/net/ipv4", name).write_text("4096 4096 4096")
    with socket.socket() as probe:
        assert probe.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) == 4096

    def work(controller, size):
        with member(actor, controller=controller, initial_workers=size) as worker:
            allgather_in_place(worker, actor.device)
            gather_both_ways(worker, actor.device, [8192] * size)
            assert worker.broadcast("long" * 8192) == "long" * 8192
            return worker.end_batch()

    for size in (2, 3, 7):
        with elf.create_controller() as controller, ThreadPoolExecutor(size) as threads:
            assert all(threads.map(work, [controller] * size, [size] * size))
    return True


def test_segments_arrive_whole_through_socket_buffers_of_4_kib(cluster):
    if not cluster.spawn(with_small_buffers).result():
        pytest.skip("this user cannot make a network namespace")
