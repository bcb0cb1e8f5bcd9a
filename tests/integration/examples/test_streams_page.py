"""examples/pretrain_gpt.py and the very code of docs/streams.md, through kills and joins."""

import json
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import elf
from support.regression import assert_close
from support.scripts import TEXTS, blocks, disturb, relay, run_script, write_corpus
from support.streams import batches

PRETRAIN = Path(__file__).parents[3] / "examples/pretrain_gpt.py"
FLOAT64 = "import torch; torch.set_default_dtype(torch.float64)\n"
CODE = blocks("streams.md")


def pretrain_plainly(actor, shards, tokenizer):
    torch.set_default_dtype(torch.float64)
    names = runpy.run_path(PRETRAIN)
    tokenize, vocabulary = names["load_tokenizer"](tokenizer)
    stream = elf.Stream(shards, names["read_documents"], transform=partial(names["pack"], tokenize, 12))
    torch.manual_seed(0)
    model = names["GPT"](vocabulary, 12, 8, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _, _, rows in batches(stream, batch_size=7, max_steps=16):
        optimizer.zero_grad()
        model(torch.stack(rows)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def test_the_gpt_has_one_plain_processs_weights(make_cluster, tmp_path, device):
    shards = write_corpus(tmp_path)
    reference = make_cluster().spawn(pretrain_plainly, shards, None)
    options = ["--steps=16", "--batch-size=7", "--context=12", "--width=8", "--layers=1"]
    options += ["--checkpoints=run", "--checkpoint-every=3"]
    disturb(make_cluster, FLOAT64 + PRETRAIN.read_text(), tmp_path, *shards, *options, device=device)
    assert_close(torch.load(tmp_path / "gpt.pt"), reference.result())


def test_a_tokenizer_from_the_hub_packs_whole_documents():
    names = runpy.run_path(PRETRAIN)
    tokenize, vocabulary = names["load_tokenizer"]("distilbert/distilgpt2")
    rows = names["pack"](tokenize, 3, ["Hello world"] * 3, torch.Generator())
    assert (vocabulary, [row.tolist() for row in rows]) == (50257, [[15496, 995, 50256, 15496]] * 2)


def test_a_shard_from_another_editor_reads_the_same(tmp_path):
    (tmp_path / "a [1].txt").write_bytes("\ufeffcafe\u0301 \r\n\r\nau\xa0lait\r\n".encode())
    assert list(runpy.run_path(PRETRAIN)["read_documents"](str(tmp_path / "a [1].txt"))) == ["caf\xe9", "au lait"]


@pytest.mark.parametrize("heading", list(CODE)[1:])
def test_a_recipe_has_the_weights_of_an_undisturbed_run(make_cluster, tmp_path, heading):
    import pyarrow
    from pyarrow import parquet

    for folder in (tmp_path / "alone/corpus", tmp_path / "elastic/corpus"):
        folder.mkdir(parents=True)
        for number, text in enumerate(TEXTS):
            records = [{"text": line} for line in text.splitlines()]
            (folder / f"{number}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
            parquet.write_table(pyarrow.Table.from_pylist(records), folder / f"{number}.parquet")
    # The sleep is for a process that exits at once, which these do not.
    start = f"{FLOAT64}torch.manual_seed(0); import datasets; datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0\n"
    source = start + CODE["Streams"] + CODE[heading]
    alone = make_cluster().spawn(run_script, source, tmp_path / "alone")
    _, losses = relay(make_cluster(), source, tmp_path / "elastic")
    alone.result()
    assert losses == pytest.approx(dict(alone.told("loss")), abs=1e-9)
    assert_close(*(elf.load_checkpoint(tmp_path / name / "run")["model"] for name in ("alone", "elastic")))
