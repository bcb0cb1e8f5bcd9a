"""The examples through a join and a kill, each beside itself with the one line changed back."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import elf
from support.both_ways import assert_same
from support.harness import DEADLINE
from support.scripts import blocks, relay, run_script
from support.with_lightning import logged

EXAMPLES = Path(__file__).parents[3] / "examples"
LINES = [f"The elf mended {count} shoes{' and one more' * (count % 4)} last night." for count in range(23)]
pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]  # the first run downloads the model


def both_ways(cluster, tmp_path, name, change, *arguments, prelude=""):
    source = f"import sys, torch; sys.path.append({str(EXAMPLES)!r}); {prelude}\n" + (EXAMPLES / name).read_text()
    assert source.count(change[0]) == 1
    stock = cluster.spawn(run_script, source.replace(*change), tmp_path / "stock", *arguments)
    relay(cluster, source, tmp_path / "elf", *arguments)
    stock.result()
    return tmp_path / "elf", tmp_path / "stock"


@pytest.mark.parametrize(
    ("name", "change", "weights", "options"),
    [
        (
            "finetune_trainer.py",
            ("from elf.transformers", "from transformers"),
            "model.safetensors",
            ["--batch-size=2"],
        ),
        (
            "finetune_trl.py",
            ("elastic(SFTTrainer)", "SFTTrainer"),
            "adapter_model.safetensors",
            ["--batch-size=1", "--length=24"],
        ),
    ],
)
def test_a_fine_tune_of_distilgpt2(cluster, tmp_path, name, change, weights, options):
    (text := tmp_path / "text.txt").write_text("\n".join(LINES))
    folders = both_ways(cluster, tmp_path, name, change, text, *options, "--epochs=1", "--no-dropout", "--output=.")
    histories = [json.loads((each / "trainer_state.json").read_text())["log_history"] for each in folders]
    for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        own, stock = ([logs[key] for logs in each if key in logs] for each in histories)
        assert own == pytest.approx(stock, rel=1e-3)
    # Adam turns the rounding in a gradient near zero into a whole step, so single weights may differ by that.
    own, stock = (torch.cat([each.flatten() for each in load_file(folder / weights).values()]) for folder in folders)
    assert (own - stock).abs().mean() < 1e-7
    for folder in folders:
        (folder / weights).unlink()  # pytest keeps its folders


def test_the_image_model(any_cluster, tmp_path):
    arguments = "lightning_convnet.py", ("ElasticStrategy(),", "'auto',"), "--epochs=2", "--no-shuffle"
    folders = both_ways(any_cluster, tmp_path, *arguments, prelude="torch.set_default_dtype(torch.float64)")
    torch.testing.assert_close(*map(logged, folders))
    assert logged(folders[0])[-1]["accuracy"] > 0.8
    torch.testing.assert_close(*(torch.load(next(each.rglob("*.ckpt")), "cpu")["state_dict"] for each in folders))


UNDER_THE_LAUNCHER = """
import sys, types, torch
from support.harness import Actor
from support.with_transformers import Script, train
actor = Actor("w", sys.argv[1], {}, types.SimpleNamespace(send_bytes=len))
if (result := train(actor, Script(), "output"))["leader"]:
    torch.save(result["weights"], "weights.pt")
"""


def test_under_elf_run_where_accelerate_starts_a_process_group(alone, device, tmp_path):
    from support.with_transformers import Script, train

    (tmp_path / "train.py").write_text(UNDER_THE_LAUNCHER)
    command = [sys.executable, "-m", "elf_controller", "run", "-n", "2", "--listen", "127.0.0.1:0", "train.py", device]
    path = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    subprocess.run(command, cwd=tmp_path, env=os.environ | path, timeout=2 * DEADLINE, check=True)
    stock = alone.spawn(train, Script().in_one_process(2), tmp_path / "stock", is_stock=True)
    assert_same(torch.load(tmp_path / "weights.pt", "cpu"), stock.result()["weights"], 2e-5)


PAGE = """
import torch, torch.nn.functional as F
from support.regression import build, dataset
model, optimizer, _ = build()
model, dataset = model.float(), [(x.float(), y.float()) for x, y in dataset()]
"""


def test_the_recipe_for_accelerate(cluster, tmp_path):
    source = PAGE + blocks("frameworks.md")["Accelerate"]
    alone = cluster.spawn(run_script, source, tmp_path / "alone", env={"ELF_CONTROLLER": ""})
    relay(cluster, source, tmp_path / "elf")
    alone.result()
    assert_same(torch.load(tmp_path / "elf/model.pt"), torch.load(tmp_path / "alone/model.pt"), 1e-4)


@pytest.mark.parametrize(("wrapped", "advice"), [("model", "evaluation_mode=True"), ("optimizer", "the plain one")])
def test_what_prepare_has_wrapped_is_refused(cluster, tmp_path, wrapped, advice):
    source = f"{PAGE}import accelerate, elf\n{wrapped} = accelerate.Accelerator(cpu=True).prepare({wrapped})\n"
    group = {"LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    error = cluster.spawn(run_script, source + "elf.Trainer(model, optimizer)", tmp_path, env=group).error()
    assert isinstance(error, elf.UsageError) and advice in str(error)
