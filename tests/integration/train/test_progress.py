"""The progress bar on a terminal, and the lines that replace it elsewhere."""

import os
import pty
import re
import sys
import threading
from contextlib import suppress

from support import phased
from support.harness import kill
from support.regression import assert_finished, train


def train_on_a_terminal(actor, train=train, **options):
    ours, theirs = pty.openpty()
    shown = []

    def read():
        with suppress(OSError):  # how a terminal says that its other end is closed
            while data := os.read(ours, 4096):
                shown.append(data)

    reader = threading.Thread(target=read)
    reader.start()
    with open(theirs, "w") as sys.stderr:
        train(actor, **options)
    sys.stderr = sys.__stderr__
    reader.join()
    return b"".join(shown).decode()


def test_the_leader_draws_a_bar_on_a_terminal_and_its_successor_goes_on(cluster):
    terminal = {"TERM": "xterm", "COLUMNS": "100"}
    _, b, c = cluster.start(train_on_a_terminal, [{("inside", 3): kill}, {}, {}], env=terminal)
    assert re.search(r"━+.* step 21/21  loss [\d.e-]+  [\d,.]+ samples/s  2 workers", b.result())
    assert b.result().rindex("\x1b[?25h") > b.result().rindex("\x1b[?25l")  # the cursor is back
    assert "progress" not in b.result()
    assert "samples/s" not in c.result()


def test_each_phase_has_a_bar(cluster):
    shown = cluster.spawn(train_on_a_terminal, phased.train, env={"TERM": "xterm", "COLUMNS": "100"}).result()
    assert "phase 0  step 6/6" in shown and "phase 2  step 18/18" in shown


def test_the_bar_can_be_switched_off(cluster):
    assert "samples/s" not in cluster.spawn(train_on_a_terminal, progress=False).result()


def test_elsewhere_the_leader_logs_plain_lines(cluster):
    a, b = cluster.start(train, [{}, {}])
    assert_finished([a, b])
    assert re.search(r"progress .*step=21/21 loss=[\d.e-]+ samples_per_second=[\d.]+ workers=2\n", a.output)
    assert "\x1b" not in a.output
    assert "progress" not in b.output
