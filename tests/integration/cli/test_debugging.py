"""`elf stacks`, and `breakpoint()` under `elf run`."""

import json
import os
import pty
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from elf_proto import elf_pb2 as pb
from support.harness import freeze, pause, wait_until
from support.operating import ELF, SECONDS, elf, elf_in_process, until
from support.regression import assert_finished, train

SCRIPT = f"""
import sys
sys.path.append({str(Path(__file__).parents[2])!r})
import elf, torch
from support.regression import SCHEDULE, build, dataset

model, optimizer, warm_up = build()
stops = [3]
with elf.Trainer(model, optimizer, state={{"warm_up": warm_up}}, step_timeout=1) as trainer:
    for step in trainer.steps(dataset(), **SCHEDULE):
        for x, y in step:
            if step.index in stops:
                stops.clear()
                breakpoint()
            step.backward(torch.nn.functional.mse_loss(model(x), y))
            step.add(samples=len(x))
        optimizer.step()
        warm_up.step()
"""


def read_a_lost_file(actor, trainer):
    threading.Thread(target=pause, args=(actor, trainer), name="uploader \x1b[2J", daemon=True).start()
    threading.Event().wait()


def test_stacks_show_the_member_that_hangs(any_cluster, monkeypatch, capsys):
    cluster = any_cluster
    _, odd, *_ = cluster.start(train, [{}, {("inside", 3): read_a_lost_file}, {}, {}])
    odd.reached("inside", 3)

    def stacks(*args):
        return elf_in_process(monkeypatch, capsys, "stacks", "--controller", cluster.address, *args)

    def folded():
        return [(each["thread"], sorted(each["workers"])) for each in json.loads(stacks("--json")[1])["stacks"]]

    wait_until(lambda: folded() == [("", ["w1"]), ("", ["w0", "w2", "w3"]), ("uploader \x1b[2J", ["w1"])])
    shown = stacks()[1]
    assert shown.count("\n\n") == 2, shown
    hanging, waiting, uploader = shown.split("\n\n")
    assert hanging.startswith("default  1 worker: w1\n") and " in read_a_lost_file\n" in hanging
    assert waiting.startswith("default  3 workers: w0, w2, w3\n") and "(waiting for other members" in waiting
    assert "thread uploader" in uploader and "\x1b" not in uploader
    assert re.findall(r"worker: (\S+)", stacks("w2")[1]) == ["w2"]
    assert stacks("w9") == (1, "", "elf: no running worker is named 'w9'\n")


def test_those_that_wait_come_last_even_if_they_are_fewer(cluster):
    _, *hanging = cluster.start(train, [{}, {("inside", 3): pause}, {("inside", 3): pause}])
    for each in hanging:
        each.reached("inside", 3)

    def folded():
        return [sorted(each.workers) for each in cluster.call("ListStacks", pb.ListStacksRequest()).stacks]

    wait_until(lambda: folded() == [["w1", "w2"], ["w0"]])


def test_a_frozen_member_is_named_for_not_answering(make_cluster):
    cluster = make_cluster(lease=SECONDS)
    frozen, other = cluster.start(train, [{("inside", 3): freeze}, {}])
    frozen.reached("inside", 3)
    assert elf("stacks", "--controller", cluster.address).stdout.startswith("default  1 worker: w0\n  no answer")
    frozen.signal(signal.SIGCONT)
    assert_finished([frozen, other])


class Terminal:
    """`elf run -n 1`, with a person in front of it."""

    def __init__(self, folder, *options, script=SCRIPT):
        (folder / "train.py").write_text(script)
        self.keyboard, device = pty.openpty()
        command = [*ELF, "run", "-n", "1", *options, folder / "train.py"]
        self.process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device, start_new_session=True)
        os.close(device)
        os.set_blocking(self.keyboard, False)
        self._screen = b""

    @property
    def screen(self):
        try:
            while data := os.read(self.keyboard, 1 << 16):
                self._screen += data
        except OSError:
            pass
        return self._screen.decode()

    def answer(self, number, line):
        until(lambda: self.screen.count("(Pdb) ") == number)
        os.write(self.keyboard, f"{line}\n".encode())

    def exit_code(self):
        until(lambda: self.screen and self.process.poll() is not None)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait(SECONDS)
        print(self.screen)
        os.close(self.keyboard)


def test_a_stop_at_a_breakpoint_outlasts_every_timeout_and_evicts_nobody(make_cluster, tmp_path):
    cluster = make_cluster(lease=2)
    other = cluster.spawn(train, initial_workers=2, step_timeout=1)
    with Terminal(tmp_path, "--controller", cluster.address, "--initial-workers", "2") as terminal:
        terminal.answer(1, "p step.index + 1000")
        wait_until(lambda: (job := cluster.job()).state == "recovering" and job.step_age_seconds > 3)
        assert cluster.job().reason.startswith("stopped in a debugger: ")
        assert "in interaction" in str(cluster.call("ListStacks", pb.ListStacksRequest()))
        terminal.answer(2, "continue")
        assert terminal.exit_code() == 0
        assert "1003" in terminal.screen and "stuck" not in terminal.screen
    other.result()
    assert (cluster.failures(), len(cluster.events("join"))) == ([], 2)


@pytest.mark.long
@pytest.mark.parametrize(("last_word", "exit_code"), [("continue", 0), ("quit", 1)])
def test_a_lone_worker_at_a_breakpoint(tmp_path, last_word, exit_code):
    with Terminal(tmp_path, "--listen", "127.0.0.1:0") as terminal:
        terminal.answer(1, "import time; time.sleep(2.5)")  # beyond step_timeout
        terminal.answer(2, last_word)
        assert terminal.exit_code() == exit_code
        assert terminal.screen.count("worker started") == 1 and "stuck" not in terminal.screen


@pytest.mark.long
@pytest.mark.parametrize("goes_on", [True, False])
def test_ctrl_c_leaves_with_a_checkpoint_at_a_breakpoint_or_after_one(tmp_path, goes_on):
    script = SCRIPT.replace("step_timeout=1", f"leave_timeout=1, checkpoint_dir={str(tmp_path / 'saved')!r}")
    script = script.replace("**SCHEDULE", "batch_size=12, max_steps=10**9") + "        step.index == 5 and print('on')"
    with Terminal(tmp_path, "--listen", "127.0.0.1:0", script=script) as terminal:
        terminal.answer(1, "continue" if goes_on else "p 'on'")
        until(lambda: re.search(r"\bon'?\s*$", terminal.screen.partition("(Pdb)")[2], re.M))
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.exit_code() == 130
        assert "killing" not in terminal.screen
    assert list((tmp_path / "saved").glob("step-*.pt"))
