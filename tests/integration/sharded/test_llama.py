"""examples/pretrain_llama.py, through every kind of change and as people start it; and the code in the docs."""

import os
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import elf
from support import regression, replicas
from support.harness import DEADLINE, await_go, await_workers, freeze, kill, terminate
from support.regression import assert_close, sizes
from support.scripts import blocks, run_script, write_corpus
from support.streams import batches

LLAMA = Path(__file__).parents[3] / "examples/pretrain_llama.py"
SOURCE = (
    f"import sys, torch; torch.set_default_dtype(torch.float64); sys.path.append({str(LLAMA.parent)!r})\n"
    + LLAMA.read_text()
)
STEPS = 24
OPTIONS = [f"--steps={STEPS}", "--batch-size=7", "--context=12", "--width=8", "--checkpoints=run"]
OPTIONS += ["--checkpoint-every=3"]


def pretrain_plainly(actor, shards):
    torch.set_default_dtype(torch.float64)
    sys.path.append(str(LLAMA.parent))
    names = runpy.run_path(LLAMA)
    tokenize, vocabulary = names["load_tokenizer"](None)
    stream = elf.Stream(shards, names["read_documents"], transform=partial(names["pack"], tokenize, 12))
    names["initialise"](model := names["Llama"](vocabulary, 8, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _, _, rows in batches(stream, batch_size=7, max_steps=STEPS):
        optimizer.zero_grad()
        model(torch.stack(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


@pytest.fixture
def shards(tmp_path, make_cluster):
    """The test must leave one plain process's weights."""
    yield (files := write_corpus(tmp_path))
    assert_close(torch.load(tmp_path / "llama.pt"), make_cluster().spawn(pretrain_plainly, files).result())


@pytest.mark.long
def test_a_kill_a_join_a_freeze_a_leave_and_a_resume_at_another_size(make_cluster, tmp_path, device, shards):
    cluster, script = make_cluster(device=device, lease=4), (SOURCE, tmp_path, *shards, *OPTIONS)
    oldest = {("after", 3): await_workers(6), ("after", 11): await_go, ("before", 18): kill}
    scripts = [{0: oldest}, {1: {("before", 2): kill}}, {0: {("before", 8): freeze}}]
    a, b, c = replicas.start(cluster, run_script, scripts, *script)
    a[0].reached("after", 3)
    d = replicas.spawn(cluster, run_script, *script, scripts={1: {("after", 11): terminate}})
    assert [process.exit_code() for process in a + b] == [-9, 1, 1, -9]
    assert [process.exit_code() for process in d] == [75, 143]
    assert sizes(a[1]) == [6, 4, 6, 4, 2]
    (resumed,) = replicas.start(make_cluster(device=device), run_script, [{}], *script, size=3)
    assert all(process.result() for process in resumed)
    assert resumed[0].told("step")[0] in [(15, 3), (18, 3)]
    assert c[1].exit_code() == 1  # from inside FSDP's all-gather


def launch(tmp_path, command, shards, **variables):
    """The second process of the first replica kills itself once."""
    crash = """
import elf, os, pathlib
steps = elf.Trainer.steps
def crashing(*arguments, **options):
    for step in steps(*arguments, **options):
        if step.index == 7 and os.environ["LOCAL_RANK"] == "1" and not (mark := pathlib.Path("crashed")).exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        yield step
elf.Trainer.steps = crashing
"""
    (tmp_path / "train.py").write_text(crash + SOURCE)
    command = [sys.executable, "-m", *command, "train.py", *shards, *OPTIONS]
    options = {"cwd": tmp_path, "env": os.environ | variables, "text": True, "timeout": 2 * DEADLINE}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.long
def test_elf_run_starts_a_crashed_replica_again(tmp_path, shards, device):
    command = ["elf_controller", "run", "-n", "2", "--replica-size", "2", "--listen", "127.0.0.1:0"]
    output = launch(tmp_path, command, shards)
    assert output.count("replica crashed; restart 1 of 3") == 1
    assert output.count("resumed from a checkpoint") == 2


@pytest.mark.long
def test_torchrun_alone_is_one_replica(tmp_path, shards):
    command = ["torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    assert launch(tmp_path, command, shards, **variables).count("resumed from a checkpoint") == 2


PAGE = """
import torch, torch.nn.functional as F
from support.replicas import Net as Tokens, rows
torch.set_default_dtype(torch.float64)
class Net(Tokens):
    def forward(self, x):
        return super().forward(x).transpose(1, 2)
dataset = torch.utils.data.TensorDataset(rows(70).tensors[0], rows(70).tensors[0].flip(1))
"""


def test_the_code_in_the_docs(any_cluster, tmp_path):
    for replica in replicas.start(
        any_cluster, run_script, [{}, {}], PAGE + blocks("sharded.md")["Sharded models"], tmp_path
    ):
        assert all(process.result() for process in replica)
    assert_close(torch.load(tmp_path / "model.pt"), any_cluster.spawn(follow_the_docs_plainly).result())


def follow_the_docs_plainly(actor):
    exec(PAGE, names := {})
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW((model := names["Net"]()).parameters())
    for indices in regression.batches(70, batch_size=32, epochs=3):
        x, y = names["dataset"][indices]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        replicas.update(model, optimizer, 1.0)
    return model.state_dict()
