"""A worker reports its GPU's readings, and leaves when that GPU fails. These workers are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import elf
from elf._base.gpu import GpuMonitor
from elf._client.watchdog import GpuHealth
from elf_controller._cli.client import AdminClient
from support.operating import SECONDS, fetch, job_info, until
from support.regression import saved_steps

CUDA = torch.device("cuda", 0)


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


def failures(controller):
    with closing(AdminClient(controller.address)) as client:
        return [event for event in client.events("") if event.kind == "failure"]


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
        [failure] = failures(controller)
    assert (failure.worker, failure.cause) == ("sick", "gpu")
    assert failure.reason == "GPU-2 reported Xid 48: a double-bit ECC error"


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


@pytest.fixture
def controller(driver, monkeypatch):
    """Its workers have the fake GPU, and no periodic check, which could find a fault before the one under test."""
    monkeypatch.setattr("elf._client.watchdog.GpuMonitor", lambda device: GpuMonitor(CUDA))
    monkeypatch.setattr(GpuHealth, "is_due", lambda health: False)
    with elf.create_controller(lease=600) as controller:
        yield controller


def train_into_trouble(controller, trouble, **options):
    """Six steps, with a call of `trouble()` in step 3."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with elf.Trainer(model, optimizer, controller=controller, **options) as trainer:
        for step in trainer.steps(torch.ones(8, 1), batch_size=8, max_steps=6):
            for x in step:
                if step.index == 3:
                    trouble()
                step.backward(model(x).square().mean())
            optimizer.step()


@pytest.mark.parametrize(("xids", "cause", "saved"), [([79], "gpu", []), ([], "exception", [3])], ids=["sick", "well"])
def test_an_exception_is_put_down_to_the_gpu_if_that_has_failed(driver, controller, tmp_path, xids, cause, saved):
    def crash():
        driver.xids += xids
        raise RuntimeError("CUDA error: unspecified launch failure")

    with pytest.raises(RuntimeError, match="launch failure"):
        train_into_trouble(controller, crash, checkpoint_dir=tmp_path)
    assert [failure.cause for failure in failures(controller)] == [cause]
    assert saved_steps(tmp_path) == saved


def test_no_checkpoint_is_written_from_a_gpu_that_has_just_failed(driver, controller, tmp_path):
    with pytest.raises(elf.ElfError, match="Xid 48"):
        train_into_trouble(controller, lambda: driver.xids.append(48), checkpoint_dir=tmp_path, checkpoint_every=2)
    assert saved_steps(tmp_path) == [2]


def test_no_final_checkpoint_is_written_from_a_gpu_that_has_just_failed(driver, controller, tmp_path):
    with pytest.raises(elf.ElfError, match="Xid 48"):
        train_into_trouble(controller, lambda: driver.xids.append(48), checkpoint_dir=tmp_path)
    assert saved_steps(tmp_path) == []
