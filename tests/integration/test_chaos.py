"""A short chaos run. `make chaos` is the long one."""

from support import chaos


def test_a_short_run_with_every_kind_of_fault(tmp_path):
    assert "12 faults" in chaos.run(tmp_path, seed=0, faults=12)
