"""Which GPUs the workers of `elf run` get, and what NCCL is told, on a driver that only lists GPUs."""

import json
import os
import signal
import uuid
from contextlib import ExitStack

import pytest

from elf_controller import create_controller
from support.launching import OWN
from support.operating import Background

DRIVER = """
class NVMLError(Exception): pass
def nvmlInit(): pass
def nvmlShutdown(): pass
def nvmlDeviceGetCount(): return {count}
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetUUID(handle): return f"GPU-{{handle}}-{unique}"
"""
SHOW = """
shown = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "OMP_", "CUDA_VISIBLE"))}
print("worker", json.dumps(shown | {"rank": RANK, "pid": os.getpid()}))
idle()
"""


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Installs that many, which no other test can claim."""
    for name in list(os.environ):
        if name.startswith(("NCCL_", "OMP_", "CUDA_VISIBLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda count: (tmp_path / "pynvml.py").write_text(DRIVER.format(count=count, unique=uuid.uuid4()))


@pytest.fixture
def start(script):
    path = script(SHOW)
    with ExitStack() as stack:
        yield lambda *options: stack.enter_context(Background("run", *options, path))


def workers(run, count=1):
    """In the order of their ranks, and of their starts."""
    return sorted(map(json.loads, run.expect(r"worker (\{.*\})", count)), key=lambda worker: worker["rank"])


def seats(run, count=1):
    """Each worker's rank, and whether it has a made-up host."""
    return [(worker["rank"], "NCCL_HOSTID" in worker) for worker in workers(run, count)]


@pytest.mark.parametrize(("options", "count"), [((), 2), (("-n", 5), 5)])
def test_one_worker_a_gpu_and_a_host_id_for_each_further_one(gpus, start, options, count):
    gpus(2)
    run = start(*options, *OWN)
    assert seats(run, count) == [(rank, rank >= 2) for rank in range(count)]
    seen = workers(run, count)
    assert len({worker["NCCL_HOSTID"] for worker in seen[2:]}) == count - 2
    assert {worker["OMP_NUM_THREADS"] for worker in seen} == {str(max(len(os.sched_getaffinity(0)) // count, 1))}
    assert not any({"NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES"} & set(each) for each in seen)


def test_launchers_that_start_together_spread_out_and_share_only_when_they_must(gpus, start):
    gpus(3)
    with create_controller() as controller:
        addresses = [controller.address, controller.address.replace("127.0.0.1", "localhost")] * 2
        runs = [start("-n", 1, "--controller", address) for address in addresses]
        assert sorted(seat for run in runs for seat in seats(run)) == [(0, False), (0, True), (1, False), (2, False)]


def test_another_job_takes_free_gpus_first_and_needs_no_host_id_on_the_rest(gpus, start):
    gpus(3)
    assert seats(start("-n", 2, *OWN), 2) == [(0, False), (1, False)]
    assert seats(start("-n", 2, *OWN), 2) == [(0, False), (2, False)]


def test_a_gpu_is_the_same_under_any_index(gpus, start, monkeypatch):
    gpus(3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert seats(start(*OWN)) == [(0, False)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    [worker] = workers(start("-n", 1, *OWN))
    assert (worker["rank"], worker["CUDA_VISIBLE_DEVICES"]) == (1, "2,1")


def test_a_gpu_is_kept_over_a_restart_and_freed_when_its_worker_or_launcher_is_gone(gpus, start):
    gpus(3)
    first = start("-n", 2, *OWN)
    leaver, crasher = workers(first, 2)
    os.kill(leaver["pid"], signal.SIGTERM)
    first.expect("worker ended")
    os.kill(crasher["pid"], signal.SIGKILL)
    assert [rank for rank, _ in seats(first, 3)] == [0, 1, 1]
    assert seats(start("-n", 2, *OWN), 2) == [(0, False), (2, False)]

    first.process.kill()
    first.wait()
    assert seats(start("-n", 1, *OWN)) == [(1, False)]


def test_on_a_hosts_only_gpu_all_launchers_choose_the_same_transport(gpus, start):
    gpus(1)
    first = start("-n", 1, *OWN)
    assert seats(first) == [(0, False)]
    second = start("-n", 2, "--controller", first.address())
    assert seats(second, 2) == [(0, True), (1, True)]
    for worker in workers(first) + workers(second, 2):
        assert (worker["NCCL_SOCKET_IFNAME"], worker["NCCL_IB_DISABLE"]) == ("lo", "1")


def test_a_users_settings_are_kept(gpus, start, monkeypatch):
    gpus(1)
    for name, value in {"NCCL_HOSTID": "mine", "NCCL_SOCKET_IFNAME": "eth7", "NCCL_IB_DISABLE": "0"}.items():
        monkeypatch.setenv(name, value)
    first, second = workers(start("-n", 2, *OWN), 2)
    assert first["NCCL_HOSTID"] == "mine" and second["NCCL_HOSTID"].startswith("mine-")
    for worker in (first, second):
        assert (worker["NCCL_SOCKET_IFNAME"], worker["NCCL_IB_DISABLE"]) == ("eth7", "0")
