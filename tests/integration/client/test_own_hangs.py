"""Every member hangs in the user's code, so none is left to time another out."""

import signal
import threading

import pytest

import elf
from support.harness import DEADLINE
from support.regression import assert_finished, train


def wait_for_a_lock(actor, trainer):
    threading.Event().wait(DEADLINE)


def read_a_dead_mount(actor, trainer):
    """As in a C call that no signal interrupts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Event().wait(DEADLINE)


@pytest.mark.parametrize(("members", "place"), [(1, "inside"), (2, "inside"), (2, "after")])
def test_the_job_fails_with_their_stacks_and_can_resume(cluster, tmp_path, members, place):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 4}
    for worker in cluster.start(train, [{(place, 5): wait_for_a_lock}] * members, step_timeout=2, **options):
        with pytest.raises(elf.JobFailed, match=r"step_timeout.*test_own_hangs.py:\d+ in wait_for_a_lock"):
            raise worker.error()
        assert "stuck for longer than step_timeout" in worker.output
    assert any("wait_for_a_lock" in event.reason for event in cluster.events())
    resumed = cluster.spawn(train, **options)
    assert_finished([resumed])
    assert resumed.told("step")[0][0] in (4, 5)


def test_a_lone_process_with_its_own_controller_has_the_deadline_too(cluster):
    alone = cluster.spawn(train, script={("after", 5): wait_for_a_lock}, step_timeout=2, env={"ELF_CONTROLLER": ""})
    assert isinstance(alone.error(), elf.JobFailed)


def test_a_worker_that_cannot_be_interrupted_exits(cluster):
    worker = cluster.spawn(train, script={("inside", 5): read_a_dead_mount}, step_timeout=2, leave_timeout=1)
    assert worker.exit_code() not in (0, None)
    assert "read_a_dead_mount" in worker.output
