"""What a member measures of a change, and of its rate."""

import pytest

from elf._client.pauses import Pauses
from elf._client.telemetry import Telemetry


class Member:
    def __init__(self, steps=(30, 1, 1, 1, 60)):  # with a compiler's, and one that waits for a peer's own code
        self.pauses, self.now = Pauses(), 0
        for seconds in steps:
            self.round(1, 4, seconds)

    def round(self, generation, size, seconds, waits=0, outcome="step", kept=0):
        self.pauses.on_begin(generation, size, 0, self.now, self.now + waits)
        self.pauses.on_kept_work(kept)
        self.now += waits + seconds
        if outcome == "transfer":
            self.pauses.on_transfer()
        if outcome in ("step", "evaluation"):
            self.pauses.on_work(self.now, is_step=outcome == "step")

    def lost(self):
        return self.pauses.report(self.now)[-1].lost_seconds


def test_a_join_costs_the_transfer_and_a_slow_start_but_no_code_that_ran_before():
    member = Member()
    member.now += 100
    member.round(2, 5, 2, waits=0.5, outcome="transfer")
    member.round(2, 5, 8)
    assert member.lost() == 0.5 + 2 + 7


def test_a_failure_costs_the_dropped_attempt_but_not_the_larger_share():
    member = Member()
    member.round(1, 4, 0.75, outcome="dropped")
    member.round(2, 2, 2, waits=3)
    assert member.lost() == 0.75 + 3


def test_an_evaluation_loses_only_its_wait():
    member = Member()
    member.round(1, 4, 40, outcome="dropped", kept=30)
    member.round(2, 3, 20, outcome="dropped", kept=18)
    member.round(3, 2, 90, waits=1, outcome="evaluation", kept=90)
    assert member.lost() == 10 + 2 + 1


def test_a_slow_start_counts_behind_the_leaders_work_and_without_the_code_before_the_inner_loop():
    member = Member()
    member.round(2, 5, 2, outcome="transfer")
    member.round(2, 5, 20, outcome="evaluation", kept=16)
    member.round(2, 5, 38, kept=30)
    assert member.lost() == 2 + 4 + 7


def test_a_member_that_has_just_joined_does_not_talk_the_next_cost_down():
    member = Member(steps=[30])
    member.round(2, 5, 8)
    assert member.lost() == 8


@pytest.mark.parametrize("commits", [[*enumerate([64] * 20 + [1])], [(0, 64), (0.25, 16)]], ids=["old", "joiner"])
def test_an_epochs_short_last_batch_barely_moves_the_rate(monkeypatch, commits):
    telemetry = Telemetry()
    for second, batch_size in commits:
        monkeypatch.setattr("elf._client.telemetry.time.monotonic", lambda second=second: second)
        telemetry.record_commit(1)
        telemetry.record_step(samples_so_far=0, batch_size=batch_size, compute_seconds=1)
    monkeypatch.undo()
    assert telemetry.samples_per_second == pytest.approx(64, rel=0.1)


def test_a_wait_leaves_out_the_gpus_own_work_in_that_step_and_not_a_cold_first_one(monkeypatch):
    telemetry = Telemetry()
    for second, gpu_seconds in enumerate([60, 0.25, 0.25]):
        monkeypatch.setattr("elf._client.telemetry.time.monotonic", lambda second=second: second)
        telemetry.record_commit(1)
        telemetry.record_step(samples_so_far=0, batch_size=1, compute_seconds=gpu_seconds)
        if second:
            telemetry.record_times(0, 0.875, gpu_seconds=gpu_seconds)
    monkeypatch.undo()
    assert telemetry.snapshot().wait_seconds == 0.75
