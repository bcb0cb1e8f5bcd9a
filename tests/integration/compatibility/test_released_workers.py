"""A release's workers and commands under today's controller, alone and beside today's workers."""

import json

import pytest
import torch

from support.release_jobs import Job, assert_fitted_as_plain, assert_same, assert_trained_as_plain
from support.release_programs import SIZES, fit, train

RELEASED = "old old old old"
MIXED = "old new old new"  # each version leads the other, and hands it a trained state


@pytest.mark.parametrize(
    ("versions", "width"),
    [(RELEASED, 8), (MIXED, 8), (MIXED, 512)],
    ids=["released", "mixed-small-gradients", "mixed-large-gradients"],
)
def test_trainers_reach_the_weights_of_one_plain_process(cluster, spawn_released, versions, width):
    job = Job(cluster, spawn_released, versions, train, width=width)
    result = job.start().finish()
    assert_trained_as_plain(result, width)
    steps = [step for step, _ in result["evaluations"]]
    assert len(steps) == len(SIZES)
    assert [torch.load(cluster.folder / f"saved-{step}.pt") for step in steps] == steps
    # Both members tell of each drift that the program makes. More would mean that the versions' checksums differ.
    drifts = [sum("drifted" in line for line in process.output.splitlines()) for process in job.processes]
    assert drifts == [1, 2, 2, 1]


def test_a_mixed_deterministic_job_has_the_bits_of_one_released_worker(cluster, spawn_released, tmp_path):
    result = Job(cluster, spawn_released, MIXED, train, deterministic=True).start().finish()
    assert_trained_as_plain(result)
    alone = spawn_released(train, tmp_path, founder=True, deterministic=True, max_steps=len(result["sizes"])).result()
    assert result["batches"] == alone["batches"]
    assert_same(result["weights"], alone["weights"])


@pytest.mark.parametrize("versions", [RELEASED, MIXED], ids=["released", "mixed"])
def test_workers_reach_the_weights_of_one_plain_process(cluster, spawn_released, versions):
    assert_fitted_as_plain(Job(cluster, spawn_released, versions, fit).start().finish())


def test_the_released_command_reads_todays_controller(cluster, spawn_released, release):
    Job(cluster, spawn_released, RELEASED, fit).start()
    where = ["--controller", cluster.address]
    [job] = json.loads(release.elf("status", "--json", *where))["jobs"]
    assert (job["name"], job["state"], job["members"]) == ("default", "running", 1)
    assert [(worker["name"], worker["rank"], worker["state"]) for worker in job["workers"]] == [("w1", 0, "training")]
    events = [json.loads(line) for line in release.elf("events", "--json", *where).splitlines()]
    assert [(event["id"], event["reason"]) for event in events] == [(each.id, each.reason) for each in cluster.events()]
    assert ("failure", "w0", "disconnected") in [(event["kind"], event["worker"], event["cause"]) for event in events]
