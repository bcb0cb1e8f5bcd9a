"""How members settle NCCL_RUNTIME_CONNECT."""

import os
from unittest.mock import patch

import pytest

from elf._comm.backends import nccl_env
from elf._comm.backends.nccl_env import ConnectModeError, adopt_connect_mode, offer_connect_mode

VARIABLE = "NCCL_RUNTIME_CONNECT"
FRESH, USED_NCCL, FIRST_RELEASE = "fresh", "has used NCCL", "the first release"


def offer(member):
    if member == FIRST_RELEASE:
        return b""
    environment = {} if member in (FRESH, USED_NCCL) else {VARIABLE: member}
    with (
        patch.dict(os.environ, environment, clear=True),
        patch.object(nccl_env, "_had_nccl_group", lambda: member == USED_NCCL),
    ):
        return offer_connect_mode()


def adopted(members, rank):
    with patch.dict(os.environ, clear=True):
        adopt_connect_mode([offer(member) for member in members], rank)
        return os.environ[VARIABLE]


@pytest.mark.parametrize(
    ("members", "mode"),
    [
        ([FRESH, FRESH], "0"),
        ([FRESH, USED_NCCL], "1"),
        ([USED_NCCL, FRESH, "1"], "1"),
        ([FRESH, "0"], "0"),
        (["", " 0 "], "0"),
        (["2", "1"], "1"),
        (["0", USED_NCCL], "0"),
        ([FIRST_RELEASE, USED_NCCL], "0"),
        ([FIRST_RELEASE, "1"], "1"),
    ],
)
def test_all_adopt_one_mode(members, mode):
    assert {adopted(members, rank) for rank in range(len(members))} == {mode}


@pytest.mark.parametrize(("members", "warned"), [(["0", USED_NCCL], True), ([FRESH, USED_NCCL], False)])
def test_a_member_that_may_be_unable_to_adopt_it_is_told_what_to_do(members, warned, capfd):
    adopted(members, 1)
    assert (f"{VARIABLE}=0" in capfd.readouterr().err) == warned


@pytest.mark.parametrize("rank", range(4))
def test_members_that_cannot_agree_all_stay_out_of_the_build_and_the_younger_is_at_fault(rank):
    with pytest.raises(ConnectModeError, match=f"ranks 1 and 3 differ in {VARIABLE}") as raised:
        adopted([FRESH, "0", "0", "1"], rank)
    assert raised.value.is_own == (rank == 3)
