"""A worker that is told to leave before it has a rank."""

import os
import signal

from elf._client.membership import Membership
from support.harness import DEADLINE, Trap, pause, prepared
from support.regression import assert_finished, train


def sigterm(actor, trainer):
    os.kill(os.getpid(), signal.SIGTERM)


AFTER_ITS_HELLO = Trap(Membership, "connect", sigterm)


def test_it_is_released_and_the_job_is_undisturbed(cluster):
    (member,) = cluster.start(train, [{("after", 2): pause}])
    member.reached("after", 2)
    assert cluster.spawn(prepared, [AFTER_ITS_HELLO], train).exit_code() == 143
    member.resume()
    assert_finished([member])
    assert not cluster.events("failure", "recovery")


def test_it_does_not_wait_long_for_a_controller_that_is_not_there(standing):
    controller, cluster = standing()
    controller.kill()
    patient = {"connect_timeout": 2 * DEADLINE, "leave_timeout": 2 * DEADLINE}
    assert cluster.spawn(prepared, [AFTER_ITS_HELLO], train, **patient).exit_code() == 143
