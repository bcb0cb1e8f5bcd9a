"""A launcher's child processes: their output is labelled, and they do not outlive it."""

import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from elf_controller._cli.launcher import reaper
from elf_proto._log import log_format

_READ_BYTES = 1 << 20  # more than a pipe holds, so one read empties it
_LINE_BYTES = 1 << 20  # longer lines are broken


class _Relay:
    """A pipe from one worker to our standard output or error, which it writes in whole lines."""

    def __init__(self, rank: int, target: int) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._rank, self._target = rank, target
        self._label = _label_json if log_format() == "json" else _label_text
        self._partial = b""

    def pump(self) -> None:
        with suppress(BlockingIOError):
            lines = (self._partial + os.read(self.reader, _READ_BYTES)).splitlines(keepends=True)
            self._partial = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            self._write(lines)
        if len(self._partial) >= _LINE_BYTES:
            self._end_line()

    def close(self) -> None:
        self.pump()
        self._end_line()
        os.close(self.reader)
        os.close(self.writer)

    def _end_line(self) -> None:
        if self._partial:
            self._write([self._partial + b"\n"])
            self._partial = b""

    def _write(self, lines: list[bytes]) -> None:
        # Training goes on if the terminal, or the reader of our output, has gone.
        with suppress(OSError), open(self._target, "wb", closefd=False) as target:
            target.writelines(self._label(self._rank, line) for line in lines)


def _label_text(rank: int, line: bytes) -> bytes:
    return b"[%d] %b" % (rank, line)


def _label_json(rank: int, line: bytes) -> bytes:
    text = line.decode(errors="replace").rstrip("\r\n")
    try:
        record = {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        record = {"event": text}
    return json.dumps({"local_rank": rank} | record).encode() + b"\n"


class Processes:
    """Each child has a session of its own, so a terminal's Ctrl-C reaches it only through `signal`."""

    def __init__(self, grace: float) -> None:
        self._children: dict[int, tuple[subprocess.Popen[bytes], list[_Relay]]] = {}
        self._selector = selectors.DefaultSelector()
        command = [sys.executable, "-I", "-S", reaper.__file__, str(grace)]
        self._reaper = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )

    def __len__(self) -> int:
        return len(self._children)

    def start(self, rank: int, command: Sequence[str], environment: Mapping[str, str]) -> int:
        out, err = relays = [_Relay(rank, 1), _Relay(rank, 2)]
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out.writer,
            stderr=err.writer,
            # With the reading ends open, a worker that outlives us can still print, and so leave in good order.
            pass_fds=[out.reader, err.reader],
            start_new_session=True,
        )
        self._children[rank] = child, relays
        self._update_reaper()
        for relay in relays:
            self._selector.register(relay.reader, selectors.EVENT_READ, relay)
        return child.pid

    def poll(self, seconds: float) -> dict[int, int]:
        """Relays output, waiting that long for some. Returns the exit code of each child that has ended."""
        for key, _ in self._selector.select(seconds):
            key.data.pump()
        ended = {rank: code for rank, (child, _) in self._children.items() if (code := child.poll()) is not None}
        for rank, code in ended.items():
            child, relays = self._children.pop(rank)
            if code:
                with suppress(OSError):  # loader processes that it left behind would hold its sockets and GPU
                    os.killpg(child.pid, signal.SIGKILL)
            self._update_reaper()
            for relay in relays:
                self._selector.unregister(relay.reader)
                relay.close()
        return ended

    def signal(self, number: int) -> None:
        """To the workers alone: their loader processes must keep going while they leave."""
        for child, _ in list(self._children.values()):
            child.send_signal(number)

    def close(self) -> None:
        """Leaves any children that remain to the reaper."""
        assert self._reaper.stdin
        self._reaper.stdin.close()
        self._selector.close()
        if not self._children:
            self._reaper.kill()
            self._reaper.wait()

    def _update_reaper(self) -> None:
        assert self._reaper.stdin
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(b" ".join(b"%d" % child.pid for child, _ in self._children.values()) + b"\n")
