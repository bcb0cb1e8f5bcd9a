"""Pretrains a Llama-shaped model that FSDP shards, on text as pretrain_gpt.py reads it.

    elf run -n 4 --replica-size 2 examples/pretrain_llama.py corpus/*.txt.gz --checkpoints run

That makes two replicas of two processes. Without --replica-size each worker holds the whole model.
"""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pretrain_gpt import load_tokenizer, pack, read_documents
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint

import elf

HEADS, KEY_HEADS = 4, 2


def rotate(x: torch.Tensor) -> torch.Tensor:
    """Rotary position embeddings, for [batch, head, place, channel]."""
    places, half = x.shape[-2], x.shape[-1] // 2
    rates = 10_000 ** -(torch.arange(half, device=x.device) / half)
    angles = torch.arange(places, device=x.device)[:, None] * rates
    cos, sin, (first, second) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        linear, hidden = partial(nn.Linear, bias=False), 8 * width // 3
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = linear(width, width // HEADS * (HEADS + 2 * KEY_HEADS)), linear(width, width)
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (HEADS + 2 * KEY_HEADS, -1)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(vocabulary, width), nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token from those before it."""
        x = self.tokens(rows[:, :-1])
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        logits = self.head(self.norm(x)).to(torch.get_default_dtype())
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def initialise(model: nn.Module) -> None:
    """One whole tensor at a time, so that the weights do not depend on how they are sharded."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        shape = parameter.shape
        values = torch.randn(shape, generator=generator) / 50 if len(shape) > 1 else torch.ones(shape)
        if isinstance(parameter, DTensor):
            values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.copy_(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards", nargs="+")
    parser.add_argument("--tokenizer", help="a name on the hub, such as openai-community/gpt2 (default: bytes)")
    parser.add_argument("--output", default="llama.pt")
    parser.add_argument("--checkpoints", help="a folder to save to and resume from")
    parser.add_argument("--checkpoint-every", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=32, help="over all processes")
    parser.add_argument("--micro-batch-size", type=int)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 8")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--bf16", action="store_true", help="FSDP's mixed precision")
    args = parser.parse_args()

    tokenize, vocabulary = load_tokenizer(args.tokenizer)
    stream = elf.Stream(sorted(args.shards), read_documents, transform=partial(pack, tokenize, args.context))
    device = elf.device()
    with torch.device("meta"):
        model = Llama(vocabulary, args.width, args.layers)
    if "MASTER_ADDR" in os.environ:
        dist.init_process_group()  # this replica's processes only
        precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if args.bf16 else MixedPrecisionPolicy()
        for module in [*model.blocks, model]:
            fully_shard(module, mp_policy=precision)
    elif args.bf16:
        parser.error("--bf16 needs a sharded model: start this with elf run --replica-size, or with torchrun")
    initialise(model.to_empty(device=device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    every = args.checkpoint_every if args.checkpoints else None
    schedule = {"batch_size": args.batch_size, "micro_batch_size": args.micro_batch_size, "max_steps": args.steps}
    with elf.Trainer(model, optimizer, checkpoint_dir=args.checkpoints, checkpoint_every=every) as trainer:
        for step in trainer.steps(stream, **schedule):
            for rows in step:
                step.backward(model(rows))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        trainer.save(model.state_dict(), args.output)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
