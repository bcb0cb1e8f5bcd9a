"""The options that shape a training loop, checked."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoopConfig:
    seed: int
    micro_batch_size: int | None
    checkpoint_every: int | None
    drift_every: int | None
    balance: bool
    split_compiled_graphs: bool
