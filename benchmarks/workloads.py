"""What is trained. Every contestant gets its model, optimizer, dataset and loss from here."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import Dataset

from benchmarks import models

Batch = tuple[Tensor, Tensor]

SLEEPING_STEP = 0.05

_EPOCH = 1 << 16
_DISTINCT_SAMPLES = 509


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of one input
    classes: int
    samples_each: int  # a worker's part of the batch while all are there
    inputs: torch.dtype = torch.float32  # int64 means tokens, each with a label, and uint8 means pixels
    bf16: bool = False
    adam: bool = False
    replica_size: int | None = None  # how many processes shard the model with FSDP
    framework: str = ""  # "Trainer" or "Lightning", whose loop then trains it
    # Simulated compute, in the forward pass.
    sleep_a_step: float = 0.0
    sleep_a_sample: float = 0.0


SMALL_MLP = Workload("MLP, 682 parameters", partial(models.mlp, 10, 32), (10,), 10, 32)
LARGE_MLP = Workload("MLP, 1M parameters", partial(models.mlp, 512, 1024), (512,), 512, 32)
SLEEPER = replace(SMALL_MLP, name="50 ms steps", sleep_a_step=SLEEPING_STEP)


def ballast(mebibytes: int) -> Workload:
    return replace(SLEEPER, name=f"{mebibytes:,} MiB", model=partial(models.Ballast, 10, mebibytes))


def gpt2(*, tiny: bool) -> Workload:
    # The vocabulary is padded to a multiple of 64, as is usual on a GPU.
    vocabulary, context, width, layers = (128, 8, 64, 1) if tiny else (50304, 1024, 768, 12)
    model = partial(models.GPT2, vocabulary, context, width, layers)
    name = "GPT-2, tiny" if tiny else "GPT-2 124M"
    return Workload(name, model, (context,), vocabulary, 12, torch.int64, bf16=True, adam=True)


def small_gpt2(*, tiny: bool) -> Workload:
    """For ranks that share a GPU, and so send their gradients through sockets."""
    if tiny:
        return gpt2(tiny=True)
    model = partial(models.GPT2, 8192, 512, 512, 6)
    return Workload("GPT-2 23M", model, (512,), 8192, 16, torch.int64, bf16=True, adam=True)


def gpt2_for_the_cpu() -> Workload:
    return Workload("GPT-2 4M", partial(models.GPT2, 2048, 128, 256, 4), (128,), 2048, 2, torch.int64, adam=True)


def resnet(*, tiny: bool) -> Workload:
    side, width, depths, samples = (16, 4, (1, 1), 4) if tiny else (224, 64, (3, 4, 6, 3), 192)
    model = partial(models.ResNet, 1000, width, depths)
    name = "ResNet, tiny" if tiny else "ResNet-50"
    return Workload(name, model, (side, side, 3), 1000, samples, torch.uint8, bf16=True)


class Samples(Dataset[Batch]):
    """Random samples that lie on the device. No contestant has a fast path for this class."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        shape, tokens = (_DISTINCT_SAMPLES, *workload.shape), workload.inputs == torch.int64
        if workload.inputs.is_floating_point:
            self._inputs = torch.randn(shape, device=device)
        else:
            top = workload.classes if tokens else 256
            self._inputs = torch.randint(top, shape, dtype=workload.inputs, device=device)
        self._labels = torch.randint(workload.classes, shape if tokens else shape[:1], device=device)

    def __len__(self) -> int:
        return _EPOCH

    def __getitem__(self, index: int) -> Batch:
        return self._inputs[index % _DISTINCT_SAMPLES], self._labels[index % _DISTINCT_SAMPLES]

    def __getitems__(self, indices: list[int]) -> Batch:
        rows = torch.tensor(indices) % _DISTINCT_SAMPLES
        if self._inputs.is_cuda:  # a blocking copy would make DDP wait for the GPU, and so hide elf's wait
            rows = rows.pin_memory().to(self._inputs.device, non_blocking=True)
        return self._inputs[rows], self._labels[rows]


def collated(batch: Batch) -> Batch:
    """`Samples` returns whole batches."""
    return batch


class Rig:
    """A workload, built in a worker's process. Every worker starts from the same weights and data."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        torch.manual_seed(0)
        with device:
            self.model = workload.model()
        self.dataset = Samples(workload, device)
        self.optimizer = self._make_optimizer()

    def _make_optimizer(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if self.workload.adam:
            return torch.optim.AdamW(trained, 1e-4, fused=True)
        return torch.optim.SGD(trained, 0.01, 0.9)

    def shard(self, mesh: DeviceMesh) -> None:
        """Each block by itself, and then the rest."""
        precision = (
            MixedPrecisionPolicy(torch.bfloat16, torch.float32) if self.workload.bf16 else MixedPrecisionPolicy()
        )
        for module in [*getattr(self.model, "blocks", self.model), self.model]:
            fully_shard(module, mesh=mesh, mp_policy=precision)
        self.optimizer = self._make_optimizer()

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """`model` is this rig's, in the contestant's wrapper if there is one."""
        workload, (inputs, labels) = self.workload, batch
        if seconds := workload.sleep_a_step + workload.sleep_a_sample * len(inputs):
            time.sleep(seconds)
        if not workload.bf16:
            return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())
        with torch.autocast(self.device.type, torch.bfloat16):
            return F.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())

    def warm_up(self) -> None:
        """Loads the kernels of a forward and a backward pass, and leaves the weights as they are."""
        self.loss(self.model, self.dataset.__getitems__(list(range(self.workload.samples_each)))).backward()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()
