"""A tiny float64 language model, sharded with FSDP under elf, and whole in plain PyTorch.

No dimension divides evenly among two or three processes, and one parameter has a single element.
"""

import itertools
import os
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate

import elf
from support import regression, streams
from support.harness import lasting_port, wait_until

SAMPLES, VOCABULARY, WIDTH = 25, 11, 5
SCHEDULE = {"batch_size": 6, "epochs": 3}  # five steps an epoch, the last of one sample
STEPS = 15
PADDING = -100


@dataclass
class Recipe:
    schedule: dict = field(default_factory=dict)
    loading: dict = field(default_factory=dict)  # further arguments of `steps`
    recomputes: bool = False
    frozen: tuple = ()  # what the names of such parameters begin with
    on_meta: bool = False
    streams: bool = False
    compute_dtype: torch.dtype | None = None
    shard_options: dict = field(default_factory=dict)


class Net(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.recomputes = recomputes
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH)) for _ in "ab")
        self.norm = nn.LayerNorm(WIDTH)  # the last to be registered, and the last that FSDP hands over
        self.temperature = nn.Parameter(torch.ones(1))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x))
        return self.head(self.norm(x)) * self.temperature


def rows(samples=SAMPLES):
    """Tokens and their labels, of which each row has another number."""
    tokens = torch.randint(VOCABULARY, (samples, 4), generator=torch.Generator().manual_seed(0))
    labels = (3 * tokens + 1) % VOCABULARY
    return TensorDataset(tokens, labels.masked_fill(torch.arange(4) > torch.arange(samples)[:, None] % 4, PADDING))


def as_stream(data):
    shards = [range(*each) for each in itertools.pairwise([0, 9, 9, 12, len(data)])]
    return elf.Stream(shards, iter, lanes=3, window=4, transform=lambda indices, _: [data[index] for index in indices])


def loss_of(model, tokens, labels, reduction="mean"):
    return F.cross_entropy(model(tokens).flatten(0, 1).double(), labels.flatten(), reduction=reduction)


def score(model, batch):
    return {"loss": loss_of(model, *batch, "sum"), "first tokens": batch[0][:, 0].tolist()}


def whole_model(recipe, device="cpu"):
    torch.manual_seed(0)
    model = Net(recipe.recomputes).to(device, torch.float64)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(recipe.frozen))
    return model


def shard(modules, device, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in modules:
        fully_shard(module, mesh=mesh, **options)


def sharded_model(recipe, device):
    from torch.distributed.fsdp import MixedPrecisionPolicy
    from torch.distributed.tensor import distribute_tensor

    model = whole_model(recipe, "meta" if recipe.on_meta else device)
    model.head.weight = model.embedding.weight
    shard([*model.blocks, model], device, mp_policy=MixedPrecisionPolicy(recipe.compute_dtype), **recipe.shard_options)
    if recipe.on_meta:
        model.to_empty(device=device)
        start = whole_model(recipe, device).state_dict()
        model.load_state_dict(
            {key: distribute_tensor(start[key], v.device_mesh, v.placements) for key, v in model.state_dict().items()}
        )
    return model


def optimizer_of(model):
    return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.02)


def update(model, optimizer, max_norm=0.5):
    norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
    optimizer.step()
    return whole(norm).item()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def weights_of(model):
    return {name: whole(each) for name, each in model.state_dict().items()}


def plain(recipe=None):
    """The weights, and each step's loss, gradient norm and samples."""
    recipe, data = recipe or Recipe(), rows()
    model, schedule, history = whole_model(recipe), SCHEDULE | recipe.schedule, {}
    optimizer = optimizer_of(model)
    if recipe.streams:
        batches = (default_collate(samples) for *_, samples in streams.batches(as_stream(data), **schedule))
    else:
        batches = (data[indices] for indices in regression.batches(SAMPLES, **schedule))
    for index, batch in enumerate(batches):
        optimizer.zero_grad()
        (loss := loss_of(model, *batch)).backward()
        history[index] = loss.item(), update(model, optimizer), len(batch[0])
    return {"weights": model.state_dict(), "history": history, "model": model}


def join_process_group(actor):
    """Or none, in a process that is no part of a replica."""
    if "MASTER_ADDR" in os.environ:
        dist.init_process_group("nccl" if actor.device.type == "cuda" else "gloo")


def build(actor, recipe=None):
    join_process_group(actor)
    model = (sharded_model if dist.is_initialized() else whole_model)(recipe or Recipe(), actor.device)
    return model, optimizer_of(model)


def train(actor, recipe=None, **trainer_options):
    """Its script's places are "before", "forward" and "backward" (ahead of those passes), "committed" and "after"."""
    recipe, data, history = recipe or Recipe(), rows(), {}
    model, optimizer = build(actor, recipe)
    with elf.Trainer(model, optimizer, **trainer_options) as trainer:
        data = as_stream(data) if recipe.streams else data
        for step in trainer.steps(data, **SCHEDULE | recipe.schedule | recipe.loading):
            actor.at("before", step.index, trainer)
            for tokens, labels in step:
                actor.at("forward", step.index, trainer)
                loss = loss_of(model, tokens, labels)
                actor.at("backward", step.index, trainer)
                step.backward(loss, weight=(labels != PADDING).sum())
                step.add(samples=len(tokens))
            actor.at("committed", step.index, trainer)
            history[step.index] = step.loss, update(model, optimizer), step.totals["samples"]
            actor.tell("step", (step.index, trainer.replicas))
            if actor.at("after", step.index, trainer) == "break":
                break
    return {"weights": weights_of(model), "history": history, "leader": trainer.is_leader}


def process_group_variables(size):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(lasting_port()), "GLOO_SOCKET_IFNAME": "lo"}
    return [shared | {"WORLD_SIZE": str(size), "RANK": str(rank)} for rank in range(size)]


def spawn(cluster, function, *arguments, size=2, scripts=None, replicas=1, with_local_rank=False, **options):
    """One replica of the first `replicas`. `scripts` are by the rank within it.

    Accelerate needs LOCAL_RANK. A device mesh would take it for a GPU's index, where nothing has chosen one.
    """
    name = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"[len({process.name[0] for process in cluster.processes})]
    return [
        cluster.spawn(
            function,
            *arguments,
            name=f"{name}{rank}",
            script=(scripts or {}).get(rank),
            initial_workers=replicas * size,
            env=variables | ({"LOCAL_RANK": str(rank)} if with_local_rank else {}),
            **options,
        )
        for rank, variables in enumerate(process_group_variables(size))
    ]


def start(cluster, function, scripts, *arguments, **options):
    """The job's first replicas, one for each entry of `scripts`, ranked in that order."""
    replicas = []
    for each in scripts:
        replicas.append(spawn(cluster, function, *arguments, scripts=each, replicas=len(scripts), **options))
        wait_until(lambda: all(p.name in cluster.workers() or not p.alive for p in replicas[-1]), "a replica's hello")
    return replicas


def assert_finished(replicas, recipe=None, tolerance=1e-8):
    """All exited with 0 and hold the same bits, those of one plain process up to rounding; and one process leads."""
    results, expected = [process.result() for replica in replicas for process in replica], plain(recipe)
    close = {"rtol": 0, "atol": tolerance, "check_device": False}
    torch.testing.assert_close(results[0]["weights"], expected["weights"], **close)
    for result in results:
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
        torch.testing.assert_close(result["history"], {i: expected["history"][i] for i in result["history"]}, **close)
    assert sum(result["leader"] for result in results) == 1
