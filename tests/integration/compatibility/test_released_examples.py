"""A release's examples, as they are in its archive, on today's code."""

import importlib
import math
import os
import re
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import elf
from support.harness import await_go, wait_until
from support.releases import ARCHIVES
from support.scripts import relay, run_script


def run_alone(cluster, script, folder, *arguments):
    process = cluster.spawn(run_script, script.read_text(), folder, *arguments)
    assert process.result()
    return process.output


def check_convnet(cluster, script, folder):
    leader, _ = relay(cluster, script.read_text(), folder, "--epochs=2", kill_at=25)
    assert float(re.search(r"epoch 1: accuracy (\S+)%", leader.output)[1]) > 70
    assert torch.load(folder / "convnet.pt")["0.1.num_batches_tracked"] == 2 * 45


def check_digits(cluster, script, folder):
    assert float(re.search(r"epoch 19: test accuracy (\S+)%", run_alone(cluster, script, folder))[1]) > 90


def check_kmeans(cluster, script, folder):
    assert float(re.search("from scikit-learn's centres: (.*)", run_alone(cluster, script, folder))[1]) < 1e-10


def check_worker_loop(cluster, script, folder):
    workers = cluster.start(run_script, [{}, {}], script.read_text(), folder)
    assert all(worker.result() for worker in workers)
    assert re.findall("weights: (.*)", "".join(worker.output for worker in workers)) == ["2.000 -3.000 0.500"]


LINES = [f"the elf mended {count} shoes{' and one more' * (count % 4)}" for count in range(17)]


def finetune(actor, script, folder):
    """Runs it on a tiny model. Returns the perplexity of that model, and of the one that it saved."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = {word: number for number, word in enumerate(["<end>", *sorted(set(" ".join(LINES).split()))])}
    tokenizer = Tokenizer(models.WordLevel(words, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder / "tiny")
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(words), n_embd=32, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(folder / "tiny")
    (folder / "text.txt").write_text("\n".join(LINES))
    options = ["--model=tiny", "--batch-size=3", "--micro-batch-size=2", "--checkpoints=checkpoints"]
    run_script(actor, script.read_text(), folder, "text.txt", *options)

    def perplexity(name):
        model = GPT2LMHeadModel.from_pretrained(folder / name).eval()
        lines = [torch.tensor([[*tokenizer.encode(line).ids, 0]]) for line in LINES[::10]]
        total = sum(model(line, labels=line).loss.item() * (line.numel() - 1) for line in lines)
        return math.exp(total / sum(line.numel() - 1 for line in lines))

    return perplexity("tiny"), perplexity("finetuned")


def check_finetune_lm(cluster, script, folder):
    process = cluster.spawn(finetune, script, folder, env={"HF_HUB_OFFLINE": "1"})
    before, after = process.result()
    assert after < 0.98 * before
    assert float(re.search(r"epoch 2: perplexity (\S+)", process.output)[1]) == pytest.approx(after, abs=0.01)
    assert elf.load_checkpoint(folder / "checkpoints")["step"] == 3 * 5


def hurried_work(name, *arguments):
    """The demo pads its steps so that a kill, a join and a leave fit in. This waits for each instead."""
    demo, steps = importlib.import_module("demo"), elf.Trainer.steps

    def held(trainer, *arguments, **options):
        for step in steps(trainer, *arguments, **options):
            yield step
            if (step.index, name) == (demo.KILL_AT, "ash"):
                wait_until(lambda: False, "the demo to kill this worker")
            if step.index in (demo.JOIN_AT, demo.LEAVE_AT):
                await_go(None, trainer)

    demo.STEP_SECONDS, elf.Trainer.steps = 0, held
    demo.work(name, *arguments)


def run_demo(actor, script):
    os.chdir(script.parent)  # where the demo's fork server looks for what it preloads
    sys.path.insert(0, str(script.parent))
    demo = importlib.import_module("demo")
    demo.work = hurried_work
    demo.main()
    sys.stdout.flush()
    return True


def check_demo(cluster, script, folder):
    process = cluster.spawn(run_demo, script, env={"CUDA_VISIBLE_DEVICES": ""})
    assert process.result()  # it exits with an error unless the weights are those of one plain process
    assert re.search("workers +3 → 2 → 3 → 2\n", process.output)


def examples(archive):
    with tarfile.open(archive) as content:
        return sorted(path.stem for path in map(Path, content.getnames()) if path.match("examples/*.py"))


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release, archive in ARCHIVES.items() for name in examples(archive)],
    indirect=["release"],
    scope="session",
)
def test_it_runs_unchanged(release, name, cluster, tmp_path):
    """An example with no `check_NAME` above fails."""
    globals()[f"check_{name}"](cluster, release.folder / "examples" / f"{name}.py", tmp_path)
