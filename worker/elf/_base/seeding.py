"""Reproducibility: random numbers that depend on the seed and a place in the data, never on who is computing."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, purpose: str, *place: int) -> int:
    """A 63-bit seed. The shuffle depends on this, so its values must never change."""
    digest = hashlib.blake2b(f"{seed}/{purpose}/{'/'.join(map(str, place))}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seed_generators(seed: int, device: torch.device | None = None) -> None:
    # torch.manual_seed would visit every kind of device, which takes far longer than all of this.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    np.random.seed(seed >> 31)  # other bits than torch's, or both Mersenne Twisters would give the same stream
    random.seed(seed)


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled, benchmark = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
