"""The fine-tune and the classifier in examples/, through a join and a kill."""

import math
import re
import runpy
import types
from pathlib import Path

import pytest
import torch

from support.regression import batches
from support.scripts import relay, run_script

EXAMPLES = Path(__file__).parents[3] / "examples"
FINETUNE = EXAMPLES / "finetune_lm.py"
MODEL = "distilbert/distilgpt2"
LINES = [f"The elf mended {count} shoes{' and one more' * (count % 4)} last night." for count in range(17)]


def finetune_plainly(actor):
    """One padded batch a step. Returns the losses and the perplexity."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).eval()
    tokenizer.pad_token = tokenizer.eos_token
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def loss_of(lines):
        inputs = tokenizer([line + tokenizer.eos_token for line in lines], padding=True, return_tensors="pt")
        return model(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)).loss

    training, losses = LINES[1:10] + LINES[11:], {}
    for step, indices in enumerate(batches(len(training), batch_size=3, epochs=1)):
        optimizer.zero_grad()
        loss = loss_of([training[index] for index in indices])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses[step] = loss.item()
    return losses, math.exp(loss_of([LINES[0], LINES[10]]).item())


@pytest.mark.timeout(600)  # the first run downloads the model
@pytest.mark.long
def test_the_fine_tunes_losses_are_those_of_one_plain_process(cluster, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    reference = cluster.spawn(finetune_plainly)
    options = ["--epochs=1", "--batch-size=3", "--micro-batch-size=2", "--no-dropout"]
    leader, losses = relay(cluster, FINETUNE.read_text(), tmp_path, "text.txt", *options)
    expected_losses, perplexity = reference.result()
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert float(re.search(r"epoch 0: perplexity (\S+)", leader.output)[1]) == pytest.approx(perplexity, rel=1e-3)
    assert {"model.safetensors", "tokenizer.json"} <= {file.name for file in (tmp_path / "finetuned").iterdir()}
    (tmp_path / "finetuned/model.safetensors").unlink()  # pytest keeps its folders


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read text.txt: No such file"),
        (b"", "text.txt needs at least two lines of text"),
        (b"\xef\xbb\xbf \r\n\r\none line\r\n", "but has 1"),
        ("caf\xe9\nau lait".encode("cp1252"), "text.txt is not UTF-8 text (see byte 3)"),
        ("one\ntwo".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_text_file_gets_a_clear_error(cluster, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    error = cluster.spawn(run_script, FINETUNE.read_text(), tmp_path, "text.txt").error()
    assert isinstance(error, SystemExit)
    assert message in str(error)


def test_a_text_file_from_another_editor_reads_the_same(tmp_path):
    (tmp_path / "text.txt").write_bytes("\ufeffcafe\u0301 \r\n\r\nau\xa0lait\r\n".encode())
    assert runpy.run_path(FINETUNE)["read_lines"](tmp_path / "text.txt") == ["caf\xe9", "au lait"]


@pytest.mark.parametrize("length", [1, 127, 128, 300])
def test_a_long_line_loses_no_target(length):
    def tokenizer(lines, verbose):
        return types.SimpleNamespace(input_ids=[list(range(length))])

    tokenizer.eos_token_id = length
    pieces = runpy.run_path(FINETUNE)["tokenize"](["a line"], tokenizer)
    assert torch.cat([piece[1:] for piece in pieces]).tolist() == list(range(1, length + 1))
    assert all(2 <= len(piece) <= 128 for piece in pieces)


def test_the_classifier_learns(any_cluster, tmp_path):
    pytest.importorskip("sklearn")
    leader, _ = relay(any_cluster, (EXAMPLES / "convnet.py").read_text(), tmp_path, "--epochs=2", kill_at=25)
    assert float(re.search(r"epoch 1: accuracy (\S+)%", leader.output)[1]) > 70
    assert torch.load(tmp_path / "convnet.pt", map_location="cpu")["0.1.num_batches_tracked"] == 2 * 45
