"""Fine-tunes a causal language model on the lines of a text file, with the Trainer of Transformers.

    elf run -n 2 examples/finetune_trainer.py book.txt

Only the import of `Trainer` differs from the stock script. Every tenth line is held out.
"""

import argparse
from pathlib import Path

import torch
from finetune_lm import MAX_TOKENS, read_lines
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, TrainingArguments

from elf.transformers import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file with one passage a line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--output", default="finetuned", help="the folder for the result")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="of a forward pass")
    parser.add_argument("--no-dropout", action="store_true")
    args = parser.parse_args()
    lines = read_lines(args.text)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    pieces = {"truncation": True, "max_length": MAX_TOKENS, "stride": 1, "return_overflowing_tokens": True}
    training, held_out = (
        [{"input_ids": piece} for piece in tokenizer(each, **pieces).input_ids]
        for each in ([line for number, line in enumerate(lines) if number % 10], lines[::10])
    )
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for module in model.modules():
        if args.no_dropout and isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    arguments = TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        logging_steps=1,
        save_strategy="no",
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, arguments, collator, training, held_out, tokenizer)
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
