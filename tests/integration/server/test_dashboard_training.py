"""The dashboard of a job that really trains, from its start under `elf run` to a signal."""

import os
import re
import signal

import pytest

from support.browser import chromium
from support.dashboard import event_row, figures, headline, rows, spans
from support.operating import Background, until

SCRIPT = """
import os, pathlib, time, torch, elf

HERE = pathlib.Path(__file__).parent
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
name = f"pid-{os.getpid()}"
with elf.Trainer(model, optimizer, name=name, checkpoint_dir=HERE / "checkpoints", checkpoint_every=20) as trainer:
    for step in trainer.steps(torch.ones(64, 2), batch_size=8, epochs=10_000):
        for x in step:
            step.backward(model(x).square().mean() + (torch.nan if (HERE / "diverge").exists() else 0))
            time.sleep(0.05)
        optimizer.step()
"""


def seconds(text):
    value, unit = re.match(r"([\d.]+) (ms|s)\b", text).groups()
    return float(value) / (1000 if unit == "ms" else 1)


def kill(*workers):
    for worker in workers:
        os.kill(int(worker["Name"].removeprefix("pid-")), signal.SIGKILL)


@pytest.mark.long
def test_a_kill_an_outage_a_nan_and_a_signal(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    options = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    with chromium() as browser, Background("run", "-n", 2, *options, tmp_path / "train.py") as run:

        def timed_members():
            members = [row for row in rows(browser, "#workers") if row["Wait"][0].isdigit()]
            return members if len(members) == 2 else None

        browser.open(run.expect(r"dashboard=(\S+)")[0])
        members = until(timed_members)
        for member in members:
            parts = sum(seconds(member[part]) for part in ("Data", "Compute", "Wait"))
            assert parts == pytest.approx(seconds(member["Step"]), rel=0.02)

        kill(members[0])
        browser.expect("#events", "failure")
        cost = until(lambda: event_row(browser, "failure")["Cost"])
        assert 0 < seconds(cost) <= seconds(figures(browser)["Time lost"])

        members = until(timed_members)
        until(lambda: figures(browser)["Age of checkpoint"][0].isdigit())
        kill(*members)
        browser.expect("#events", "resume")
        until(lambda: event_row(browser, "resume")["Cost"])
        [[_, gap_end]], [[_, curve_end]] = spans(browser, "#loss .gap rect"), spans(browser, "#loss .curve")
        assert gap_end < curve_end

        (tmp_path / "diverge").touch()
        browser.expect("#not-finite", "The loss is not finite")

        run.process.terminate()
        assert run.wait() == 143
        assert "its last worker left (it got SIGTERM)" in headline(browser, "stopped")
