"""TRL's trainers, through `elastic`."""

import pytest

from support.with_transformers import Script, assert_as_stock, llama, through_faults, train

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "good", "bad"]
PLAIN = {"bf16": False, "gradient_checkpointing": False, "eval_strategy": "epoch"}


def sentences(count, offset=0):
    return [" ".join(WORDS[(n * n + 5 * k + offset) % len(WORDS)] for k in range(2 + n % 6)) for n in range(count)]


def common():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(["<pad>", "<end>", *WORDS])}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    return {"model": llama(), "processing_class": tokenizer}


def supervised():
    import datasets
    import trl

    data = [datasets.Dataset.from_dict({"text": sentences(count)}) for count in (70, 11)]
    return common() | {
        "trainer": trl.SFTTrainer,
        "arguments": trl.SFTConfig,
        "train_dataset": data[0],
        "eval_dataset": data[1],
    }


def preferences():
    import datasets
    import trl

    def pairs(count):
        columns = {"prompt": sentences(count), "chosen": sentences(count, 1), "rejected": sentences(count, 2)}
        return datasets.Dataset.from_dict({name: [f" {each}" for each in texts] for name, texts in columns.items()})

    data = {"train_dataset": pairs(32), "eval_dataset": pairs(7)}
    return common() | data | {"trainer": trl.DPOTrainer, "arguments": trl.DPOConfig, "ref_model": llama()}


SCRIPTS = {
    "SFT with packing": Script(supervised, PLAIN | {"packing": True, "max_length": 14}),
    "DPO": Script(preferences, PLAIN | {"sync_ref_model": True, "ref_model_sync_steps": 2}),
}


@pytest.mark.long
@pytest.mark.oldest
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_through_the_leaders_death_and_a_join(cluster, make_cluster, tmp_path, script):
    """TRL averages its own metrics over forward passes, so the stock run has the same ones."""
    script = script.with_arguments(gradient_accumulation_steps=4)
    stock = make_cluster().spawn(train, script, tmp_path / "stock", is_stock=True)
    assert_as_stock([through_faults(cluster, script, tmp_path / "elf", global_batch_size=8)], stock, ignored=("-",))
