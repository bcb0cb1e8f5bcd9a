"""A worker reports its GPU's readings, and leaves when that GPU fails. These workers are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

import elf
from elf._base.gpu import GpuMonitor
from elf_controller._cli.client import AdminClient
from support.operating import SECONDS, fetch, job_info, until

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
def test_real_readings_reach_the_metrics():
    stop = threading.Event()
    with elf.create_controller(http="127.0.0.1:0") as controller, ThreadPoolExecutor() as pool:
        worker = pool.submit(train, controller, "w", stop, elf.device())
        try:
            until(lambda: "elf_gpu_temperature_celsius{" in fetch(f"http://{controller.http_address}/metrics")[1])
        finally:
            stop.set()
        assert worker.result(SECONDS)
