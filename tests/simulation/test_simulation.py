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


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(each, marks=pytest.mark.long) for each in range(SEEDS_A_TEST, 2000, SEEDS_A_TEST))]
)
def test_no_promise_is_broken(first):
    faults = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        run = Run(seed)
        try:
            run.play()
        except Exception as error:
            error.add_note(f"For the trace: PYTHONPATH=tests python -m simulation --seed {seed}")
            raise
        faults += run.faults.done
    assert faults.keys() == {*CHURN, *DAMAGE}


@pytest.mark.long
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug, monkeypatch):
    BUGS[bug](monkeypatch)
    needs = getattr(BUGS[bug], "needs", None)
    with pytest.raises(Violation):
        for run in map(Run, range(3000)):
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
