"""A job's state machine, fed messages that no worker would send."""

import random

import pytest

from elf_controller._core.bounds import bounded
from elf_controller._core.job import Job
from elf_controller._core.record import JobRecord, Stage
from elf_proto import elf_pb2 as pb
from elf_proto._limits import MAX_COUNT
from support.wire import nonsense


def test_unknown_fields_are_not_kept():
    status = pb.Status(step=3, failure=pb.Failure(suspect=0))
    unknown = b"\xa2\x06\x03abc"  # field 100
    assert bounded(pb.Status.FromString(status.SerializeToString() + unknown)).ByteSize() == status.ByteSize()


@pytest.mark.parametrize("seed", range(3))
def test_no_order_of_them_breaks_a_job_or_keeps_it_from_being_cleared(seed):
    dice, stages, switches = random.Random(seed), set(), 0
    for played in range(400):
        if played >= 40 and stages == set(Stage):  # a finish is rare, and each new field changes the dice
            break
        job, now = Job(JobRecord("job", "job"), 10, 0), 0.0
        for turn in range(150):
            known = [*job.names(), *job.names(), f"w{turn}"]
            disturb(dice, job, dice.choice(known), now := now + dice.choice([0, 0, 0, 0.1, 4]))
            job.drain()
            assert JobRecord.from_json(job.record.to_json()) == job.record
            assert job.workers.keys() <= job.names().keys()
            stages.add(job.record.stage)
            switches += job.record.go is not None
            if dice.random() < 0.02:
                job = Job(JobRecord.from_json(job.record.to_json()), 10, now)
        for _ in range(4):
            job.tick(now := now + 1000)
        assert job.record.stage is Stage.FINISHED or not job.names()
    assert stages == set(Stage) and switches


def disturb(dice, job, worker, now):
    status, record = bounded(nonsense(dice, pb.Status)), job.record
    if dice.random() < 0.85:  # plausible enough to be acted upon
        status.generation = dice.choice([record.current, record.go or record.current]).number
        status.built = record.last_number
        status.ballots = min(record.ballots + dice.randrange(2), MAX_COUNT)
        if dice.random() < 0.7:
            status.phase, status.leaving = pb.Status.RUNNING, ""
            status.ClearField("build_failure")
        if worker not in record.members:
            status.phase, status.generation = pb.Status.WAITING, 0
            status.built *= worker in job.workers
    action = dice.random()
    if action < 0.2 or worker not in job.workers:
        hello = nonsense(dice, pb.Hello, worker=worker, name=worker, total_steps=dice.choice([5] * 9 + [9]))
        if (kind := dice.random()) < 0.6:
            hello.ClearField("replica")
        elif kind < 0.9:
            hello.replica.CopyFrom(pb.Replica(id=dice.choice("ab"), name="a", rank=dice.randrange(2), size=2))
        job.on_hello(hello, status, now)
    elif action < 0.85:
        job.on_status(worker, status, now)
    elif action < 0.9:
        job.on_disconnect(worker, now)
    elif action < 0.93:
        job.remove(worker, now)
    else:
        job.tick(now)
