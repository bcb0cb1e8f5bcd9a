"""Children that a worker forks: they are not the member, and do not hide its death."""

import functools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader

import elf
from elf._comm.group import Group
from support.harness import DEADLINE, Trap, await_go, kill, pause, prepared, session_of, wait_until
from support.regression import STEPS, assert_close, assert_finished, plain, saved_steps, sizes, train

NEVER = 100 * DEADLINE  # a lease that no test outlasts


# Signals


def use_pools(actor, trainer):
    for _ in range(3):
        with multiprocessing.Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]


def terminate_children_at_birth(actor):
    """Before elf's own hook runs in them."""
    os.register_at_fork(after_in_child=functools.partial(signal.raise_signal, signal.SIGTERM))


def fork_and_wait(actor, trainer):
    (child := multiprocessing.Process(target=signal.pause)).start()
    child.join(DEADLINE)
    actor.tell("child", child.exitcode)


def test_a_pool_ends_and_the_worker_still_leaves_on_sigterm(cluster):
    script = {("after", 1): use_pools, ("after", 3): terminate_this_thread}
    a, b = cluster.start(train, [script, {}])
    assert a.exit_code() == 143
    assert_finished([b])
    assert not cluster.failures()


def terminate_this_thread(actor, trainer):
    signal.raise_signal(signal.SIGTERM)  # which a fork must not have left blocked
    await_go(actor, trainer)


def test_a_sigterm_just_after_the_fork_is_not_lost(cluster):
    a = cluster.spawn(prepared, [terminate_children_at_birth], train, script={("after", 1): fork_and_wait})
    assert_finished([a])
    assert a.told("child") == [-signal.SIGTERM]


def validate_through_ctrl_c(actor, trainer):
    seen = []
    for batch in DataLoader(range(20), num_workers=2):
        seen += batch.tolist()
        if len(seen) == 2:  # both processes are running
            os.killpg(0, signal.SIGINT)
    actor.tell("seen", seen)


def test_the_users_own_loader_works_beside_elfs_and_outlasts_a_ctrl_c(cluster):
    a = cluster.spawn(train, schedule={"num_workers": 1}, script={("after", 1): validate_through_ctrl_c})
    assert isinstance(a.error(), KeyboardInterrupt)
    assert a.told("seen") == [list(range(20))]


# A worker's death


def fork_a_sleeper(actor, member):
    if not os.fork():
        threading.Event().wait(2 * DEADLINE)
        os._exit(0)


@pytest.fixture
def cluster(make_cluster):
    cluster = make_cluster(lease=NEVER)
    yield cluster
    end_children(cluster)


def end_children(cluster):
    for process in cluster.processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_the_controller_notices_the_death_of_a_worker_with_a_child(cluster):
    scripts = [{("after", 1): fork_a_sleeper, ("after", 2): kill}, {("after", 2): pause}]
    a, b = cluster.start(train, scripts)
    wait_until(lambda: [worker for worker, _ in cluster.failures()] == [a.name], "the controller to notice")
    b.resume()
    assert_finished([b])


def test_a_holder_with_a_child_dies_in_a_transfer(cluster):
    dies = {("after", 1): fork_a_sleeper, ("after", 2): Trap(Group, "send", kill, skip=1), ("after", 3): await_go}
    a, b = cluster.start(train, [dies, {("after", 6): await_size_two}], width=1000)
    a.reached("after", 3)
    joiner = cluster.spawn(train, width=1000)
    a.reached("trap", "send")
    assert_finished([b, joiner], width=1000)


def await_size_two(actor, trainer):
    if trainer.world_size < 2:
        await_go(actor, trainer)


def sum_until_lost(actor):
    with elf.Worker() as worker:
        worker.commit_and_join()
        worker.begin_batch()
        worker.barrier()
        group = session_of(worker)._membership.await_group(training=False)
        actor.at("open", 0, worker)
        actor.at("open", 1, worker)
        with pytest.raises(elf.CollectiveError):
            group.allreduce(torch.ones(1 << 20))  # in gloo, with no exchange before it
        actor.tell("lost")
        wait_until(group.freed, "gloo to let go")
        actor.tell("freed")


def fork_and_pause(actor, worker):
    fork_a_sleeper(actor, worker)
    actor.tell("forked")
    pause(actor, worker)


def test_a_peer_notices_it_with_no_help_from_the_controller(cluster):
    a, b = cluster.start(sum_until_lost, [{("open", 0): fork_and_pause, ("open", 1): kill}, {}])
    a.wait_for("forked")
    cluster.controller.stop()
    a.resume()
    wait_until(lambda: b.told("lost"), "the peer to notice")
    wait_until(lambda: b.told("freed"), "the group to be freed")


def connect_and_fork(actor, trainer):
    socket.setdefaulttimeout(DEADLINE)
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    with socket.create_connection(session_of(trainer)._client.address) as own:  # even to the controller's port
        child = multiprocessing.Process(target=lambda: theirs.send(b"%d" % own.getpeername()[1]))
        child.start()
        child.join(DEADLINE)
        assert child.exitcode == 0 and os.get_blocking(ours.fileno())
        assert int(ours.recv(10)) == own.getpeername()[1]


def test_the_users_own_sockets_are_left_alone(cluster):
    assert_finished([cluster.spawn(train, script={("after", 1): connect_and_fork})])


# A child's end. These run as scripts, so that the child goes through the interpreter's exit.

SCRIPT = """
import gc, os, sys, torch, elf
from support.regression import SCHEDULE, build, dataset
torch.set_num_threads(1)

def child_ends(number):
    gc.freeze()  # or each child's exit takes a second
    if child := os.fork():
        print("child", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    elif number == 0:
        sys.exit(0)
    elif number == 1:
        raise ValueError("the child's own")
    else:
        return number == 2  # it breaks out, or else strays into the next step
    return False

parent = os.getpid()
model, optimizer, warm_up = build(width=1000)
with elf.Trainer(model, optimizer, state={"warm_up": warm_up}, checkpoint_dir=sys.argv[1]) as trainer:
    for step in trainer.steps(dataset(), num_workers=1, **SCHEDULE):
        for x, y in step:
            step.backward(torch.nn.functional.mse_loss(model(x), y))
            step.add(samples=len(x))
        optimizer.step()
        warm_up.step()
        if step.index < 4 and child_ends(step.index):
            break
assert os.getpid() == parent or not trainer.is_leader
if os.getpid() == parent:
    with elf.Worker(job="second", initial_workers=1) as worker:
        worker.commit_and_join()
        while worker.begin_batch().should_continue and worker.step < 4 and not child_ends(worker.step):
            assert worker.end_batch()
        assert os.getpid() != parent or worker.finish()
"""


def test_a_child_that_leaves_the_with_block_does_not_act_as_the_member(cluster, tmp_path):
    folder = tmp_path / "checkpoints"
    peer = cluster.spawn(train, width=1000, initial_workers=2, checkpoint_dir=folder)
    env = {"ELF_CONTROLLER": cluster.address, "ELF_INITIAL_WORKERS": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-u", "-c", SCRIPT, folder]
    run = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=DEADLINE)
    assert run.returncode == 0, run.stderr
    assert run.stdout.split()[1::2] == ["0", "1", "0", "1"] * 2, run.stderr
    assert run.stderr.count("UsageError: this process was forked from a worker") == 2
    assert_close(peer.result()["weights"], plain(width=1000))
    assert sizes(peer) == [2] and not cluster.failures()
    assert saved_steps(folder) == [STEPS]
