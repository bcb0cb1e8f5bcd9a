"""Trains a LoRA adapter on the packed lines of a text file, with TRL. Needs `trl` and `peft`.

    elf run -n 2 examples/finetune_trl.py book.txt

Only `elastic(...)` differs from the stock script.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from finetune_lm import read_lines
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

from elf.transformers import elastic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file with one passage a line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--output", default="adapter", help="the folder for the result")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=4, help="rows in a forward pass")
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--no-dropout", action="store_true")
    args = parser.parse_args()
    data = Dataset.from_dict({"text": read_lines(args.text)})

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for module in model.modules():
        if args.no_dropout and isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    config = SFTConfig(
        args.output,
        packing=True,
        packing_strategy="wrapped",
        max_length=args.length,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
    )
    set_seed(config.seed)  # for the adapter's first weights
    trainer = elastic(SFTTrainer)(model, config, train_dataset=data, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
