"""Training leaves the settings of its process's malloc as the user has made them."""

import ctypes
import platform

import pytest

from support.devices import FAKE_NCCL
from support.harness import kill
from support.regression import train

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
THRESHOLD = 768 << 10
FIELDS = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="mallinfo2 is glibc's")


class Mallinfo2(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in FIELDS)


def observe(libc, size):
    """Whether blocks of that size are mapped, and how much of the heap's top stays once they are freed."""
    before = libc.mallinfo2()
    blocks = (ctypes.c_void_p * (before.fordblks // size + 32))()  # more than the heap's free space can serve
    for index in range(len(blocks)):
        blocks[index] = libc.malloc(size)
    mapped = libc.mallinfo2().hblks - before.hblks > 16  # other threads map and free a few meanwhile
    for block in blocks:
        libc.free(block)
    return mapped, libc.mallinfo2().keepcost


def train_with_own_settings(actor):
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype, libc.malloc.restype = Mallinfo2, ctypes.c_void_p
    libc.malloc.argtypes, libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]
    assert libc.mallopt(M_MMAP_THRESHOLD, THRESHOLD) and libc.mallopt(M_TRIM_THRESHOLD, THRESHOLD)
    train(actor, width=10_000)  # too wide for the control channel
    return observe(libc, THRESHOLD + 4096), observe(libc, THRESHOLD - 4096)


@pytest.mark.parametrize("device", ["cpu", FAKE_NCCL], ids=["gloo", FAKE_NCCL])
def test_the_users_thresholds_hold_after_builds_steps_and_an_abort(any_cluster):
    worker, _ = any_cluster.start(train_with_own_settings, [{}, {("inside", 3): kill}])
    (larger_are_mapped, _), (smaller_are_mapped, untrimmed) = worker.result()
    assert larger_are_mapped and not smaller_are_mapped
    assert untrimmed <= THRESHOLD
