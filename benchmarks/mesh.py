"""One exchange on the control channel, which carries the ballots, in groups of several sizes.

With more members than cores the wall time is mostly queueing. A member's CPU time is what carries over to a cluster.
"""

import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch.distributed as dist

from benchmarks.arena import DEADLINE, Arena, ask
from benchmarks.report import Options, Report
from elf._comm.control_channel import ControlChannel

_MESSAGE = bytes(64)
_EXCHANGES = 1000  # in one trial, over all members


def run(options: Options, report: Report) -> None:
    for size in (2, 4) if options.tiny else (2, 8, 32, 128):
        with Arena() as arena:
            members = [arena.spawn(f"rank {rank}", _work, arena.folder / "store", rank, size) for rank in range(size)]
            trials = [ask(members, max(10, _EXCHANGES // size)) for _ in range(1 + (options.trials or 5))][1:]
        report.row(f"Exchange among {size}: wall time", "elf", [trial[0][0] for trial in trials], "µs")
        costs = [sum(cpu for _, cpu in trial) / size for trial in trials]
        report.row(f"Exchange among {size}: a member's CPU time", "elf", costs, "µs")


def _work(pipe: Connection, store: Path, rank: int, size: int) -> None:
    channel = ControlChannel(rank, size, check=lambda: None)
    channel.connect(dist.FileStore(str(store), size), "127.0.0.1", DEADLINE)
    while count := pipe.recv():
        channel.allgather(b"")
        wall, cpu = time.monotonic(), time.process_time()
        for _ in range(count):
            channel.allgather(_MESSAGE)
        pipe.send(((time.monotonic() - wall) / count, (time.process_time() - cpu) / count))
