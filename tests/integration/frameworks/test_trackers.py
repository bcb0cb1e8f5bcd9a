"""One run in a tracker, whoever leads."""

import json
from dataclasses import replace

import lightning
import pytest
from lightning.pytorch import loggers
from transformers import TrainerCallback

from support import with_lightning, with_transformers

STEPS = 12
pytestmark = pytest.mark.long


def in_tensorboard(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (run,) = {each.parent for each in folder.rglob("events.out.*")}
    return [each.step for each in EventAccumulator(str(run)).Reload().Scalars(name)]


def in_mlflow(folder, name):
    import mlflow

    client = mlflow.MlflowClient(str(folder / "mlruns"))
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    return [each.step for each in client.get_metric_history(run.info.run_id, name)]


def wandb_runs(folder):
    """Offline, each leader writes a file, named after its run."""
    return [each.name for each in (folder / "wandb").glob("offline-run-*/run-*.wandb")]


@pytest.fixture
def tracked(make_cluster, tmp_path):
    cluster, spawn = (cluster := make_cluster()), cluster.spawn
    variables = {"WANDB_DIR": str(tmp_path), "MLFLOW_TRACKING_URI": str(tmp_path / "mlruns")}
    cluster.spawn = lambda *arguments, **options: spawn(*arguments, env=variables, **options)
    return cluster


class Journal(TrainerCallback):
    """It opens its file as one would under DDP."""

    def on_train_begin(self, args, state, control, **_):
        self.lines = 0
        if state.is_world_process_zero:
            self.file = open(f"{args.output_dir}/journal", "a", buffering=1)  # noqa: SIM115

    def on_step_end(self, args, state, control, **_):
        self.lines += 1
        if state.is_world_process_zero:
            print(json.dumps([state.global_step, self.lines]), file=self.file)


def with_a_journal():
    return with_transformers.language_modelling() | {"callbacks": [Journal()]}


def assert_journal(folder):
    assert [json.loads(line) for line in (folder / "journal").read_text().splitlines()] == [
        [n + 1] * 2 for n in range(STEPS)
    ]


def test_transformers(tracked, tmp_path):
    script = with_transformers.Script(with_a_journal, {"report_to": ["tensorboard", "mlflow", "wandb"]})
    with_transformers.through_faults(tracked, script, tmp_path)
    assert in_tensorboard(tmp_path, "train/loss") == in_mlflow(tmp_path, "loss") == list(range(1, STEPS + 1))
    assert len(runs := wandb_runs(tmp_path)) == 3 and len(set(runs)) == 1
    assert_journal(tmp_path)


class LightningJournal(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.lines = 0
        if trainer.is_global_zero:
            self.file = open(f"{trainer.default_root_dir}/journal", "a", buffering=1)  # noqa: SIM115

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.lines += 1
        if trainer.is_global_zero:
            print(json.dumps([trainer.global_step + 1, self.lines]), file=self.file)


def journals():
    return [LightningJournal()]


def fit_with_trackers(actor, script, folder, **options):
    trackers = [loggers.TensorBoardLogger(folder), loggers.MLFlowLogger(tracking_uri=str(folder / "mlruns"))]
    trackers.append(loggers.WandbLogger(save_dir=folder))
    return with_lightning.fit(
        actor, replace(script, callbacks=journals).with_options(logger=trackers), folder, **options
    )


def test_lightning(tracked, tmp_path):
    with_lightning.through_faults(tracked, with_lightning.Script(), tmp_path, function=fit_with_trackers)
    assert in_tensorboard(tmp_path, "loss_step") == in_mlflow(tmp_path, "loss_step") == list(range(STEPS))
    assert len(runs := wandb_runs(tmp_path)) == 3 and len(set(runs)) == 1
    assert_journal(tmp_path)
