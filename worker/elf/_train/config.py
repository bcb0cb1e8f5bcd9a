"""The options that shape a training loop, checked."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TrainerOptions:
    """For all phases."""

    device: torch.device
    checkpoint_every: int | None
    drift_every: int | None
    deterministic: bool
    gradient_dtype: torch.dtype | None
    split_compiled_graphs: bool
    check_data: bool
    balance: bool
    progress: bool
    can_resume: bool

    def describe(self, micro_batch_size: int | None) -> dict[str, str]:
        """Live members must agree on these, but a checkpoint need not."""
        options: dict[str, object] = {
            "micro_batch_size": micro_batch_size,
            "deterministic": self.deterministic,
            "drift_every": self.drift_every,
            "balance": self.balance,
        }
        if self.gradient_dtype:
            options["gradient_dtype"] = self.gradient_dtype
        if self.deterministic and self.device.type == "cpu":
            options["torch.get_num_threads()"] = torch.get_num_threads()
        return {name: str(value) for name, value in options.items()}


@dataclass(frozen=True)
class LoopConfig:
    """For one."""

    seed: int
    micro_batch_size: int | None
    checkpoint_every: int | None
    drift_every: int | None
    balance: bool
    split_compiled_graphs: bool
