import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation import stand_ins
from simulation.bugs import BUGS
from simulation.faults import CHURN, DAMAGE
from simulation.run import Run
from simulation.world import Violation

SEEDS_A_TEST = 250


@pytest.fixture(autouse=True)
def _simulated_world():
    with stand_ins.installed():
        yield


def play(seeds, replica_size=1):
    """Returns the kinds of fault that were dealt."""
    faults = Counter()
    for seed in seeds:
        run = Run(seed, replica_size)
        try:
            run.play()
        except Exception as error:
            options = f"--seed {seed} --replica-size {replica_size}"
            error.add_note(f"For the trace: PYTHONPATH=tests python -m simulation {options}")
            raise
        faults += run.faults.done
    return faults.keys()


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(each, marks=pytest.mark.long) for each in range(SEEDS_A_TEST, 2000, SEEDS_A_TEST))]
)
def test_no_promise_is_broken(first):
    assert play(range(first, first + SEEDS_A_TEST)) == {*CHURN, *DAMAGE}


@pytest.mark.long
@pytest.mark.parametrize(("replica_size", "seeds"), [(2, range(150)), (3, range(150, 200))])
def test_no_promise_is_broken_to_replicas(replica_size, seeds):
    assert play(seeds, replica_size) >= {*CHURN, "crash", "freeze", "exception"}


@pytest.mark.long
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, monkeypatch):
    BUGS[bug](monkeypatch)
    needs = getattr(BUGS[bug], "needs", None)
    with pytest.raises(Violation):
        for run in (Run(seed, getattr(BUGS[bug], "replica_size", 1)) for seed in range(3000)):
            if not needs or needs & {*run.faults.kinds, run.faults.weather, "phases" if run.phases else None}:
                run.play()


def test_a_seed_replays_in_another_process():
    run = Run(7)
    run.play()
    replay = subprocess.run(
        [sys.executable, "-m", "simulation", "--seed", "7"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert replay.stdout.splitlines() == run.world.trace()
    assert "FAULT" in replay.stdout
