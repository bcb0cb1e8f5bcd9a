"""Each process writes its own shards, and any number can read them."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import elf
from elf._state import checkpoint_folder
from support import replicas
from support.harness import Cluster, Trap, kill
from support.regression import assert_close
from support.replicas import STEPS, Recipe, assert_finished, plain, train

SHORT = Recipe(schedule={"epochs": None, "max_steps": 7})
LONG = Recipe(schedule={"epochs": None, "max_steps": STEPS})


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """By two replicas of two, at steps 3, 6 and 7."""
    cluster = Cluster(folder := tmp_path_factory.mktemp("written"))
    try:
        options = {"checkpoint_dir": folder / "run", "checkpoint_every": 3}
        assert_finished(replicas.start(cluster, train, [{}, {}], SHORT, **options), SHORT)
    finally:
        cluster.close()
    return folder / "run"


@pytest.fixture
def folder(written, tmp_path):
    return shutil.copytree(written, tmp_path / "run")


def first_step(process):
    return process.told("step")[0][0]


def test_load_checkpoint_gives_whole_tensors(written):
    checkpoint = elf.load_checkpoint(written)
    assert_close(checkpoint["model"], plain(SHORT)["weights"])
    shapes = [each["exp_avg"].shape for each in checkpoint["optimizer"]["state"].values()]
    assert shapes == [each.shape for each in plain(SHORT)["model"].parameters()]


@pytest.mark.filterwarnings("ignore:torch.distributed is .* single process")
@pytest.mark.usefixtures("device")  # so that it also runs on the oldest torch, with the GPU's tests
def test_torch_reads_one_without_elf(written):
    state = {"model": replicas.whole_model(SHORT).state_dict()}
    dcp.load(state, checkpoint_id=elf.checkpoints(written)[-1].path)
    assert_close(state["model"], plain(SHORT)["weights"])


def test_a_job_goes_on_unsharded_and_then_sharded_again(make_cluster, folder):
    middle = Recipe(schedule={"epochs": None, "max_steps": 11})
    whole = make_cluster().spawn(train, middle, checkpoint_dir=folder)
    assert_finished([[whole]], middle)
    (sharded,) = replicas.start(make_cluster(), train, [{}], LONG, size=3, checkpoint_dir=folder)
    assert_finished([sharded], LONG)
    assert (first_step(whole), first_step(sharded[0])) == (7, 11)


def flip_a_bit(checkpoint):
    (file,) = checkpoint.glob("1-*/*.distcp")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda checkpoint: (checkpoint / "1.pt").unlink()], ids=["bit", "file"])
def test_damage_to_one_shard_sends_all_to_the_checkpoint_before(cluster, folder, damage):
    *_, before, newest = elf.checkpoints(folder)
    damage(newest.path)
    (resumed,) = replicas.start(cluster, train, [{}], LONG, checkpoint_dir=folder)
    assert_finished([resumed], LONG)
    assert [first_step(process) for process in resumed] == [before.step] * 2


def die_before_writing(actor, **options):
    if actor.name == "A1":
        Trap(checkpoint_folder, "write_shard", kill)(actor)
    return train(actor, LONG, **options)


def test_a_checkpoint_that_lacks_a_shard_is_never_seen(make_cluster, folder):
    options = {"checkpoint_dir": folder, "checkpoint_every": 9}
    (broken,) = replicas.start(make_cluster(), die_before_writing, [{}], **options)
    assert [process.exit_code() for process in broken] == [1, -9]
    assert elf.checkpoints(folder)[-1].step == 7
    assert_finished(replicas.start(make_cluster(), train, [{}], LONG, **options), LONG)
    assert not list(folder.glob(".*.partial"))


def save(actor, path):
    model, optimizer = replicas.build(actor)
    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(replicas.rows(), **replicas.SCHEDULE | SHORT.schedule):
            for tokens, labels in step:
                step.backward(replicas.loss_of(model, tokens, labels), weight=(labels != replicas.PADDING).sum())
            replicas.update(model, optimizer)
            trainer.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step.index}, path)
    return True


def test_save_writes_whole_tensors_that_need_neither_elf_nor_fsdp(any_cluster, tmp_path):
    for replica in replicas.start(any_cluster, save, [{}, {}], tmp_path / "model.pt"):
        assert all(process.result() for process in replica)
    saved = torch.load(tmp_path / "model.pt", weights_only=True)
    assert saved["step"] == 6
    assert_close(saved["model"], plain(SHORT)["weights"])
    assert type(saved["optimizer"]["state"][0]["exp_avg"]) is torch.Tensor
