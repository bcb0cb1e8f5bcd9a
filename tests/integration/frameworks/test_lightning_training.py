"""`ElasticStrategy` trains, logs and calls back as Lightning does in one process."""

import copy
import signal
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    TQDMProgressBar,
    WeightAveraging,
)
from torch.utils.data import DataLoader, IterableDataset

from support.harness import await_go, await_workers, freeze, kill, terminate
from support.with_lightning import Classifier, Script, assert_as_stock, fit, logged, points, through_faults


def monitors():
    return [ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True), LearningRateMonitor()]


def test_through_the_leaders_death_and_a_join(any_cluster, alone, tmp_path):
    script = Script(callbacks=monitors)
    stock = alone.spawn(fit, script.in_one_process(2), tmp_path / "stock", is_stock=True)
    assert_as_stock([joiner := through_faults(any_cluster, script, tmp_path / "elf")], stock)
    torch.testing.assert_close(logged(tmp_path / "elf"), logged(tmp_path / "stock"), rtol=1e-6, atol=1e-6)
    files = [{each.relative_to(tmp_path / kind) for each in (tmp_path / kind).rglob("*")} for kind in ("elf", "stock")]
    assert files[0] == files[1]
    (last,) = (tmp_path / "elf").rglob("last.ckpt")
    torch.testing.assert_close(Classifier.load_from_checkpoint(last).cpu().state_dict(), joiner.result()["weights"])
    assert not any("[warning] a" in each.output for each in any_cluster.processes)


class OnPlateau(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD([each for each in self.parameters() if each.requires_grad], 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class WithHooks(OnPlateau):
    """Each would do harm if it ran once more, or on a part."""

    def on_train_epoch_start(self):
        with torch.no_grad():
            self.net[0].weight.mul_(0.9)

    def on_after_batch_transfer(self, batch, _):
        batch[0] = batch[0] * 2
        return batch

    def on_after_backward(self):
        self.net[0].bias.grad += 0.01 * self.net[0].bias.detach().sign()

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.param_groups[0]["momentum"] = 0.5 + self.global_step / 100
        optimizer.step(closure=closure)


class ByTokens(OnPlateau):
    def training_step(self, batch):
        x, y = batch
        return {"loss": F.cross_entropy(self.net(x), y, ignore_index=1), "loss_weight": (y != 1).sum()}

    def on_train_epoch_end(self):
        pass


class Skipping(ByTokens):
    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        return None if batch_idx in (1, 2, 3) else loss


class Factor:
    value = 1.0


class WithState(OnPlateau):
    """Its classes have weights. It keeps a factor in a helper, another in `hparams`, and lists in a dict."""

    def __init__(self):
        super().__init__()
        self.factor, self.seen = Factor(), defaultdict(list)

    def training_step(self, batch):
        x, y = batch
        self.seen["labels"].append(y)
        self.log("loss", loss := F.cross_entropy(self.net(x), y, x.new_tensor([1, 5, 2])))
        return loss * self.factor.value * self.hparams.rate

    def on_train_batch_end(self, *_):
        self.factor.value *= 0.9
        self.hparams.rate *= 1.2

    def on_train_epoch_end(self):
        self.log("labels", torch.cat(self.seen.pop("labels")).sum().double())


class WithHiddenState(OnPlateau):
    """Under private names, two objects deep, in a plain dict, and on the Trainer."""

    def __init__(self):
        super().__init__()
        self._factors, self.config = {"hard": [1.0]}, SimpleNamespace(loss=SimpleNamespace(soft=1.0))
        self.by_stage = {"train": torchmetrics.Accuracy("multiclass", num_classes=3)}
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_epoch_start(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.trainer.optimizers[0].state.clear()
        self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/epoch {self.current_epoch}.start")

    def training_step(self, batch):
        x, y = batch
        self.by_stage["train"].update(logits := self.net(x), y)
        hard, soft = F.cross_entropy(logits, y), F.l1_loss(logits, self.teacher(x) + 1)
        return self._factors["hard"][0] * hard + self.config.loss.soft * soft

    def on_train_batch_end(self, *_):
        self._factors["hard"][0] *= 0.9
        self.config.loss.soft *= 0.8
        self.trainer.gradient_clip_val *= 0.9

    def on_train_epoch_end(self):
        self.log("accuracy", self.by_stage["train"].compute())


class Summing(ByTokens):
    def training_step(self, batch):
        self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1], reduction="sum"))
        return loss


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Points(IterableDataset):
    def __iter__(self):
        return iter(points())


def streamed(batch_size, _):
    return DataLoader(Points(), batch_size)


def in_order(batch_size, _):
    return DataLoader(points(), batch_size, drop_last=True, num_workers=1)


def stopping_early():
    return [
        EarlyStopping("val_loss", min_delta=10, patience=6),
        ModelCheckpoint(every_n_train_steps=3),
        TQDMProgressBar(),
    ]


def averaging():
    return [WeightAveraging()]


def unfreezing():
    return [Unfreeze()]


