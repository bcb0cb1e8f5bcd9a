"""What elf cannot train right in a sharded model is refused, with the reason."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import TensorDataset

import elf
from support import replicas
from support.regression import dataset


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 1)).double()


def mesh(*shape):
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=tuple("ab"[: len(shape)]))


def without_the_root():
    fully_shard((model := layers())[0])
    return model


def with_a_buffer_of_its_own():
    (model := layers()).register_buffer("offset", torch.tensor(dist.get_rank()))
    return fully_shard(model)


def without_gradient_sync():
    (model := fully_shard(layers())).set_requires_gradient_sync(False)
    return model


def with_shards_as_plain_tensors(job):
    average = elf.State(weight=(model := fully_shard(layers()))[0].weight.to_local().detach().clone())
    fit(job, model, state={"average": average}, checkpoint_dir=job)


def backward(step, model, x):
    step.backward(model(x).mean())


def with_a_sharded_teacher(job):
    teacher = fully_shard(layers())
    fit(job, layers(), lambda step, model, x: step.backward((model(x) - teacher(x).detach()).mean()))


def in_two_units():
    fully_shard((model := layers())[0])
    return fully_shard(model)


def penalise(step, model, x):
    step.backward(model(x).mean() + model[0].weight.square().sum().full_tensor())


def train_only_the_first_layer(step, model, x):
    step.backward(model(x).mean(), inputs=model[0].parameters())


def sample_before_the_update(job):
    optimizer = torch.optim.SGD((model := in_two_units()).parameters())
    with elf.Trainer(model, optimizer, job=job) as trainer:
        for step in trainer.steps(dataset(), batch_size=4, max_steps=1):
            for x, _ in step:
                backward(step, model, x)
            with torch.no_grad():
                model(x)
            optimizer.step()


def fit(job, model, on_part=backward, **options):
    with elf.Trainer(model, torch.optim.SGD(model.parameters()), job=job, **options) as trainer:
        for step in trainer.steps(dataset(), batch_size=4, max_steps=2):
            for x, _ in step:
                on_part(step, model, x)


MISTAKES = {
    "which is FSDP1": lambda job: fit(job, FullyShardedDataParallel(layers(), device_id=torch.device("cpu"))),
    "has several dimensions": lambda job: fit(job, fully_shard(layers(), mesh=mesh(2, 1))),
    "lacks ranks": lambda job: fit(job, fully_shard(layers(), mesh=mesh(2, 1)["b"])),
    "no tensor parallelism": lambda job: fit(job, parallelize_module(layers(), mesh(2), {"0": ColwiseParallel()})),
    "CPUOffloadPolicy": lambda job: fit(job, fully_shard(layers(), offload_policy=CPUOffloadPolicy(pin_memory=False))),
    "1.weight is trained but not sharded": lambda job: fit(job, without_the_root()),
    "call to_empty": lambda job: fit(job, fully_shard(layers().to("meta"))),
    "deterministic=True": lambda job: fit(job, fully_shard(layers()), deterministic=True),
    "SyncBatchNorm": lambda job: fit(job, fully_shard(layers().append(nn.SyncBatchNorm(1).double()))),
    "has max_norm": lambda job: fit(job, fully_shard(nn.Embedding(4, 4, max_norm=1))),
    "offset is not sharded, and differs": lambda job: fit(job, with_a_buffer_of_its_own()),
    "is no DTensor, and differs": with_shards_as_plain_tensors,
    "set_requires_gradient_sync": lambda job: fit(job, without_gradient_sync()),
    "step.all_gather": lambda job: fit(job, fully_shard(layers()), lambda step, _, x: step.all_gather(x)),
    "such as a teacher": with_a_sharded_teacher,
    "uses the shards of 0.weight": lambda job: fit(job, in_two_units(), penalise),
    "inputs= has sharded parameters": lambda job: fit(job, in_two_units(), train_only_the_first_layer),
    "a forward pass since the inner loop": sample_before_the_update,
    "without step.backward": lambda job: fit(job, fully_shard(layers()), lambda *_: None),
}


def make_mistakes(actor):
    replicas.join_process_group(actor)
    errors = {}
    for number, (reason, make) in enumerate(MISTAKES.items()):
        try:
            make(f"job-{number}")
        except elf.UsageError as error:
            errors[reason] = str(error)
    return errors


def test_each_mistake_is_named(cluster):
    for process in replicas.spawn(cluster, make_mistakes):
        errors = process.result()
        assert {reason: errors.get(reason) for reason in MISTAKES if reason not in errors.get(reason, "")} == {}


def train_on_other_rows(actor):
    if actor.name == "A1":
        tokens, labels = replicas.rows().tensors
        replicas.rows = lambda: TensorDataset(tokens.flip(0), labels.flip(0))
    return replicas.train(actor)


def test_a_first_replica_whose_processes_have_different_data_is_refused(cluster):
    mixed, sound = replicas.start(cluster, train_on_other_rows, [{}, {}])
    replicas.assert_finished([sound])
    assert [process.exit_code() for process in mixed] == [1, 1]
    (refusal,) = cluster.events("refusal")
    assert "sample" in refusal.reason and "A0" in refusal.reason
