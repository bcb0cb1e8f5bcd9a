"""How a launcher's workers fit on its host."""

import socket
import uuid
from contextlib import closing

import pytest

from elf_controller._cli.launcher import host
from elf_proto import elf_pb2 as pb
from elf_proto._address import Address
from elf_proto._errors import UsageError


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("", []), ("-1", []), ("2, 0", [2, 0]), ("1,7,0", [1]), ("GPU-c", [2]), ("GPU-", []), ("0,", [0])],
)
def test_cuda_visible_devices(monkeypatch, setting, expected):
    gpus = ["GPU-aa", "GPU-bb", "GPU-cc"]
    monkeypatch.setattr(host, "_installed_gpus", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert host.visible_gpus() == [gpus[index] for index in expected]


@pytest.mark.parametrize(("count", "expected"), [(1, ([1], 4, [])), (2, ([1, 3], 3, [])), (3, ([1, 3, 0], 2, [0]))])
def test_added_workers_take_the_gpus_and_cores_that_the_job_leaves_free(monkeypatch, count, expected):
    def worker(gpu, host, state="training"):
        return pb.WorkerInfo(host=host, state=state, telemetry=pb.Telemetry(gpu=pb.Gpu(uuid=gpu)))

    a, b, c, _ = gpus = [f"GPU-{uuid.uuid4()}" for _ in range(4)]
    monkeypatch.setattr(host, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(host, "_cores", lambda: 12)
    here = socket.gethostname()
    others = [worker(a, here), worker(c, here), worker(b, here, "silent"), worker("z", "elsewhere")]
    placement = host.Placement(count, Address("127.0.0.1", 5), "job", others)
    with closing(placement.seats) as seats:
        assert (placement.ranks, placement.threads, list(filter(seats.shares, placement.ranks))) == expected


@pytest.mark.parametrize(
    ("gpus", "controller", "env", "on_loopback"),
    [
        (1, "127.0.0.1", {}, True),
        (1, "localhost", {"ELF_HOST": "::1"}, True),
        (1, "node0", {}, False),
        (1, "127.0.0.1", {"ELF_HOST": "192.0.2.7"}, False),
        (1, "127.0.0.1", {"NCCL_NET": "IB"}, False),
        (2, "127.0.0.1", {"CUDA_VISIBLE_DEVICES": "0"}, False),
        (0, "127.0.0.1", {}, False),
    ],
)
def test_nccl_is_kept_on_loopback_only_if_no_member_can_be_elsewhere(monkeypatch, gpus, controller, env, on_loopback):
    monkeypatch.setattr(host, "_installed_gpus", lambda: [f"GPU-{index}" for index in range(gpus)])
    monkeypatch.setattr(host.os, "environ", env)
    assert bool(host.nccl_network(Address(controller, 5))) == on_loopback


def test_a_wildcard_address_becomes_one_that_peers_can_reach(monkeypatch):
    wildcard = Address("0.0.0.0", 5)
    monkeypatch.delenv("ELF_HOST", raising=False)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "192.0.2.7")
    assert host.advertised_address(wildcard) == ("192.0.2.7", 5)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    with pytest.raises(UsageError, match="ELF_HOST"):
        host.advertised_address(wildcard)
    assert host.advertised_address(Address("own-name", 5)).is_loopback  # so no one is told to come from another host
    monkeypatch.setenv("ELF_HOST", "2001:db8::7")
    assert host.advertised_address(wildcard) == ("2001:db8::7", 5)
