"""The account of a job's time, from reports whose times the test chooses."""

import math

import pytest

from elf_controller._server.history import MAX_POINTS, History
from elf_controller._server.ledger import SETTLE_SECONDS
from elf_proto import elf_pb2 as pb


class Job:
    """Its first step begins at the time 100."""

    def __init__(self):
        self.history, self.events = History(), []
        self.event("start", 1, cause="start")
        self.report(101, 1, pb.Pause(generation=1, age_seconds=1, round_seconds=1))
        self.history.settle(math.inf)

    def event(self, kind, generation, cause="", step=0):
        self.events.append(pb.Event(id=len(self.events) + 1, kind=kind, cause=cause, step=step))
        self.history.add_event(self.events[-1], generation)
        return self.events[-1]

    def report(self, now, step, *pauses, after=0):
        telemetry = pb.Telemetry(pauses=pauses, step_age_seconds=after, after_step_seconds=after, samples_per_second=8)
        self.history.add_telemetry(telemetry, step, now)

    def restart(self):
        self.history = History(self.events, self.history.to_json(with_points=True))

    def balance(self):
        self.history.settle(math.inf)
        ledger = self.history.ledger
        assert sum(self.history.totals().lost_seconds.values()) == pytest.approx(ledger.lost_seconds)
        return pytest.approx((ledger.useful_seconds, ledger.lost_seconds, ledger.steps_redone))


def measured(seconds, step, generation=2, **more):
    return pb.Pause(from_generation=generation - 1, generation=generation, step=step, lost_seconds=seconds, **more)


def anew(step, generation=2, seconds=1):
    return pb.Pause(generation=generation, step=step, age_seconds=seconds, round_seconds=seconds)


@pytest.mark.parametrize("order", [1, -1])
def test_the_least_that_a_member_lost_is_the_jobs_loss(order):
    job = Job()
    failure, recovery = job.event("failure", 2), job.event("recovery", 2)
    for pause in [anew(10), measured(60, 10, steps_redone=1), measured(2, 10)][::order]:
        job.report(173, 11, pause)
    assert job.history.settle(173 + SETTLE_SECONDS / 2) == []
    assert job.history.settle(173 + SETTLE_SECONDS) == [failure]
    job.report(174, 12, measured(2, 10))
    assert (failure.lost_seconds, failure.steps_redone, recovery.HasField("lost_seconds")) == (2, 1, False)
    assert job.balance() == (72, 2, 1)


def test_events_that_share_a_pause_share_its_cost_and_a_later_one_keeps_its_own():
    job = Job()
    events = [job.event("join", 2), job.event("failure", 2), job.event("failure", 2), job.event("recovery", 3)]
    job.report(120, 12, measured(6, 10, steps_redone=1), measured(2, 11, generation=3))
    assert job.balance() == (12, 8, 1)
    assert [(event.lost_seconds, event.steps_redone) for event in events] == [(2, 0), (2, 1), (2, 0), (2, 0)]


@pytest.mark.parametrize("restarts", [False, True])
def test_an_outage_costs_all_since_the_job_was_last_at_that_step(restarts):
    job = Job()
    for step in range(2, 5001):  # a second each, and from step 4,000 three
        job.report(100 + step + 2 * max(0, step - 4000), step)
    job.event("failure", 2)
    resume = job.event("resume", 2, cause="resume", step=5000)
    if restarts:
        job.restart()
    job.report(10_023, 4901, anew(4900, seconds=23))  # with 20 s of compiling
    assert job.balance() == (6703, 10_020 - 6800, 100)
    assert (resume.step, resume.lost_seconds, resume.steps_redone) == (4900, pytest.approx(3220), 100)
    assert len(job.history.to_json(with_points=False)["figures"]) < 10_000


@pytest.mark.parametrize("checkpoint", [500, 1000, 1500, 4000, 4001, 4990])
def test_a_resume_costs_what_came_after_its_checkpoint_however_uneven_the_job_was(checkpoint):
    job, now, began = Job(), 101, {}
    for step in range(2, 5001):
        job.report(now := now + (3 if step < 1200 else 1), step)
        if step % 500 == 0:  # an evaluation, which the checkpoint of that step comes after
            job.report(now := now + 200, step, after=200)
        began[step] = now
    resume = job.event("resume", 2, cause="resume")
    job.report(20_001, checkpoint + 1, anew(checkpoint))
    job.balance()
    assert resume.lost_seconds == pytest.approx(20_000 - began[checkpoint], abs=1)


def test_a_checkpoint_may_be_newer_than_the_last_report():
    job = Job()
    job.event("resume", 2, cause="resume", step=1)
    job.report(151, 4, anew(3))
    assert job.balance() == (4, 47, 0)


def test_the_time_between_a_finish_and_more_training_is_not_lost():
    job = Job()
    job.event("finish", 2)
    resume = job.event("resume", 3, cause="resume", step=1)
    job.report(9001, 2, anew(1, generation=3))
    assert job.balance() == (2, 0, 0) and not resume.HasField("lost_seconds")


def test_a_start_from_a_checkpoint_is_at_that_step():
    history, start = History(), pb.Event(kind="start", cause="start")
    history.add_event(start, 1)
    history.add_telemetry(pb.Telemetry(pauses=[anew(500, generation=1)]), 501, 100)
    assert history.settle(math.inf) == [start] and (start.step, start.HasField("lost_seconds")) == (500, False)


def test_a_gap_outlasts_the_thinning_of_the_charts_and_a_restart_is_one():
    job = Job()
    for second in range(101, 20 * MAX_POINTS):
        job.history.begin_gap(second) if 502 <= second < 600 else job.history.sample(second, training=True)
    job.restart()
    gaps = [point.time for point in job.history.points if point.samples_per_second is None]
    assert gaps == [502, job.history.points[-2].time]
