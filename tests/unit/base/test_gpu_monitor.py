"""Choosing and watching a GPU: against a fake driver, and against a real one where there is a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pynvml
import pytest
import torch

import elf
from elf._base import gpu as _gpu
from elf._base.gpu import GpuMonitor
from elf_controller._cli.client import AdminClient
from elf_controller._cli.launcher import host
from elf_proto import elf_pb2 as pb
from support.operating import SECONDS, fetch, job_info, until

CUDA = torch.device("cuda", 0)


class Driver:
    """Stands in for pynvml's functions. `errors` makes those that it names fail with a code."""

    def __init__(self):
        self.free = {"GPU-0": 5, "GPU-1": 9, "GPU-2": 7}
        self.xids, self.ecc_errors, self.errors, self.open = [], 3, {}, 0

    def __getattribute__(self, name):
        if name.startswith("nvml") and name in self.errors:
            code = self.errors[name]

            def fail(*_):
                raise pynvml.NVMLError(code)

            return fail
        return super().__getattribute__(name)

    def __getattr__(self, name):
        return getattr(pynvml, name)

    def nvmlInit(self):
        self.open += 1

    def nvmlShutdown(self):
        self.open -= 1

    def nvmlEventSetCreate(self):
        self.open += 1
        return object()

    def nvmlEventSetFree(self, events):
        self.open -= 1

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        assert kinds == pynvml.nvmlEventTypeXidCriticalError

    def nvmlEventSetWait_v2(self, events, milliseconds):
        assert milliseconds == 0
        if not self.xids:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(eventData=self.xids.pop(0))

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return uuid

    def nvmlDeviceGetUUID(self, handle):
        return handle

    def nvmlDeviceGetName(self, handle):
        return "H100"

    def nvmlDeviceGetMemoryInfo(self, handle):
        return SimpleNamespace(free=self.free[handle], used=10 - self.free[handle], total=10)

    def nvmlDeviceGetUtilizationRates(self, handle):
        return SimpleNamespace(gpu=0)

    def nvmlDeviceGetTemperature(self, handle, sensor):
        return 61

    def nvmlDeviceGetTotalEccErrors(self, handle, kind, since):
        return self.ecc_errors


@pytest.fixture
def driver(monkeypatch):
    """Three GPUs, which CUDA numbers otherwise than NVML. Only `_gpu` sees them."""
    driver = Driver()
    driver.made_current = []
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 3,
        get_device_properties=lambda index: SimpleNamespace(uuid="201"[index]),
        set_device=driver.made_current.append,
    )
    monkeypatch.setattr(_gpu, "pynvml", driver)
    monkeypatch.setattr(_gpu, "torch", SimpleNamespace(device=torch.device, cuda=cuda))
    for name in ("LOCAL_RANK", "SLURM_LOCALID"):
        monkeypatch.delenv(name, raising=False)
    _gpu._choose.cache_clear()
    yield driver
    _gpu._choose.cache_clear()
    assert driver.open == 0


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


def test_without_a_gpu_the_device_is_the_cpu(driver):
    _gpu.torch.cuda.is_available = lambda: False
    assert (elf.device(), driver.made_current) == (torch.device("cpu"), [])
    with closing(GpuMonitor(elf.device())) as monitor:
        assert (monitor.read(), monitor.fault(), driver.open) == (None, None, 0)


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


def train(controller, name, stop, device="cpu", **options):
    model = torch.nn.Linear(1, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with elf.Trainer(model, optimizer, controller=controller, name=name, **options) as trainer:
        for step in trainer.steps(torch.ones(8, 1), batch_size=8, max_steps=10**9):
            for x in step:
                step.backward(model(x).square().mean())
            optimizer.step()
            if stop.is_set():
                break
    return trainer.is_leader


@pytest.mark.parametrize("healthy", [1, 0])
def test_a_worker_whose_gpu_fails_leaves_with_the_reason_and_saves_nothing(driver, monkeypatch, tmp_path, healthy):
    devices = iter([CUDA])  # the first worker gets the fake GPU, though all train on the CPU
    monkeypatch.setattr("elf._client.watchdog.GpuMonitor", lambda device: GpuMonitor(next(devices, device)))
    stop = threading.Event()
    with elf.create_controller(lease=600) as controller, ThreadPoolExecutor() as pool:
        try:
            sick = pool.submit(train, controller, "sick", stop, checkpoint_dir=tmp_path)
            until(lambda: any(w.telemetry.gpu.model == "H100" for w in job_info(controller.address).workers))
            others = [pool.submit(train, controller, "well", stop) for _ in range(healthy)]
            until(lambda: (job := job_info(controller.address)).step and job.members == 1 + healthy)
            driver.xids.append(48)
            with pytest.raises(elf.ElfError, match="Xid 48"):
                sick.result(SECONDS)
            with pytest.raises(elf.CheckpointError):
                elf.load_checkpoint(tmp_path)
        finally:
            stop.set()
        assert [other.result(SECONDS) for other in others] == [True] * healthy
        with closing(AdminClient(controller.address)) as client:
            [failure] = [event for event in client.events("") if event.kind == "failure"]
    assert (failure.worker, failure.cause) == ("sick", "gpu")
    assert failure.reason == "GPU-2 reported Xid 48: a double-bit ECC error"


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


@pytest.mark.gpu
def test_real_readings_reach_the_metrics():
    stop = threading.Event()
    with elf.create_controller(http="127.0.0.1:0") as controller, ThreadPoolExecutor() as pool:
        worker = pool.submit(train, controller, "w", stop, elf.device())
        try:
            until(lambda: "elf_gpu_temperature_celsius{" in fetch(f"http://{controller.http_address}/metrics")[1])
        finally:
            stop.set()
        assert worker.result(SECONDS)
