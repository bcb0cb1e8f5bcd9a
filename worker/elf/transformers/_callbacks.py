"""The Trainer's callbacks, on a member that may have joined late and may become the leader."""

import copy
import functools
import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any
from unittest import mock

from transformers import TrainerState
from transformers.integrations.integration_utils import MLflowCallback, TensorBoardCallback, WandbCallback
from transformers.trainer_callback import ExportableState

from elf._frameworks.attributes import is_plain
from elf._frameworks.callbacks import CarriedCallbacks, by_name
from elf._frameworks.member import Member

_FLAGS = "is_world_process_zero", "is_local_process_zero"
_CONTINUED = TensorBoardCallback, WandbCallback, MLflowCallback


class Callbacks:
    """`runs` has the run's name in each tracker, once the first leader has begun it."""

    def __init__(self, trainer: Any, member: Member, runs: dict[str, str]) -> None:
        self._trainer, self._member, self._runs = trainer, member, runs
        self._all = trainer.callback_handler.callbacks
        users = [each for each in self._all if not type(each).__module__.startswith("transformers.")]
        self._carried, self.has_users_own = CarriedCallbacks(users, trainer.model), bool(users)
        self._exportable = by_name(each for each in self._all if isinstance(each, ExportableState))
        self._has_led = False
        for each in self._all:
            if type(each).__module__.startswith("transformers.integrations") and not isinstance(each, _CONTINUED):
                advice = "unless its own settings name the run: elf continues those of TensorBoard, W&B and MLflow"
                warnings.warn(f"{type(each).__name__} will begin a run at each new leader, {advice}", stacklevel=1)

    def state_dict(self) -> dict[str, Any]:
        exported = {name: each.state().get("attributes", {}) for name, each in self._exportable.items()}
        return {
            "attributes": self._carried.state_dict(),
            "exported": {n: v for n, v in exported.items() if is_plain(v)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._carried.load_state_dict(state["attributes"])
        for name in state["exported"].keys() & self._exportable.keys():
            for attribute, value in state["exported"][name].items():
                setattr(self._exportable[name], attribute, value)

    def begin(self) -> None:
        self._has_led = self._member.is_leader
        self.follow_leader()
        for callback in self._all:
            self._carried.set_up(callback, functools.partial(self._on_train_begin, callback))

    def settle(self, *, is_late: bool) -> None:
        self._carried.settle(is_late=is_late)

    def follow_leader(self) -> None:
        vars(self._trainer.state).update(dict.fromkeys(_FLAGS, is_leader := self._member.is_leader))
        if is_leader and not self._has_led:
            self._has_led = True
            with self._member.catching_up():
                self._carried.set_up_as_leader()

    def mlflow_run(self) -> dict[str, str]:
        """Its server names a run."""
        run = next((each._ml_flow.active_run() for each in self._all if isinstance(each, MLflowCallback)), None)
        return {"mlflow": run.info.run_id} if run else {}

    def _on_train_begin(self, callback: Any) -> bool:
        """Returns whether it has asked who leads."""
        trainer, asked = self._trainer, set()

        class Watched(TrainerState):
            def __getattribute__(self, name: str) -> Any:
                asked.add(name)
                return super().__getattribute__(name)

        handler, variables = copy.copy(trainer.callback_handler), self._name_run(callback)
        handler.callbacks, trainer.state.__class__ = [callback], Watched
        try:
            with mock.patch.dict(os.environ, variables | dict(os.environ)) if variables else nullcontext():
                trainer.control = handler.on_train_begin(trainer.args, trainer.state, trainer.control)
        finally:
            trainer.state.__class__ = TrainerState
        return not asked.isdisjoint(_FLAGS)

    def _name_run(self, callback: Any) -> dict[str, str]:
        """Returns the environment that a tracker needs for that."""
        if isinstance(callback, TensorBoardCallback) and callback.logging_dir is None:
            callback.logging_dir = os.path.join(self._trainer.args.output_dir, "runs", self._runs["elf"])
        if isinstance(callback, WandbCallback):
            return {"WANDB_RUN_ID": self._runs["elf"], "WANDB_RESUME": "allow"}
        if isinstance(callback, MLflowCallback) and "mlflow" in self._runs:
            return {"MLFLOW_RUN_ID": self._runs["mlflow"]}
        return {}
