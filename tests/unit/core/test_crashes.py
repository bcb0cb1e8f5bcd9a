"""Which crashes count against a step."""

import pytest

from elf._protocol.member import Position
from elf_controller._core.record import CRASH_LIMIT, Stage
from elf_proto import elf_pb2 as pb
from support.scene import Scene


def raise_in(s, workers):
    s.quit(workers, pb.Failure.EXCEPTION, "OSError: a stale file handle")


def begin(s, workers):
    for worker in workers:
        s[worker].begin_round()


@pytest.mark.parametrize("straddling", [False, True], ids=["together", "with verdicts between"])
def test_a_hosts_workers_that_raise_in_one_attempt_are_one_crash(straddling):
    s = Scene("ABCDE")
    for worker in "ABC":
        raise_in(s, worker)
        if straddling:
            s.talk()  # the others obey it while their training threads are still in the old attempt
    s.talk()
    s.train("DE")
    assert (s.roster(), s.steps("DE"), s.record.crashes) == ("DE", [2, 2], 1)
    assert s.happened("failure") == [(worker, "exception") for worker in "ABC"]


def test_so_are_those_of_an_earlier_release_which_name_no_attempt():
    s = Scene("ABCD")
    for worker in "ABC":
        s[worker].quit(pb.Failure(cause=pb.Failure.EXCEPTION))
        s[worker].failure.ClearField("attempt")
        s.report(worker)
    s.talk()
    assert (s.roster(), s.record.crashes) == ("D", 1)


def test_a_slow_workers_crash_belongs_to_its_own_attempt():
    s = Scene("ABCDE")
    raise_in(s, "A")
    s.talk()
    begin(s, "BDE")
    raise_in(s, "BC")
    s.talk()
    assert (s.roster(), s.record.crashes) == ("DE", 2)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_batch_that_crashes_one_worker_in_each_attempt_stops_the_job(restarts):
    s = Scene("ABCDE")
    for worker in "ABC":
        assert s.record.stage is Stage.RUNNING
        if restarts:
            s.restart()
            s.reconnect(s.roster())
        begin(s, s.roster())
        raise_in(s, worker)
        s.talk()
    assert (s.happened("stop"), s.dismissal("E")) == ([("", "crash_loop")], "FAILED")


@pytest.mark.parametrize("step", [0, 4])
def test_a_script_that_fails_on_every_worker_stops_the_job_at_its_third_start(step):
    s = Scene()
    for start in range(CRASH_LIMIT):
        assert not s.happened("stop")
        workers = [f"{name}{start}" for name in "ABCD"]
        for worker in workers:
            s.arrive(worker, initial_workers=4, can_resume=True)
        s.talk()
        s[workers[0]].on_bootstrapped(Position(step, step))
        if s.record.go:
            s.evaluate(workers[:1])
            s[workers[0]].switch()
        s.evaluate(workers)
        s.talk()
        raise_in(s, workers)
        s.talk()
    assert s.happened("stop") == [("", "crash_loop")]
    assert "a stale file handle" in s.record.reason


def test_an_exception_and_the_deaths_that_come_with_it_are_one_crash():
    s = Scene("ABC")
    raise_in(s, "A")
    s.crash("BC")
    s.wait(1)
    assert (s.record.stage, s.record.crashes) == (Stage.INTERRUPTED, 1)
