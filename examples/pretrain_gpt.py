"""Pretrains a small GPT on shards of text, which it tokenises and packs as it reads them.

    elf run -n 2 examples/pretrain_gpt.py corpus/*.txt.gz --checkpoints run

A shard is a UTF-8 file or URL, compressed or not, with one document a line.
"""

import argparse
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial

import fsspec
import torch
import torch.nn.functional as F
from torch import nn

import elf

Tokenize = Callable[[list[str]], list[list[int]]]  # each document's tokens, the last of which marks its end


class GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True, "bias": False}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token from those before it."""
        x = self.tokens(rows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return F.cross_entropy(self.head(x).flatten(0, 1), rows[:, 1:].flatten())


def read_documents(path: str) -> Iterator[str]:
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig", expand=False) as file:
        for line in file:
            if words := unicodedata.normalize("NFC", line).split():  # so that text that looks the same is the same
                yield " ".join(words)


def pack(tokenize: Tokenize, context: int, documents: list[str], generator: torch.Generator) -> list[torch.Tensor]:
    """Joins the documents in a random order, and cuts that into rows. What does not fill a last row is left out."""
    order = torch.randperm(len(documents), generator=generator)
    tokens = torch.tensor([token for document in tokenize([documents[i] for i in order]) for token in document])
    return list(tokens.unfold(0, context + 1, context)) if len(tokens) > context else []


def load_tokenizer(name: str | None) -> tuple[Tokenize, int]:
    """Also returns the size of its vocabulary."""
    if name is None:
        return lambda documents: [list(f"{document}\n".encode()) for document in documents], 256
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    end = [tokenizer.eos_token_id]
    return lambda documents: [each + end for each in tokenizer(documents, verbose=False).input_ids], len(tokenizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", nargs="+")
    parser.add_argument("--tokenizer", help="a name on the hub, such as openai-community/gpt2 (default: bytes)")
    parser.add_argument("--output", default="gpt.pt")
    parser.add_argument("--checkpoints", help="a folder to save to and resume from")
    parser.add_argument("--checkpoint-every", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=32, help="over all workers")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()

    tokenize, vocabulary = load_tokenizer(args.tokenizer)
    stream = elf.Stream(sorted(args.shards), read_documents, transform=partial(pack, tokenize, args.context))
    torch.manual_seed(0)
    model = GPT(vocabulary, args.context, args.width, args.layers).to(elf.device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    every = args.checkpoint_every if args.checkpoints else None
    with elf.Trainer(model, optimizer, checkpoint_dir=args.checkpoints, checkpoint_every=every) as trainer:
        for step in trainer.steps(stream, batch_size=args.batch_size, max_steps=args.steps, num_workers=1):
            for rows in step:
                step.backward(model(rows))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        trainer.save(model.state_dict(), args.output)


if __name__ == "__main__":
    main()
