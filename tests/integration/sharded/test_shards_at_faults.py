"""A fault that reaches only some shards, while they are being sent or written."""

import errno

import pytest
import torch

import elf
from elf._client.replica import ReplicaSession
from elf._comm.group import Group
from elf._state import checkpoint_folder
from elf._state.checkpoints import Checkpointer
from elf._state.manager import StateManager
from support import replicas
from support.harness import Trap, await_go, kill, leave, pause, wait_until
from support.regression import assert_close
from support.replicas import Recipe, assert_finished, plain, train


def weights_at(step):
    return plain(Recipe(schedule={"epochs": None, "max_steps": step}))["weights"]


def after_the_first_shard(folder):
    return lambda *_: wait_until(lambda: list(folder.glob(".*.partial/0.pt")), "the first shard")


def double_for_an_evaluation_and_stop(actor, **options):
    model, optimizer = replicas.build(actor)

    def score(batch):
        if actor.name == "A1":
            kill(actor, None)
        return replicas.score(model, batch)

    @torch.no_grad()
    def scale(factor):
        """Only one that the spot check passes over, or the broken replica would write no shard."""
        list(model.parameters())[1].mul_(factor)

    with elf.Trainer(model, optimizer, **options) as trainer:
        for step in trainer.steps(replicas.rows(), **replicas.SCHEDULE):
            if step.index == 3:
                scale(2)
                trainer.evaluate(replicas.rows(), score, micro_batch_size=7)
                scale(0.5)
                after_the_first_shard(options["checkpoint_dir"])()
                break
            for tokens, labels in step:
                step.backward(replicas.loss_of(model, tokens, labels), weight=(labels != replicas.PADDING).sum())
            replicas.update(model, optimizer)


def test_a_broken_replicas_shard_is_no_part_of_anothers_checkpoint(cluster, tmp_path):
    _, sound = replicas.start(cluster, double_for_an_evaluation_and_stop, [{}, {}], checkpoint_dir=tmp_path / "run")
    assert [process.exit_code() for process in sound] == [0, 0]
    assert_close(elf.load_checkpoint(tmp_path / "run")["model"], weights_at(3))


def send_only_one_shard(actor, **options):
    received = options["checkpoint_dir"] / "received"
    if actor.name == "A1":
        Trap(Group, "send", lambda *moment: (wait_until(received.exists, "a transfer"), kill(*moment)))(actor)
    if actor.name == "B0":
        Trap(StateManager, "_restore", lambda *_: received.touch())(actor)
    return train(actor, **options)


def test_a_joiner_that_has_got_only_some_shards_resumes_from_the_checkpoint(cluster, tmp_path):
    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 2}
    (holder,) = replicas.start(cluster, send_only_one_shard, [{0: {("after", 2): await_go}}], **options)
    holder[0].reached("after", 2)
    wait_until(lambda: elf.checkpoints(tmp_path / "run"), "a checkpoint")
    assert_finished([replicas.spawn(cluster, send_only_one_shard, **options)])


def write_last(actor, **options):
    """A1 begins its shard when A0 has nothing left to do but quit."""
    done = options["checkpoint_dir"] / "done"
    if actor.name == "A0":
        Trap(ReplicaSession, "await_siblings_shards", lambda *_: done.touch())(actor)
    if actor.name == "A1":
        Trap(Checkpointer, "ensure", lambda *_: wait_until(done.exists, "the first shard"))(actor)
        Trap(ReplicaSession, "_set_exit_time", lambda *_: actor.tell("doomed", True))(actor)
    return train(actor, **options)


def fail(actor, moment):
    pause(actor, moment)
    raise ValueError("a bad step")


@pytest.mark.parametrize("ranks", [(0, 1), (0,)], ids=["both raise", "one raises"])
def test_whoever_takes_over_from_the_only_replica_finds_all_its_shards(cluster, tmp_path, ranks):
    scripts = {rank: {("before", 5): fail} for rank in ranks}
    (first,) = replicas.start(cluster, write_last, [scripts], checkpoint_dir=tmp_path / "run")
    for rank in ranks:
        first[rank].reached("before", 5)
    second = replicas.spawn(cluster, train, checkpoint_dir=tmp_path / "run")
    wait_until(lambda: len(cluster.workers()) == 4, "the second replica")
    for rank in ranks:
        first[rank].resume()
    assert_finished([second])
    assert second[0].told("step")[0][0] == 5
    assert any("a bad step" in event.reason for event in cluster.events())


def test_the_only_replica_leaves_with_a_checkpoint_and_no_process_is_made_to_exit(cluster, tmp_path):
    (only,) = replicas.start(cluster, write_last, [{0: {("after", 3): leave}}], checkpoint_dir=tmp_path / "run")
    assert [process.exit_code() for process in only] == [0, 0]
    assert not only[1].told("doomed")
    assert elf.checkpoints(tmp_path / "run")


def run_out_of_room(actor, **options):
    write = checkpoint_folder.write_shard

    def write_unless_full(path, *arguments):
        if actor.name == "A1" and path.parent == options["checkpoint_dir"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, *arguments)

    checkpoint_folder.write_shard = write_unless_full
    return train(actor, **options)


def test_a_final_checkpoint_that_lacks_room_for_one_shard_is_written_whole_elsewhere(cluster, tmp_path):
    (only,) = replicas.start(cluster, run_out_of_room, [{}], checkpoint_dir=tmp_path / "run")
    assert only[1].exit_code() == 1
    (rescued,) = cluster.folder.glob("elf-rescue-*")
    assert str(rescued) in str(only[1].told("error"))
    assert_close(elf.load_checkpoint(rescued)["model"], plain()["weights"])
