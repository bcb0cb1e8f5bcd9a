"""Choosing and watching a GPU: against a fake driver, and against a real one where there is a GPU."""

import warnings
from contextlib import closing

import pynvml
import pytest
import torch

import elf
from elf._base import gpu as _gpu
from elf._base.gpu import GpuMonitor
from elf_controller._cli.launcher import host
from elf_proto import elf_pb2 as pb

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("env", "index"),
    [
        ({}, 2),
        ({"LOCAL_RANK": ""}, 2),
        ({"SLURM_LOCALID": "4"}, 1),
        ({"LOCAL_RANK": " 0", "SLURM_LOCALID": "1"}, 0),
    ],
)
def test_the_device_follows_the_launcher_or_else_is_the_freest_and_stays(driver, monkeypatch, env, index):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert elf.device() == torch.device("cuda", index)
    driver.free["GPU-1"] = 0
    assert elf.device() == torch.device("cuda", index)
    assert driver.made_current == [torch.device("cuda", index)] * 2


def test_a_bad_local_rank_is_named(driver, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "first")
    with pytest.raises(elf.UsageError, match="LOCAL_RANK is 'first'"):
        elf.device()


def test_without_a_gpu_the_device_is_the_cpu(driver, capsys):
    _gpu.torch.cuda.is_available, _gpu.torch.cuda.device_count = lambda: False, lambda: 0
    assert (elf.device(), driver.made_current) == (torch.device("cpu"), [])
    with closing(GpuMonitor(elf.device())) as monitor:
        assert (monitor.read(), monitor.fault(), driver.open) == (None, None, 0)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("first_to_ask", [True, False])
def test_a_driver_that_is_too_old_is_warned_of_once(driver, capsys, first_to_ask):
    reason = "The NVIDIA driver on your system is too old (found version 11040)"

    def is_available():
        if first_to_ask:
            warnings.warn(f"CUDA initialization: {reason}", stacklevel=1)
        return False

    def init():
        raise RuntimeError(reason)

    _gpu.torch.cuda.is_available, _gpu.torch.cuda.init = is_available, init
    assert elf.device() == elf.device() == torch.device("cpu")
    [line] = capsys.readouterr().err.splitlines()
    assert "warning" in line and "using the CPU" in line and reason in line


@pytest.mark.parametrize("broken", ["nvmlInit", "nvmlDeviceGetHandleByUUID"])
def test_without_a_driver_all_else_works(driver, broken):
    driver.errors[broken] = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    assert elf.device() == CUDA
    with closing(GpuMonitor(CUDA)) as monitor:
        assert (monitor.read(), monitor.fault()) == (None, None)


@pytest.mark.parametrize(
    ("query", "lost"),
    [
        ("nvmlDeviceGetName", ["model"]),
        ("nvmlDeviceGetMemoryInfo", ["memory_used_bytes", "memory_total_bytes"]),
        ("nvmlDeviceGetUtilizationRates", ["load_percent"]),
        ("nvmlDeviceGetTemperature", ["temperature_celsius"]),
        ("nvmlDeviceGetTotalEccErrors", []),
        ("nvmlDeviceRegisterEvents", []),
    ],
)
def test_an_unsupported_query_costs_only_its_own_reading(driver, query, lost):
    driver.errors[query] = pynvml.NVML_ERROR_NOT_SUPPORTED
    expected = pb.Gpu(
        model="H100",
        uuid="GPU-2",
        memory_used_bytes=3,
        memory_total_bytes=10,
        load_percent=0,
        temperature_celsius=61,
    )
    for field in lost:
        expected.ClearField(field)
    with closing(GpuMonitor(CUDA)) as monitor:
        assert (monitor.read(), monitor.fault()) == (expected, None)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"xids": [13, 79]}, "GPU-2 reported Xid 79: it fell off the bus"),
        ({"ecc_errors": 4}, "GPU-2 reported an uncorrectable ECC error"),
        (
            {"errors": {"nvmlDeviceGetMemoryInfo": pynvml.NVML_ERROR_GPU_IS_LOST}},
            "GPU-2 can no longer be reached by its driver",
        ),
    ],
)
def test_only_new_faults_of_the_hardware_count_and_they_last(driver, trouble, reason):
    with closing(GpuMonitor(CUDA)) as monitor:
        driver.xids = [13, 31, 43, 45, 63]
        assert (monitor.fault(), driver.xids) == (None, [])
        vars(driver).update(trouble)
        assert [monitor.fault(), monitor.fault()] == [reason, reason]


@pytest.mark.gpu
def test_real_readings_agree_with_torch():
    device = elf.device()
    properties = torch.cuda.get_device_properties(device)
    held = torch.ones(2**30, dtype=torch.uint8, device=device)
    with closing(GpuMonitor(device)) as monitor:
        gpu = monitor.read()
        print(gpu, "watches for Xids:", monitor._events is not None, "ECC errors:", monitor._ecc_errors())
        assert monitor.fault() is None
    assert torch.cuda.current_device() == device.index
    assert gpu.model == properties.name
    assert gpu.uuid == f"GPU-{properties.uuid}" and gpu.uuid in host.visible_gpus()
    assert gpu.memory_total_bytes == pytest.approx(properties.total_memory, rel=0.05)
    assert held.nbytes < gpu.memory_used_bytes < gpu.memory_total_bytes
    assert gpu.HasField("load_percent") and gpu.load_percent <= 100
    assert 5 < gpu.temperature_celsius < 110
