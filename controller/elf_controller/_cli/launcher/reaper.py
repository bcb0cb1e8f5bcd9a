"""Stops a launcher's workers if the launcher dies. It is run by path, on the standard library alone.

Its input has a line for each change, with the pids of all live workers. The input ends when the launcher does.
"""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable


def reap(grace: float) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # schedulers send these to every process
    pids = [int(pid) for line in deque(sys.stdin, maxlen=1) for pid in line.split()]
    pids = _send(os.kill, pids, signal.SIGTERM)
    deadline = time.monotonic() + grace
    while (pids := _send(os.killpg, pids, 0)) and time.monotonic() < deadline:
        time.sleep(0.1)
    _send(os.killpg, pids, signal.SIGKILL)


def _send(kill: Callable[[int, int], None], pids: list[int], number: int) -> list[int]:
    """Returns those that are still there."""
    reached = []
    for pid in pids:
        try:
            kill(pid, number)
        except OSError:
            continue
        reached.append(pid)
    return reached


if __name__ == "__main__":
    reap(float(sys.argv[1]))
