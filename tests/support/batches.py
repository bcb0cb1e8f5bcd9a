"""What the tests of `elf.Worker` and its collectives share."""

from contextlib import contextmanager

import numpy as np
import torch

import elf


@contextmanager
def member(actor, **options):
    """A worker inside its first batch."""
    with elf.Worker(device=actor.device, **options) as worker:
        worker.commit_and_join()
        assert worker.begin_batch().should_continue
        yield worker


def next_batch(worker):
    """Commits the open batch, and opens another."""
    assert worker.end_batch()
    assert worker.begin_batch().should_continue


def makers(device):
    """For each kind of array that a worker on `device` takes, a function that copies a NumPy array into one."""
    devices = dict.fromkeys([device, torch.device("cpu")])
    return [*(lambda array, d=each: torch.from_numpy(np.array(array)).to(d) for each in devices), np.array]


def as_numpy(array):
    return array.numpy(force=True) if isinstance(array, torch.Tensor) else array


def assert_same(actual, expected):
    np.testing.assert_array_equal(as_numpy(actual), expected, strict=True)
