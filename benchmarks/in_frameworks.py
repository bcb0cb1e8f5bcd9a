"""A language model under the Transformers Trainer or Lightning, with their own DDP or with elf's adapter."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contestants import Commit, Seat
from benchmarks.workloads import Rig

_ROWS, _STEPS, _LONGEST_STEP = 4096, 10**6, 600


def train(rig: Rig, seat: Seat, *, is_elastic: bool) -> Iterator[Commit]:
    """A framework keeps its loop to itself, so that runs on a thread, which waits after each step."""
    workers, turns, steps = seat.terms.workers, threading.Semaphore(0), queue.SimpleQueue()
    options = {"controller": seat.address, "initial_workers": workers} if is_elastic else None
    if not is_elastic:  # each as a host of its own, so that they can share a GPU
        os.environ |= {"RANK": str(seat.number), "NODE_RANK": str(seat.number), "WORLD_SIZE": str(workers)}
        os.environ |= {"LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}

    def after_step(step: int) -> None:
        steps.put(step)
        turns.acquire()

    def run() -> None:
        try:
            {"Trainer": _in_trainer, "Lightning": _in_lightning}[rig.workload.framework](rig, seat, options, after_step)
        except BaseException as error:
            steps.put(error)

    threading.Thread(target=run, daemon=True).start()
    while not isinstance(step := steps.get(timeout=_LONGEST_STEP), BaseException):
        yield Commit(step, workers)
        turns.release()
    raise step


def _tokens(rig: Rig) -> torch.Tensor:
    return torch.randint(rig.workload.classes, (_ROWS, *rig.workload.shape), generator=torch.Generator().manual_seed(0))


def _in_trainer(rig: Rig, seat: Seat, options: dict[str, Any] | None, after_step: Callable[[int], None]) -> None:
    import transformers

    import elf.transformers

    class Pace(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            after_step(state.global_step)

    vocabulary, context, width, layers = rig.workload.model.args
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_positions=context, n_embd=width, n_layer=layers, n_head=width // 64
    )
    arguments = transformers.TrainingArguments(
        seat.terms.folder / "output",
        per_device_train_batch_size=rig.workload.samples_each,
        max_steps=_STEPS,
        bf16=rig.workload.bf16,
        use_cpu=rig.device.type == "cpu",
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    parts = {"model": transformers.GPT2LMHeadModel(config), "args": arguments, "callbacks": [Pace()]}
    parts["train_dataset"] = [{"input_ids": row, "labels": row} for row in _tokens(rig)]
    (elf.transformers.Trainer(**parts, elf_options=options) if options else transformers.Trainer(**parts)).train()


def _in_lightning(rig: Rig, seat: Seat, options: dict[str, Any] | None, after_step: Callable[[int], None]) -> None:
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    import elf.lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = rig.model

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            self.log("loss", loss := F.cross_entropy(self.model(batch[0]).flatten(0, 1), batch[0].flatten()))
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            after_step(self.global_step)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return rig.optimizer

    trainer = lightning.Trainer(
        strategy=elf.lightning.ElasticStrategy(**options) if options else DDPStrategy(gradient_as_bucket_view=True),
        accelerator=rig.device.type,
        devices=1,
        num_nodes=1 if options else seat.terms.workers,
        precision="bf16-mixed" if rig.workload.bf16 else None,
        max_steps=_STEPS,
        default_root_dir=seat.terms.folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), DataLoader(TensorDataset(_tokens(rig)), rig.workload.samples_each, shuffle=True))
