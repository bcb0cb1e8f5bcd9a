"""`Variable`: a named broadcast or sum, on which all members of a job agree before they join."""

from collections.abc import Callable
from concurrent.futures import Future

import torch

from elf._comm import collectives, reductions
from elf._comm.arrays import Array, assign, check, describe
from elf._comm.group import Group
from elf._worker.calls import CallQueue
from elf_proto._errors import UsageError


class Variable:
    """A named collective: a broadcast from rank 0 if its kind is "global", a sum if it is "weight"."""

    def __init__(self, name: str, kind: str, calls: CallQueue, device: torch.device) -> None:
        self.name, self.kind = name, kind
        self._calls, self._device = calls, device
        self._call = "allreduce" if kind == "weight" else "broadcast"

    def execute(self, src: Array, dst: Array | None = None) -> Array:
        """Runs the operation and returns the result, which is in `dst`, or in `src` if there is no `dst`."""
        _check(src, dst)
        return self._calls.run(self._call, lambda group: self._run(group, src, dst))

    def execute_async(
        self, src: Array, dst: Array | None = None, done: Callable[[], object] | None = None
    ) -> Future[Array]:
        """Starts the operation, after those started before it. Leave `src` and `dst` alone until it has ended.

        `done()` is called when it has ended, either way: on another thread, just before the future is resolved.
        """
        _check(src, dst)
        if done is not None and not callable(done):
            raise UsageError(f"done must be a function of no arguments, not {done!r}")
        devices = {self._device, *(array.device for array in (src, dst) if isinstance(array, torch.Tensor))}
        streams = [torch.cuda.current_stream(device) for device in devices if device.type == "cuda"]

        def run(group: Group) -> Array:
            for stream in streams:  # to queue behind the kernels that are still computing `src`
                torch.cuda.set_stream(stream)
            return self._run(group, src, dst)

        return self._calls.start(self._call, run, done)

    def _run(self, group: Group, src: Array, dst: Array | None) -> Array:
        if dst is None:
            dst = src
        else:
            assign(dst, src)
        if self.kind == "weight":
            reductions.allreduce(group, dst, "sum", f"{self.name!r}, ")
        else:
            collectives.broadcast(group, dst, 0, f"{self.name!r}, ")
        return dst


def _check(src: Array, dst: Array | None) -> None:
    check(src, "src", written=dst is None)
    if dst is not None:
        check(dst, "dst", written=True)
        if describe(src) != describe(dst):
            raise UsageError(f"src is {describe(src)}, but dst is {describe(dst)}")
