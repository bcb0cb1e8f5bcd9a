"""The examples on the bare `Worker` reach the right answers through a kill and a join."""

import itertools
import re
import runpy
from pathlib import Path

import pytest

import elf
from support.harness import await_go, kill

EXAMPLES = Path(__file__).parents[3] / "examples"


def run_example(actor, name):
    """Runs it as a script, whose worker follows the actor's script before it ends a batch."""
    end_batch = elf.Worker.end_batch

    def scripted(worker):
        actor.tell("size", worker.world_size)
        actor.at("inside", worker.step, worker)
        return end_batch(worker)

    elf.Worker.end_batch = scripted
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def output_through_a_kill_and_a_join(cluster, name):
    _, b = cluster.start(run_example, [{("inside", 2): kill}, {("inside", 4): await_go}], name)
    b.reached("inside", 4)
    c = cluster.spawn(run_example, name)
    assert b.exit_code() == c.exit_code() == 0
    assert [size for size, _ in itertools.groupby(b.told("size"))] == [2, 1, 2]
    return b.output + c.output


def test_the_loop_finds_the_true_weights(cluster):
    output = output_through_a_kill_and_a_join(cluster, "worker_loop.py")
    assert re.findall("weights: (.*)", output) == ["2.000 -3.000 0.500"]


def test_k_means_reaches_the_centres_of_scikit_learn(cluster):
    pytest.importorskip("sklearn")
    output = output_through_a_kill_and_a_join(cluster, "kmeans.py")
    (difference,) = re.findall("from scikit-learn's centres: (.*)", output)
    assert float(difference) < 1e-10
