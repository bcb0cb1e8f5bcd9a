"""A tiny float64 classifier under Lightning: the stock strategy in one process, and elf's."""

import csv
from dataclasses import dataclass, field, replace
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import elf.lightning
from support.harness import await_go, kill
from support.regression import sizes

SAMPLES, CLASSES = 29, 3
OPTIONS = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "log_every_n_steps": 1}
HOOKS = (
    *("train_epoch_start", "train_batch_start", "before_zero_grad", "after_backward", "before_optimizer_step"),
    *("train_batch_end", "validation_end", "train_epoch_end"),
)


def points(samples=SAMPLES, seed=0):
    x = torch.randn(samples, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :CLASSES].argmax(1))


class Classifier(lightning.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, CLASSES)).double()
        self.accuracy, self.val_accuracy = (torchmetrics.Accuracy("multiclass", num_classes=CLASSES) for _ in "ab")
        scores = {"precision": torchmetrics.Precision, "recall": torchmetrics.Recall, "area": torchmetrics.AUROC}
        self.scores = torchmetrics.MetricCollection(
            {name: kind("multiclass", num_classes=CLASSES, average="macro") for name, kind in scores.items()}
        )
        self.labels = []

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(logits := self.net(x), y)
        self.accuracy(logits, y)
        self.scores.update(logits.softmax(1), y)
        self.labels.append(y)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        self.log_dict({"accuracy": self.accuracy, "batch": float(batch_idx)}, on_epoch=True)
        self.log("samples", float(len(y)), reduce_fx="sum", on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        self.log_dict({"mean label": torch.cat(self.labels).double().mean(), **self.scores.compute()})
        self.labels.clear()
        self.scores.reset()

    def validation_step(self, batch):
        x, y = batch
        self.val_accuracy(logits := self.net(x), y)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_accuracy": self.val_accuracy})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate, eps=1e-3)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.rate, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def shuffled(batch_size, is_stock):
    """elf shuffles as Lightning's DDP does."""
    order = {"sampler": DistributedSampler(points(), 1, 0)} if is_stock else {"shuffle": True}
    return DataLoader(points(), batch_size, **order)


@dataclass
class Script:
    module: object = Classifier
    loader: object = shuffled
    callbacks: object = list
    batch_size: int = 2
    options: dict = field(default_factory=dict)
    ckpt_path: object = None
    validates_first: bool = False

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def in_one_process(self, workers):
        return replace(self, batch_size=self.batch_size * workers)


class Events(lightning.Callback):
    """It has no `state_dict`, like most that people write."""

    def __init__(self):
        self.seen = []


def _note(hook):
    def note(self, trainer, *_):
        self.seen.append((hook, trainer.current_epoch, trainer.global_step, trainer.fit_loop.total_batch_idx))

    return note


for _hook in HOOKS:
    setattr(Events, f"on_{_hook}", _note(_hook))


def fit(actor, script, folder, *, is_stock=False, **options):
    """Its script's places are "forward", "validation" and "after"."""
    strategy = "auto" if is_stock else elf.lightning.ElasticStrategy(**options)

    class Places(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            if not trainer.fit_loop._should_accumulate():
                job = None if is_stock else strategy._member.job
                actor.tell("step", (trainer.global_step - 1, job and job.replicas))
                actor.at("after", trainer.global_step - 1, job)

    def at_forward(net, _):
        actor.at(
            "forward" if net.training else "validation", trainer.global_step, None if is_stock else strategy._member.job
        )

    (module := script.module()).net.register_forward_pre_hook(at_forward)
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=actor.device.type,
        default_root_dir=folder,
        callbacks=[events := Events(), *script.callbacks(), Places()],
        **{"logger": CSVLogger(folder)} | OPTIONS | script.options,
    )
    if script.validates_first:
        trainer.validate(module, DataLoader(points(11, seed=1), 4))
    trainer.fit(
        module,
        script.loader(script.batch_size, is_stock),
        DataLoader(points(11, seed=1), 4),
        ckpt_path=script.ckpt_path,
    )
    best = trainer.checkpoint_callback and Path(trainer.checkpoint_callback.best_model_path).relative_to(folder)
    return {
        "weights": module.state_dict(),
        "metrics": trainer.callback_metrics,
        "events": events.seen,
        "end": [trainer.global_step, trainer.current_epoch, best],
        "leader": trainer.is_global_zero,
    }


def logged(folder):
    (path,) = Path(folder).rglob("metrics.csv")
    with path.open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def assert_as_stock(processes, stock, tolerance=1e-6):
    results, expected = [each.result() for each in processes], stock.result()
    for result in results:
        assert result["events"] == expected["events"]
        assert result["end"] == expected["end"]
        for name in ("weights", "metrics"):
            torch.testing.assert_close(result[name], expected[name], rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(result["weights"], results[0]["weights"], rtol=0, atol=0)
    assert sum(result["leader"] for result in results) == 1


def through_faults(cluster, script, folder, function=fit, **options):
    """Of two workers the leader is killed, then one joins, and then the other is killed. Returns the joiner."""
    scripts = [{("forward", 2): kill}, {("after", 4): await_go, ("forward", 9): kill}]
    _, second = cluster.start(function, scripts, script, folder, **options)
    second.reached("after", 4)
    joiner = cluster.spawn(function, script, folder, **options)
    joiner.result()
    assert (sizes(second), sizes(joiner)) == ([2, 1, 2], [2, 1])
    return joiner
