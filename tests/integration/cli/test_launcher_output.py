"""`elf run` when whoever should read its output is slow, or does not read at all."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from support.launching import OWN
from support.operating import ELF, SECONDS, is_alive, until

# Writes until it has been held up for a while, since only the launcher's refusal to read can do that.
FLOOD = """
import select
def flood(descriptor):
    lines = 0
    while select.select([], [descriptor], [], 0.5)[1]:
        os.write(descriptor, b"%0999d\\n" % lines)
        lines += 1
        assert lines < 50_000, "the launcher takes output without bound"
    return lines
"""


@contextmanager
def unread(*args, program=ELF, **streams):
    with subprocess.Popen([*program, "run", "-n", "1", *map(str, (*OWN, *args))], **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("descriptor", "streams"),
    [(1, {"stdout": subprocess.PIPE}), (2, {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT})],
)
def test_signals_the_controller_and_the_grace_do_not_wait_for_a_reader(script, tmp_path, descriptor, streams):
    path = script(f"""{FLOOD}
def leave(*_):
    os.write({descriptor}, b"leaving\\n" * 50_000)
    (HERE / "told").touch()
signal.signal(signal.SIGTERM, leave)
signal.signal(signal.SIGUSR1, lambda *_: (HERE / "notified").touch())
flood({descriptor})
join().finish()
(HERE / "finished").touch()
await_file("never")
""")
    with unread("--grace", "1500ms", path, **streams) as run:
        until((tmp_path / "finished").exists)
        children = psutil.Process(run.pid).children()
        run.send_signal(signal.SIGUSR1)
        until((tmp_path / "notified").exists)
        run.terminate()
        assert run.wait(20) == 143
    assert (tmp_path / "told").exists()
    assert not any(is_alive(child.pid) for child in children)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_reader_that_comes_after_the_end_loses_nothing(script, tmp_path, blocking):
    path = script(FLOOD + "(HERE / 'lines').write_text(str(flood(1))); join().finish()")
    reader, writer = os.pipe()
    os.set_blocking(writer, blocking)
    with open(reader) as output, unread("--grace", 0, path, stdout=writer, stderr=subprocess.PIPE, text=True) as run:
        os.close(writer)
        assert any("the job finished" in line for line in run.stderr)
        count = int((tmp_path / "lines").read_text())
        assert 1000 < count < 2000
        assert output.read().splitlines() == [f"[0] {number:0999}" for number in range(count)]
        assert run.wait(SECONDS) == 0


def test_the_wait_for_a_reader_that_never_comes_ends(script):
    impatient = "from elf_controller._cli import launcher, main; launcher.output._STALL_SECONDS = 0.1; main()"
    path = script("print('x' * 500_000); join().finish()")
    with unread(path, program=[sys.executable, "-c", impatient], stdout=subprocess.PIPE) as run:
        assert run.wait(SECONDS) == 0


def test_a_reader_that_has_gone_does_not_stop_the_job(script):
    with unread(script("print('x' * 5_000_000); join().finish()"), stdout=subprocess.PIPE) as run:
        run.stdout.close()
        assert run.wait(SECONDS) == 0
