"""What the adapters cannot honour is refused by name."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import DataLoader, DistributedSampler

import elf
from support import replicas, with_lightning, with_transformers
from support.with_lightning import Classifier, points


class OwnLoop(transformers.Trainer):
    def _inner_training_loop(self, *arguments, **options):
        return super()._inner_training_loop(*arguments, **options)


class EndEpoch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = True


class TwoPasses(transformers.Trainer):
    def training_step(self, *arguments):
        super().training_step(*arguments)
        return super().training_step(*arguments)


class MaskedGradients(transformers.Trainer):
    def training_step(self, model, *arguments):
        loss = super().training_step(model, *arguments)
        model.lm_head.weight.grad[0] = 0
        return loss


def with_a_curriculum(self):
    self.trainer.train_dataloader.dataset.level = self.current_epoch


def decaying(self, batch):
    self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
    return self.net(batch[0]).mean()


def with_a_new_optimizer(self):
    self.trainer.optimizers = [torch.optim.SGD(self.parameters())]


def trainer_with(parts=None, **arguments):
    script = with_transformers.Script(lambda: with_transformers.language_modelling() | (parts or {}), arguments)
    return lambda actor, folder: with_transformers.train(actor, script, folder)


def with_deepspeed(actor, folder):
    (arguments := transformers.TrainingArguments(folder)).deepspeed = "config.json"  # which is not installed
    elf.transformers.Trainer(with_transformers.llama(), arguments)


def resumed(edit, **options):
    def resume(actor, folder):
        script = with_transformers.Script(arguments={"save_strategy": "steps", "max_steps": 6})
        with_transformers.train(actor, script, folder)
        edit(folder / "checkpoint-6/elf.json")
        script = replace(script.with_arguments(per_device_train_batch_size=6, max_steps=9), resume=True)
        with_transformers.train(actor, script, folder, **options)

    return resume


def fit_with(**fields):
    return lambda actor, folder: with_lightning.fit(actor, with_lightning.Script(**fields), folder)


def module_with(**attributes):
    return fit_with(module=type("Module", (Classifier,), attributes))


def loader(**options):
    return fit_with(loader=lambda *_: DataLoader(points(), **options))


def in_place(self, batch, _):
    batch[0].mul_(2)


def with_a_correlation(self, batch):
    self.correlation.update(output := self.net(batch[0])[:, 0], batch[0][:, 0])
    return output.mean()


def correlating():
    import torchmetrics

    module = type("Module", (Classifier,), {"training_step": with_a_correlation})()
    module.correlation = torchmetrics.PearsonCorrCoef().set_dtype(torch.float64)
    return module


MISTAKES = {
    "deepspeed is not": with_deepspeed,
    "auto_find_batch_size is not": trainer_with(auto_find_batch_size=True),
    "enable_jit_checkpoint is not": trainer_with(enable_jit_checkpoint=True),
    "save_on_each_node is not": trainer_with(save_on_each_node=True),
    "ignore_data_skip is not": trainer_with(ignore_data_skip=True),
    "optim='lomo'": trainer_with(optim="lomo"),
    "split_batches is not": trainer_with(accelerator_config={"split_batches": True}),
    "overrides _inner_training_loop": trainer_with({"trainer": OwnLoop}),
    "should_epoch_stop is not": trainer_with({"callbacks": [EndEpoch()]}),
    "a second backward pass": trainer_with({"trainer": TwoPasses}),
    "training_step uses .grad": trainer_with({"trainer": MaskedGradients}),
    "has changed TensorDataset.level": module_with(on_train_epoch_start=with_a_curriculum),
    "changes the learning rate at each call": lambda actor, folder: with_lightning.fit(
        actor,
        with_lightning.Script(type("Module", (Classifier,), {"training_step": decaying})),
        folder,
        global_batch_size=8,
    ),
    "elastic takes a subclass": lambda *_: elf.transformers.elastic(Classifier),
    "must be a whole number": lambda *given: with_lightning.fit(
        given[0], with_lightning.Script(), given[1], global_batch_size=2.5
    ),
    "did you mean checkpoint_dir": lambda *given: with_lightning.fit(
        given[0], with_lightning.Script(), given[1], checkpoint_dirs="a"
    ),
    "pass that run's global_batch_size": resumed(lambda path: path.unlink()),
    "but 4 in the checkpoint": resumed(lambda _: None, global_batch_size=8),
    "of a later release": resumed(lambda path: path.write_text(json.dumps({"format": 2}))),
    "elf.json is damaged": resumed(lambda path: path.write_text("{")),
    "devices is not": fit_with(options={"devices": 2}),
    "num_nodes is not": fit_with(options={"num_nodes": 2}),
    "sync_batchnorm is not": fit_with(options={"sync_batchnorm": True}),
    "reload_dataloaders_every_n_epochs is not": fit_with(options={"reload_dataloaders_every_n_epochs": 1}),
    "val_check_interval of time": fit_with(options={"val_check_interval": "00:00:10:00"}),
    "GradientAccumulationScheduler is not": fit_with(callbacks=lambda: [GradientAccumulationScheduler({0: 2})]),
    "automatic_optimization=False": module_with(automatic_optimization=False),
    "LightningModule.backward": module_with(backward=lambda self, loss: loss.backward()),
    "has been replaced in training": module_with(on_train_epoch_end=with_a_new_optimizer),
    "LBFGS is not": module_with(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters())),
    "returning -1": module_with(on_train_batch_start=lambda *_: -1),
    "has changed the batch": module_with(on_train_batch_start=in_place),
    "all_gather and reduce": module_with(training_step=lambda self, batch: self.all_gather(batch[0])),
    "how its states add up": fit_with(module=correlating),
    "a batch_sampler": loader(batch_sampler=[[0, 1], [2]]),
    "assumes fixed ranks": loader(sampler=DistributedSampler(points(), 2, 0)),
    "several training DataLoaders": fit_with(loader=lambda *_: [DataLoader(points())] * 2),
}


def make_mistakes(actor, folder):
    errors = {}
    for number, (reason, make) in enumerate(MISTAKES.items()):
        try:
            make(actor, folder / str(number))
        except elf.ElfError as error:
            errors[reason] = str(error)
    return errors


@pytest.mark.long
@pytest.mark.oldest
def test_each_is_named(cluster, tmp_path):
    errors = cluster.spawn(make_mistakes, tmp_path, env={"ELF_CONTROLLER": ""}).result()
    assert {reason: errors.get(reason) for reason in MISTAKES if reason not in errors.get(reason, "")} == {}


def fit_twice(actor, folder):
    for _ in range(2):
        with_lightning.fit(actor, with_lightning.Script(), folder)


@pytest.mark.long
def test_a_second_run_in_one_job_is_refused(cluster, tmp_path):
    assert "a script of its own" in str(cluster.spawn(fit_twice, tmp_path).error())


@pytest.mark.long
def test_a_fixed_group_with_no_fsdp_is_refused(cluster, tmp_path):
    script = with_transformers.Script()
    for process in replicas.spawn(cluster, with_transformers.train, script, tmp_path, with_local_rank=True):
        assert "start the script with `elf run`" in str(process.error())


@pytest.mark.long
def test_importing_elf_imports_no_framework():
    code = "import sys, elf; assert not {'accelerate', 'lightning', 'transformers'} & set(sys.modules); elf.lightning"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
