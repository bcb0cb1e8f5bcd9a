"""Which GPU each worker gets, settled among all the launchers on a host.

A claim is a bound abstract Unix socket: only one process can have a name, and the kernel frees it when that one dies.
"""

import errno
import hashlib
import itertools
import socket
from collections.abc import Collection, Sequence
from contextlib import ExitStack


class Seats:
    """A launcher's places on the GPUs. With no `gpus`, its workers are just numbered.

    `job` is the same for all of a job's launchers. `taken` has the GPUs on which the controller knows of its workers,
    who may have claimed nothing here: another launcher started them, or they are in another container.
    """

    def __init__(self, gpus: Sequence[str], job: str, taken: Collection[str]) -> None:
        self._gpus, self._job, self._taken = gpus, job, taken
        self._claims: dict[int, ExitStack] = {}
        self._sharing: set[int] = set()

    def take(self) -> int:
        """Claims the least crowded GPU, and returns the worker's LOCAL_RANK."""
        claims = ExitStack()
        rank = self._claim_gpu(claims) if self._gpus else len(self._claims)
        self._claims[rank] = claims
        return rank

    def shares(self, rank: int) -> bool:
        """Whether another worker of the same job was on its GPU first."""
        return rank in self._sharing

    def release(self, rank: int) -> None:
        self._claims[rank].close()

    def close(self) -> None:
        for rank in self._claims:
            self.release(rank)

    def _claim_gpu(self, claims: ExitStack) -> int:
        # Each GPU is used once before any is used again, so a rank is a GPU's index while there are enough of them.
        first = len(self._claims) - len(self._claims) % len(self._gpus)
        choices = [(rank, gpu) for rank, gpu in enumerate(self._gpus, first) if rank not in self._claims]
        rank, gpu = next(
            (rank, gpu)
            for seat in itertools.count()
            for rank, gpu in choices
            if (seat or gpu not in self._taken) and _claim(f"{gpu} seat {seat}", claims)
        )
        if gpu in self._taken or not _claim(f"{gpu} first of {self._job}", claims):
            self._sharing.add(rank)
        return rank


def _claim(name: str, claims: ExitStack) -> bool:
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)  # it never listens, so nothing can be sent to it
    try:
        holder.bind(f"\0elf-gpu-{hashlib.sha256(name.encode()).hexdigest()}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    claims.enter_context(holder)
    return True
