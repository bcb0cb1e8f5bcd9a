"""A short chaos run. `make chaos` is the long one."""

import pytest

from support import chaos


@pytest.mark.parametrize("stream", [False, True], ids=["indexed", "stream"])
def test_a_short_run_with_every_kind_of_fault(tmp_path, stream):
    assert "12 faults" in chaos.run(tmp_path, seed=0, faults=12, stream=stream)


@pytest.mark.long
def test_a_short_run_with_replicas(tmp_path):
    assert "12 faults" in chaos.run(tmp_path, seed=0, faults=12, replica_size=2)
