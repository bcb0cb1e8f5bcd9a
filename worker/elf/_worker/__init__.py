"""`Worker`: batches and collectives for any algorithm."""

from elf._worker.variable import Variable
from elf._worker.worker import Batch, Worker

__all__ = ["Batch", "Variable", "Worker"]
