"""One stream of a worker's output, labelled and passed on in whole lines."""

import json
import os
from collections import deque
from contextlib import suppress

from elf_controller._cli.launcher.output import Outlet
from elf_proto._limits import MAX_REASON_CHARS
from elf_proto._log import log_format

_READ_BYTES = 1 << 20  # more than a pipe holds, so one read empties it
_LINE_BYTES = 1 << 20  # longer lines are broken
_TAIL_LINES = 200


class Relay:
    """A pipe, whose `writer` is for the worker."""

    def __init__(self, rank: int, outlet: Outlet) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self.outlet, self._rank = outlet, rank
        self._label = _label_json if log_format() == "json" else _label_text
        self._partial = b""
        self._is_labelled = False  # the line that is under way
        self._tail: deque[bytes] = deque(maxlen=_TAIL_LINES)

    def pump(self) -> None:
        with suppress(BlockingIOError):
            lines = (self._partial + os.read(self.reader, _READ_BYTES)).splitlines(keepends=True)
            self._partial = b"" if lines[-1].endswith((b"\n", b"\r")) else lines.pop()
            self._write(lines)
        if len(self._partial) >= _LINE_BYTES:
            self._end_line()

    def show_prompt(self) -> None:
        """Passes on an unfinished line, in case its worker is waiting for an answer."""
        if self._partial and self._label is _label_text:
            self._write([self._partial])
            self._partial, self._is_labelled = b"", True

    def close(self) -> None:
        self.pump()
        self._end_line()
        os.close(self.reader)
        os.close(self.writer)

    def last_error(self) -> str:
        """The exception of the last traceback, which notes and warnings may follow. Without one, the last line."""
        lines = [line.decode(errors="replace").rstrip() for line in self._tail if line.strip()]
        last_frame = max((index for index, line in enumerate(lines) if line.startswith('  File "')), default=-1)
        return next((line for line in lines[last_frame:] if not line.startswith(" ")), "")

    def _end_line(self) -> None:
        if self._partial or self._is_labelled:
            self._write([self._partial + b"\n"])
            self._partial = b""

    def _write(self, lines: list[bytes]) -> None:
        self._tail.extend(line[:MAX_REASON_CHARS] for line in lines[-_TAIL_LINES:])
        if lines and self._is_labelled:
            self.outlet.put(lines.pop(0))
            self._is_labelled = False
        self.outlet.put(b"".join(self._label(self._rank, line) for line in lines))


def _label_text(rank: int, line: bytes) -> bytes:
    return b"[%d] %b" % (rank, line)


def _label_json(rank: int, line: bytes) -> bytes:
    text = line.decode(errors="replace").rstrip("\r\n")
    try:
        record = {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        record = {"event": text}
    return json.dumps({"local_rank": rank} | record).encode() + b"\n"