ONE_BATCH = {"accumulate_grad_batches": 1, "max_epochs": 2}
SCRIPTS = {
    "a short last step": Script(options={"accumulate_grad_batches": 3, "max_epochs": 4}),
    "in order, cut short": Script(
        loader=in_order, options={"limit_train_batches": 5, "max_epochs": 4, "max_steps": 11}
    ),
    "early stopping": Script(OnPlateau, callbacks=stopping_early, options={"val_check_interval": 3, "max_epochs": 9}),
    "hooks": Script(WithHooks, options=ONE_BATCH),
    "a loss over tokens": Script(ByTokens, options=ONE_BATCH),
    "class weights, and state": Script(WithState, options=ONE_BATCH),
    "a sum": Script(Summing, options={"gradient_clip_val": None}),
    "batches with no loss": Script(Skipping),
    "a stream": Script(OnPlateau, streamed, options={"val_check_interval": 4}),
    "averaged weights": Script(callbacks=averaging),
    "fine-tuning": Script(OnPlateau, callbacks=unfreezing),
}


def stock_run(cluster, script, tmp_path):
    return cluster.spawn(fit, script.in_one_process(2), tmp_path / "stock", is_stock=True)


@pytest.mark.long
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_what_people_train(cluster, make_cluster, tmp_path, script):
    stock = stock_run(make_cluster(), script, tmp_path)
    assert_as_stock([through_faults(cluster, script, tmp_path / "elf")], stock)
    torch.testing.assert_close(logged(tmp_path / "elf"), logged(tmp_path / "stock"), rtol=1e-6, atol=1e-6)


@pytest.mark.long
def test_a_joiner_gets_hidden_state_and_its_late_hooks_change_nothing(cluster, make_cluster, tmp_path):
    stock = stock_run(make_cluster(), script := Script(WithHiddenState, options=ONE_BATCH), tmp_path)
    assert_as_stock([through_faults(cluster, script, tmp_path / "elf")], stock)
    saved = [
        torch.load(tmp_path / kind / "epoch 0.start", weights_only=False)["state_dict"] for kind in ("elf", "stock")
    ]
    torch.testing.assert_close(*saved)


@pytest.mark.long
def test_a_validation_before_the_fit_leaves_the_checkpoints_in_one_folder(cluster, make_cluster, tmp_path):
    script = Script(callbacks=monitors, validates_first=True)
    expected = stock_run(make_cluster(), script, tmp_path).result()
    result = through_faults(cluster, script, tmp_path / "elf").result()
    torch.testing.assert_close(result["weights"], expected["weights"])
    own, stock = (sorted((tmp_path / kind).rglob("*.ckpt")) for kind in ("elf", "stock"))
    assert [each.name for each in own] == [each.name for each in stock]
    assert len({each.parent for each in own}) == 1


class WithBatchNorm(ByTokens):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3)).float()

    def on_after_batch_transfer(self, batch, _):
        return batch[0].float(), batch[1]

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


@pytest.mark.long
@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "bf16-mixed"),
        *(pytest.param("cuda:0", each, marks=pytest.mark.gpu) for each in ("bf16-mixed", "16-mixed")),
    ],
)
def test_batch_norm_in_mixed_precision(any_cluster, alone, tmp_path, precision):
    script = Script(WithBatchNorm, in_order, batch_size=4, options={"precision": precision})
    stock = alone.spawn(fit, script, tmp_path / "stock", is_stock=True)
    assert_as_stock([through_faults(any_cluster, script, tmp_path / "elf", global_batch_size=8)], stock, 1e-3)


@pytest.mark.long
def test_members_with_no_part_one_that_is_evicted_and_one_that_leaves(make_cluster, tmp_path):
    script, cluster = Script(callbacks=monitors, options=ONE_BATCH), make_cluster(lease=2)
    stock = stock_run(make_cluster(), script, tmp_path)
    scripts = [{("forward", 2): freeze}, {("after", 8): await_workers(3), ("after", 12): terminate}, {}]
    frozen, leaver, idle = cluster.start(fit, scripts, script, tmp_path / "elf", global_batch_size=4)
    leaver.reached("after", 8)
    frozen.signal(signal.SIGCONT)
    assert_as_stock([frozen, idle], stock)
    assert leaver.exit_code() == 143
    torch.testing.assert_close(logged(tmp_path / "elf"), logged(tmp_path / "stock"), rtol=1e-6, atol=1e-6)


def every_step():
    return [ModelCheckpoint(every_n_train_steps=1, save_top_k=-1, filename="{step}")]


class Shrinking(Classifier):
    def on_train_epoch_start(self):
        self.net[0].weight.data.mul_(0.9)
        self.factor = 0.5**self.current_epoch

    def training_step(self, batch, batch_idx):
        return self.factor * super().training_step(batch, batch_idx)


@pytest.mark.long
@pytest.mark.parametrize("way", ["checkpoint_dir", "step=4.ckpt", "step=5.ckpt"])
def test_a_resume_at_another_size(make_cluster, tmp_path, way):
    script, folder = Script(Shrinking, callbacks=every_step), tmp_path / "elf"
    stock = stock_run(make_cluster(), script, tmp_path)
    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 3} if way == "checkpoint_dir" else {}
    first = make_cluster().start(fit, [{("after", 7): kill}] * 2, script, folder, **options)
    assert [each.exit_code() for each in first] == [-9, -9]
    script = replace(script.with_options(accumulate_grad_batches=1), ckpt_path=next(folder.rglob(way), None))
    resumed = (cluster := make_cluster()).start(fit, [{("after", 8): await_go}, {}, {}], script, folder, **options)
    resumed[0].reached("after", 8)
    resumed.append(cluster.spawn(fit, script, folder, **options))
    assert resumed[0].told("step")[0][0] > 0
    if options:
        assert_as_stock(resumed, stock)
    for each in resumed:
        torch.testing.assert_close(each.result()["weights"], stock.result()["weights"])
        assert each.result()["end"][:2] == stock.result()["end"][:2]
