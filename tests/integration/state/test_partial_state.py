"""A transfer writes into the receiver's own tensors. What a failed one leaves there is never trained on."""

import signal

import torch

import elf
from elf._comm.group import Group
from support.devices import also_on_fake_nccl
from support.harness import Trap, await_workers, kill, pause, prepared
from support.regression import assert_finished, train


def hold_transfers_after_the_skeleton(actor, trainer=None):
    for direction in ("send", "receive"):
        Trap(Group, direction, pause, skip=1)(actor)


def kill_the_sender(sender, receiver):
    receiver.reached("trap", "receive")
    sender.signal(signal.SIGKILL)
    receiver.resume()


def test_a_job_does_not_start_from_half_of_its_first_transfer(make_cluster, device):
    cluster = make_cluster(device=device, lease=2)
    sender, receiver = cluster.start(prepared, [{}, {}], [hold_transfers_after_the_skeleton], train)
    kill_the_sender(sender, receiver)
    assert isinstance(receiver.error(), elf.JobFailed)
    assert "a failed transfer has overwritten" in str(receiver.error())
    assert_finished([cluster.spawn(train)])


def flip_a_bit(actor, trainer):
    trainer._training.model[2].weight.detach().view(torch.int64)[0, 3] ^= 1


def test_a_member_with_half_a_repair_joins_again(any_cluster):
    holds = {("after", 7): hold_transfers_after_the_skeleton}
    scripts = [{("after", 10): await_workers(2)}, holds | {("after", 9): flip_a_bit}, holds]
    sound, drifted, sender = any_cluster.start(train, scripts, drift_every=5)
    kill_the_sender(sender, drifted)
    assert_finished([sound, drifted])
    assert "a repair of this worker's state has failed" in drifted.output


@also_on_fake_nccl
def test_a_repaired_member_goes_on_when_its_sender_dies_later_in_that_step(any_cluster):
    scripts = [{("inside", 10): kill}, {("after", 9): flip_a_bit}]
    _, repaired = any_cluster.start(train, scripts, drift_every=5)
    assert_finished([repaired])
