"""The environment variables that torch's NCCL groups need under elf.

One of them the members must settle together. With `NCCL_RUNTIME_CONNECT=0` ranks connect while their group is built,
in the background, and not in its first step. But a build hangs if they differ in it, and a process keeps the value that
it had when it first used NCCL, which is 1 if it had none.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from elf_proto._log import get_logger

_VARIABLE = "NCCL_RUNTIME_CONNECT"
_EAGER, _LAZY = b"0", b"1"
_EITHER, _PERHAPS_LAZY = b"either", b"1?"
_ADVICE = f"set {_VARIABLE}=0 for every worker before it starts, as `elf run` does"


class ConnectModeError(Exception):
    def __init__(self, rank: int, first: int, *, is_own: bool) -> None:
        super().__init__(f"ranks {first} and {rank} differ in {_VARIABLE}, so their build would hang: {_ADVICE}")
        self.is_own = is_own


def set_variables() -> None:
    # Torch's watchdog would end the process on a failure, and torchrun switches that on.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"
    os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
    # After an error that watchdog would sleep for a minute, and the group's destructor waits for it.
    os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "0"
    os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
    os.environ["TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"] = "0"
    # With NVLink SHARP the switch sums, and its multicast groups are not made to outlive a peer's death.
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")


def offer_connect_mode() -> bytes:
    if value := os.environ.get(_VARIABLE, "").strip():
        return _EAGER if value == "0" else _LAZY
    return _PERHAPS_LAZY if _had_nccl_group() else _EITHER


def adopt_connect_mode(offers: Sequence[bytes], rank: int) -> None:
    """Every member calls this with the same offers. The first release makes an empty one, and defaults to 0."""
    fixed = {each: offer for each, offer in enumerate(offers) if offer in (_EAGER, _LAZY)}
    mode = next(iter(fixed.values()), _LAZY if _PERHAPS_LAZY in offers and all(offers) else _EAGER)
    if odd := [each for each, offer in fixed.items() if offer != mode]:
        raise ConnectModeError(odd[0], min(fixed), is_own=rank in odd)
    if offers[rank] == _PERHAPS_LAZY and mode == _EAGER:
        get_logger().warning("this worker cannot join if it has communicated over NCCL before", advice=_ADVICE)
    os.environ[_VARIABLE] = mode.decode()


@functools.cache
def _had_nccl_group() -> bool:
    """Torch numbers them, destroyed ones and this probe too. Making one does not start NCCL."""
    set_variables()
    nccl: Any = dist.ProcessGroupNCCL
    probe = nccl(HashStore(), 0, 1)
    probe.abort()
    return bool(probe.uid)
