"""A launcher's child processes: their output is labelled, and they do not outlive it."""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from elf_controller._cli.launcher import reaper
from elf_controller._cli.launcher.output import Output
from elf_controller._cli.launcher.relay import Relay
from elf_proto._name_socket import NameSocket

_FULL_SECONDS = 0.01  # between looks at an outlet that is full

REMOVED, INTERRUPTED, TERMINATED = 75, 130, 143
# Exit codes that are no crash, and what each makes the launcher's own.
LEFT = {
    0: REMOVED,
    REMOVED: REMOVED,
    INTERRUPTED: INTERRUPTED,
    TERMINATED: TERMINATED,
    -signal.SIGINT: INTERRUPTED,
    -signal.SIGTERM: TERMINATED,
}


class Exit(NamedTuple):
    """How a child ended."""

    rank: int
    code: int  # negative for a signal
    names: frozenset[str]  # those of the workers that it made
    last_error: str

    @property
    def crashed(self) -> bool:
        return self.code not in LEFT

    @property
    def raised(self) -> bool:
        return self.crashed and self.code > 0

    @property
    def quit_debugger(self) -> bool:
        return self.last_error == "bdb.BdbQuit"

    def __str__(self) -> str:
        if self.code < 0:
            return f"worker {self.rank} was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        reason = f": {self.last_error}" if self.raised and self.last_error else ""
        return f"worker {self.rank} exited with {self.code}{reason}"


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    out: Relay
    err: Relay
    names: NameSocket


class Processes:
    """Each child has a session of its own, so a terminal's Ctrl-C reaches it only through `signal`.

    An `interactive` one gets our standard input, and its prompts are shown.
    """

    def __init__(self, grace: float, output: Output, *, interactive: bool = False) -> None:
        self._children: dict[int, _Child] = {}
        self._output, self._is_interactive = output, interactive
        command = [sys.executable, "-I", "-S", reaper.__file__, str(grace)]
        self._reaper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )

    def __len__(self) -> int:
        return len(self._children)

    def start(self, rank: int, command: Sequence[str], environment: Mapping[str, str]) -> int:
        out, err, names = Relay(rank, self._output.out), Relay(rank, self._output.err), NameSocket()
        process = subprocess.Popen(
            command,
            env={**environment, **names.environment},
            stdin=None if self._is_interactive else subprocess.DEVNULL,
            stdout=out.writer,
            stderr=err.writer,
            # With the reading ends open, a worker that outlives us can still print, and so leave in good order.
            pass_fds=[out.reader, err.reader],
            start_new_session=True,
        )
        self._children[rank] = _Child(process, out, err, names)
        self._update_reaper()
        return process.pid

    def poll(self, seconds: float) -> list[Exit]:
        """Relays output, waiting that long for some. Returns the children that have ended."""
        self._relay(seconds)
        ended = [rank for rank, child in self._children.items() if child.process.poll() is not None]
        return [self._remove(rank) for rank in ended]

    def _relay(self, seconds: float) -> None:
        """A pipe whose outlet is full is left unread, so its worker waits as it would for the reader itself."""
        relays = [relay for child in self._children.values() for relay in (child.out, child.err)]
        flowing = {relay.reader: relay for relay in relays if not relay.outlet.is_full}
        poller = select.poll()
        for reader in flowing:
            poller.register(reader, select.POLLIN)
        ready = poller.poll(1000 * (seconds if len(flowing) == len(relays) else _FULL_SECONDS))
        for reader, _ in ready:
            flowing[reader].pump()
        if self._is_interactive and not ready:
            for relay in flowing.values():
                relay.show_prompt()

    def _remove(self, rank: int) -> Exit:
        process, out, err, names = self._children.pop(rank)
        if process.returncode:
            with suppress(OSError):  # loader processes that it left behind would hold its sockets and GPU
                os.killpg(process.pid, signal.SIGKILL)
        self._update_reaper()
        out.close()
        err.close()
        return Exit(rank, process.returncode, names.collect(), err.last_error())

    def signal(self, number: int, ranks: Container[int] | None = None) -> None:
        """To the workers alone: their loader processes must keep going while they leave."""
        for rank, child in list(self._children.items()):
            if ranks is None or rank in ranks:
                child.process.send_signal(number)

    def close(self) -> None:
        """Leaves any children that remain to the reaper."""
        assert self._reaper.stdin
        self._reaper.stdin.close()
        if not self._children:
            self._reaper.kill()
            self._reaper.wait()

    def _update_reaper(self) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(b" ".join(b"%d" % child.process.pid for child in self._children.values()) + b"\n")
