"""The very code of docs/from-ddp.md and docs/recipes.md, through a join and a kill."""

import json
import socket

import pytest
import torch

import elf
from support.both_ways import assert_same
from support.scripts import blocks, relay, run_script


def test_both_sides_of_the_diff_give_the_same_weights(cluster, tmp_path):
    diff, order = blocks("from-ddp.md").values()
    old, new = ("\n".join(line[1:] for line in diff.splitlines() if line[:1] != other) for other in "+-")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = address | {"WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [cluster.spawn(run_script, old, tmp_path / "ddp", env=torchrun | {"RANK": rank}) for rank in "01"]
    assert all(rank.result() for rank in ranks)
    relay(cluster, order + new, tmp_path / "elf", order="order")
    assert_same(torch.load(tmp_path / "elf/model.pt"), torch.load(tmp_path / "ddp/model.pt"), 1e-4)


def recipe(heading):
    code = blocks("recipes.md")
    return code["Recipes"] + code[heading]


def run_alone(cluster, heading, folder):
    return cluster.spawn(run_script, recipe(heading), folder, env={"ELF_CONTROLLER": ""})


def test_every_recipe_has_a_test():
    assert len(blocks("recipes.md")) == 1 + 5


def test_lora(cluster, tmp_path):
    _, losses = relay(cluster, recipe("LoRA"), tmp_path)
    assert sum(losses[step] for step in range(16, 20)) < 0.6 * sum(losses[step] for step in range(4))
    saved = elf.load_checkpoint(tmp_path / "checkpoints")["model"]
    assert len(saved) == 4 and all("lora_" in name for name in saved)
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_a_gan(cluster, tmp_path):
    alone = run_alone(cluster, "A GAN", tmp_path / "alone")
    _, losses = relay(cluster, recipe("A GAN"), tmp_path, kill_at=8)
    alone.result()
    assert [losses[step] for step in range(20)] == pytest.approx([x for _, x in alone.told("loss")[:20]], rel=1e-3)
    assert torch.load(tmp_path / "generator.pt")["bias"].mean() == pytest.approx(1, abs=0.3)  # the data's mean


@pytest.mark.parametrize(
    ("heading", "file"), [("An average of the weights (EMA)", "ema.pt"), ("Early stopping", "best.pt")]
)
def test_a_recipe_saves_what_it_does_in_one_process(cluster, tmp_path, heading, file):
    alone = run_alone(cluster, heading, tmp_path / "alone")
    _, losses = relay(cluster, recipe(heading), tmp_path, kill_at=6)
    alone.result()
    assert_same(torch.load(tmp_path / file), torch.load(tmp_path / "alone" / file), 1e-4)
    assert len(losses) == len(alone.told("loss")) < 100


def test_logging_from_the_leader(cluster, tmp_path):
    _, losses = relay(cluster, recipe("Logging from the leader"), tmp_path)
    (log,) = tmp_path.glob("*.jsonl")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(record["step"], record["loss"]) for record in records] == [(step, losses[step]) for step in range(20)]
    assert all(0 < record["error"] ** 2 < record["loss"] for record in records)
