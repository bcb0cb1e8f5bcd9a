"""What the `device` fixture can be. Nothing here imports torch."""

import pytest

FAKE_NCCL = "fake-nccl"  # the CPU, with support/fake_nccl.py for a back end
DEVICES = [pytest.param("cpu", id="gloo"), pytest.param("cuda:0", id="nccl", marks=pytest.mark.gpu)]

# For a test that uses `device` or `any_cluster`. Each such case adds to the time of `make test`.
also_on_fake_nccl = pytest.mark.parametrize("device", [*DEVICES, FAKE_NCCL])
