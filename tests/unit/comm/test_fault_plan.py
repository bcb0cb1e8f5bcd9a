"""`elf.testing.FaultPlan` checks what it is given."""

import pytest

import elf
from elf.testing import FaultPlan


def test_a_plan_refuses_what_it_cannot_script():
    with pytest.raises(elf.UsageError, match="no operation 'reduce'; a plan can script allreduce, broadcast"):
        FaultPlan().on("reduce", rank=0, outcomes=[False])
    with pytest.raises(elf.UsageError, match="rank must be a whole number"):
        FaultPlan().on("allreduce", rank=-1, outcomes=[False])
    for outcomes in (False, ["False"]):
        with pytest.raises(elf.UsageError, match="outcomes must be a list of True and False"):
            FaultPlan().on("allreduce", rank=0, outcomes=outcomes)
