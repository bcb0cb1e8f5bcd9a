"""Building a group on loopback: strangers at its ports, surveys, and whose fault a failure is."""

import json
import os
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

from elf._base.settings import resolve
from elf._comm import group as group_module
from elf._comm.group import Group, GroupCallbacks
from elf_proto import elf_pb2 as pb
from elf_proto._errors import ControllerError
from support.harness import DEADLINE, wait_until

HOST = "127.0.0.1"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def store():
    return dist.HashStore()


@pytest.fixture
def start(stack, store):
    """Starts one rank. Its `outcome` is a future of its build's failure."""

    def start(rank, size=2, patience=10 * DEADLINE, survey=False):
        outcome, told = Future(), []
        callbacks = GroupCallbacks(lambda _, failure: outcome.set_result(failure), Mock(), lambda _, r: told.append(r))
        group = Group(pb.Seat(generation=1, rank=rank, size=size, survey=survey), resolve(), None, callbacks)
        group.outcome, group.told = outcome, told
        group.start(store, HOST, patience)
        stack.callback(group.freed, DEADLINE)
        stack.callback(group.abort, "the test is over")
        return group

    return start


def failures(*groups):
    return [group.outcome.result(DEADLINE) for group in groups]


def descriptors():
    return set(os.listdir("/proc/self/fd"))


def listening_ports():
    """Of this process."""
    links = {os.path.realpath(f"/proc/self/fd/{number}").rpartition("/")[2] for number in descriptors()}
    with open("/proc/self/net/tcp") as table:
        rows = [line.split() for line in table]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links}


# Strangers


@pytest.mark.parametrize("says", [b"", b"\r\n", b"GET /health HTTP/1.1\r\n\r\n"], ids=["nothing", "little", "http"])
def test_strangers_at_the_control_channel_hold_up_no_build_and_are_all_dropped(start, store, stack, says):
    first = start(0)
    address = tuple(json.loads(store.get("mesh/0"))[:2])
    for _ in range(150):
        socket.create_connection(address, DEADLINE).close()
    strangers = [stack.enter_context(socket.create_connection(address, DEADLINE)) for _ in range(100)]
    for stranger in strangers:
        stranger.sendall(says)
    assert failures(start(1), first) == [None, None]
    for stranger in strangers:
        with suppress(ConnectionResetError):
            assert stranger.recv(1) == b""


def test_a_built_group_accepts_no_stranger_and_still_works(start, stack):
    others = listening_ports()
    groups = start(0), start(1)
    assert failures(*groups) == [None, None]
    ports = listening_ports() - others
    assert len(ports) == 2  # gloo's, each of which would keep a descriptor for every connection
    for port in ports:
        with pytest.raises(TimeoutError):
            socket.create_connection((HOST, port), 0.1)
    tensors = torch.ones(1), torch.ones(1)
    works = [group.start_allreduce(tensor) for group, tensor in zip(groups, tensors, strict=True)]
    for group, work in zip(groups, works, strict=True):
        group.wait([work])
    assert tensors == (2, 2)


# Surveys


def test_a_survey_of_a_sound_network_finds_nothing(start):
    groups = [start(rank, 3, survey=True) for rank in range(3)]
    assert failures(*groups) == [None] * 3
    assert [group.told[-1] for group in groups] == [[]] * 3


def test_a_worker_that_makes_no_survey_builds_with_those_that_do(start):
    assert failures(*[start(rank, 3, survey=rank > 0) for rank in range(3)]) == [None] * 3


def test_a_survey_lists_all_that_it_cannot_reach(start, store, stack):
    """Rank 3 has promised nothing, so that it refuses says nothing about the network."""
    closed = stack.enter_context(socket.socket())
    closed.bind((HOST, 0))
    for rank in (1, 2, 3):
        store.set(f"mesh/{rank}", json.dumps([*closed.getsockname(), ""]))
    for rank in (1, 2):
        store.set(f"survey/{rank}", "1")
    group = start(0, 4, patience=1, survey=True)
    (failure,) = failures(group)
    assert (failure.cause, failure.suspect, group.told[-1]) == (pb.Failure.UNREACHABLE, 1, [1, 2])


# Whose fault


@pytest.fixture
def build_backend():
    with patch.object(group_module, "build_backend") as mock, patch.object(group_module, "_SYMPTOM_SECONDS", 0):
        yield mock


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (dist.DistBackendError("NCCL error\nLast error:\nDuplicate GPU detected"), pb.Failure.OWN),
        (AttributeError("module 'torch.distributed' has no attribute 'ProcessGroupNCCL'"), pb.Failure.OWN),
        (dist.DistBackendError("NCCL error\nncclRemoteError: A call failed"), pb.Failure.PEER),
        (dist.DistBackendError("retrieving ncclUniqueId from [0] via c10d key-value store"), pb.Failure.PEER),
        (RuntimeError("Gloo connectFullMesh failed with Connection closed by peer"), pb.Failure.PEER),
        (ControllerError("generation 1 is over"), pb.Failure.PEER),
    ],
)
def test_a_back_ends_error_is_kept_whole_and_put_down_to_its_cause(start, build_backend, error, cause):
    build_backend.side_effect = error
    for failure in failures(start(0), start(1)):
        assert (failure.cause, failure.reason) == (cause, str(error).replace("\n", " "))


def test_whatever_it_says_it_is_a_symptom_if_a_peer_is_gone(start, build_backend):
    def build(store, rank, *_):
        if rank == 0:
            peer.result(DEADLINE).outcome.result(DEADLINE)
            peer.result().abort("it dies")
            assert peer.result().freed(DEADLINE)
        raise RuntimeError("an internal error")

    build_backend.side_effect, peer = build, Future()
    peer.set_result(start(1))
    (failure,) = failures(start(0))
    assert (failure.cause, failure.reason) == (pb.Failure.PEER, "rank 1 closed its connection")


def test_nobody_enters_the_back_ends_build_while_a_peer_loads(start, build_backend):
    """That build could not be interrupted."""
    loading, loaded = Future(), Future()

    def load(_device):
        if threading.current_thread() is loading.result(DEADLINE)._thread:
            loaded.result(DEADLINE)
            raise RuntimeError("no kernel image")
        loaded.set_result(None)

    with patch.object(group_module, "load_backend", load):
        healthy, broken = start(0), start(1)
        loading.set_result(broken)
        assert failures(broken)[0].cause == pb.Failure.OWN
        broken.abort("it has failed")
        assert failures(healthy)[0].cause == pb.Failure.PEER
    build_backend.assert_not_called()


def test_an_error_that_all_have_found_is_raised_once_all_have(start, build_backend):
    early, late = start(0), start(1)
    assert failures(early, late) == [None, None]
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(early.raise_together, KeyError())
        wait_until(lambda: early.waiting or first.done())
        assert not first.done()
        with pytest.raises(KeyError):
            late.raise_together(KeyError())
        assert isinstance(first.exception(DEADLINE), KeyError)
