import os
from types import SimpleNamespace

import pytest

from support.devices import DEVICES

# The frameworks and trackers would report to their makers.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")
os.environ.update(WANDB_MODE="offline", MLFLOW_ALLOW_FILE_STORE="true")


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ELF_", "SLURM_")) or name in ("WORLD_SIZE", "LOCAL_RANK"):
            monkeypatch.delenv(name)


@pytest.fixture
def make_cluster(tmp_path):
    """For a cluster with options: `make_cluster(lease=2)`."""
    from support.harness import Cluster

    clusters = []

    def make(**options):
        folder = tmp_path / f"cluster-{len(clusters)}"
        folder.mkdir()
        clusters.append(Cluster(folder, **options))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.close()


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def any_cluster(make_cluster, device):
    """On gloo in `make test`, and on NCCL in `make test-gpu`. See also `also_on_fake_nccl`."""
    return make_cluster(device=device)


@pytest.fixture
def standing(make_cluster, tmp_path):
    """`controller, cluster = standing()`: a cluster whose controller is a process that can be killed."""
    from support.harness import ControllerProcess

    controllers = []

    def make(lease=10):
        controllers.append(ControllerProcess(tmp_path, lease).start())
        return controllers[-1], make_cluster(address=controllers[-1].address)

    yield make
    for controller in controllers:
        controller.kill()
        print(f"--- controller\n{controller.output}")


@pytest.fixture
def driver(monkeypatch):
    """Three GPUs, which CUDA numbers otherwise than NVML. Only `elf._base.gpu` sees them."""
    import torch

    from elf._base import gpu
    from support.fake_nvml import Driver

    driver = Driver()
    driver.made_current = []
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 3,
        get_device_properties=lambda index: SimpleNamespace(uuid="201"[index]),
        set_device=driver.made_current.append,
    )
    monkeypatch.setattr(gpu, "pynvml", driver)
    monkeypatch.setattr(gpu, "torch", SimpleNamespace(device=torch.device, cuda=cuda))
    gpu._choose.cache_clear()
    yield driver
    gpu._choose.cache_clear()
    assert driver.open == 0
