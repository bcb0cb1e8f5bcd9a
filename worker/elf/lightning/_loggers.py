"""Lightning's loggers, which write one run whoever leads."""

import csv
import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

from lightning.fabric.loggers.csv_logs import _ExperimentWriter
from lightning.fabric.utilities.rank_zero import rank_zero_only
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning_utilities.core.rank_zero import rank_zero_only as utilities_rank_zero_only

from elf._frameworks.callbacks import by_name

# Where each keeps the name of its run.
_NAMES = {TensorBoardLogger: "_version", CSVLogger: "_version", WandbLogger: "_id", MLFlowLogger: "_run_id"}


def set_rank_zero(is_zero: bool) -> None:
    """Loggers do nothing elsewhere."""
    rank_zero_only.rank = utilities_rank_zero_only.rank = int(not is_zero)  # type: ignore[attr-defined]


def _name_attribute(logger: object) -> str | None:
    return next((each for kind, each in _NAMES.items() if isinstance(logger, kind)), None)


def is_unnamed(logger: object) -> bool:
    return bool((attribute := _name_attribute(logger)) and getattr(logger, attribute) is None)


class Loggers:
    def __init__(self, trainer: Any, unnamed: Sequence[object]) -> None:
        self._trainer, self.runs = trainer, dict[str, Any]()
        self._unnamed: dict[str, tuple[Any, str]] = {}
        for name, logger in by_name(trainer.loggers).items():
            if attribute := _name_attribute(logger):
                self._unnamed |= {name: (logger, attribute)} if logger in unnamed else {}
            elif type(logger).__module__.startswith("lightning.") and not isinstance(logger, DummyLogger):
                advice = "unless its own settings name the run: elf continues CSV, TensorBoard, W&B and MLflow runs"
                warnings.warn(f"{type(logger).__name__} will begin a run at each new leader, {advice}", stacklevel=1)

    def own_runs(self) -> dict[str, Any]:
        return {name: logger.version for name, (logger, _) in self._unnamed.items()}

    def name_runs(self, runs: Mapping[str, Any]) -> None:
        self.runs = dict(runs)
        for name in runs.keys() & self._unnamed.keys():
            logger, attribute = self._unnamed[name]
            if attribute == "_version" and logger._version != runs[name]:
                logger._experiment = None  # of this worker's own run, from a `validate()` before the job
            setattr(logger, attribute, runs[name])
            if isinstance(logger, WandbLogger):
                logger._wandb_init["id"] = runs[name]

    def open(self, *, is_continued: bool) -> None:
        """On a new leader."""
        for logger in self._trainer.loggers:
            if isinstance(logger, CSVLogger) and is_continued:
                _continue_file(logger)
            getattr(logger, "experiment", None)
        if self._trainer.enable_autolog_hparams:
            _log_hyperparams(self._trainer)

    def flush(self) -> None:
        """What hooks have logged before a step, which this leader may not live through."""
        for logger in self._trainer.loggers if self._trainer.is_global_zero else ():
            if isinstance(logger, CSVLogger) and logger.experiment.metrics:
                logger.save()


def _continue_file(logger: CSVLogger) -> None:
    """A new writer would delete it."""
    with mock.patch.object(_ExperimentWriter, "_check_log_dir_exists"):
        writer = logger.experiment
    if writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
