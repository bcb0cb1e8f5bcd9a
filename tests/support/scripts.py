"""Runs a user's script, unchanged, in a worker of the test harness."""

import gzip
import os
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import elf
from support.harness import await_go, kill
from support.regression import sizes

DOCS = Path(__file__).parents[2] / "docs"
TEXTS = [topics[name] for name in ("assert", "break", "del", "if", "lambda")]  # from Python's manual


def write_corpus(folder):
    for number, text in enumerate(TEXTS):
        (folder / f"{number}.txt.gz").write_bytes(gzip.compress(text.encode()))
    return sorted(map(str, folder.glob("*.gz")))


def blocks(page):
    """Each section's block of code, by its heading."""
    sections = re.split(r"^#+ (?=[A-Z])", (DOCS / page).read_text(), flags=re.MULTILINE)
    found = {section.partition("\n")[0]: re.findall(r"```\w+\n(.*?)```", section, re.DOTALL) for section in sections}
    return {heading: "".join(code) for heading, code in found.items() if code}


def run_script(actor, source, folder, *arguments, **step_options):
    """Its Trainer tells each step's loss, and gets the places "before" and "after" and any `step_options`."""

    class Scripted(elf.Trainer):
        def steps(self, dataset, **options):
            for step in super().steps(dataset, **options | {k: eval(v, names) for k, v in step_options.items()}):
                actor.at("before", step.index, self)
                yield step
                actor.tell("step", (step.index, self.world_size))
                actor.tell("loss", (step.index, step.loss))
                actor.tell("indices", (step.index, step.indices))
                actor.at("after", step.index, self)

    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    sys.argv, names = ["script", *map(str, arguments)], {"__name__": "__main__"}
    with mock.patch.object(elf, "Trainer", Scripted), mock.patch.object(elf, "device", lambda: actor.device):
        exec(source, names)
    sys.stdout.flush()
    return True


def relay(cluster, source, folder, *arguments, kill_at=3, **step_options):
    """One worker starts, a second joins at step 2, and the first is killed. Returns the second, and all losses."""
    script = {("after", 0): await_go, ("before", kill_at): kill}
    first = cluster.spawn(run_script, source, folder, *arguments, script=script, **step_options)
    first.reached("after", 0)
    second = cluster.spawn(run_script, source, folder, *arguments, **step_options)
    for workers in (2, 1):  # each wait has a deadline of its own, which a large model on a busy machine needs
        second.wait_for("step", lambda step, workers=workers: step[1] == workers)
    second.result()
    assert (sizes(first), sizes(second)) == ([1, 2], [2, 1])
    return second, dict(first.told("loss") + second.told("loss"))


def disturb(make_cluster, source, folder, *arguments, first_step=0, device="cpu"):
    """Of two workers one is killed, and a third joins. Then all are, and three resume. Returns the first, and those."""
    cluster, at, script = make_cluster(device=device), first_step.__add__, (source, folder, *arguments)
    scripts = [{("after", at(3)): await_go, ("before", at(12)): kill}, {("before", at(2)): kill}]
    old, victim = cluster.start(run_script, scripts, *script)
    old.reached("after", at(3))
    joiner = cluster.spawn(run_script, *script, script={("before", at(12)): kill})
    assert [each.exit_code() for each in (old, victim, joiner)] == [-9] * 3
    resumed = make_cluster(device=device).start(run_script, [{}] * 3, *script)
    assert all(each.result() for each in resumed)
    assert (sizes(old), sizes(resumed[0])) == ([2, 1, 2], [3])
    assert resumed[0].told("step")[0][0] > first_step
    return old, resumed
