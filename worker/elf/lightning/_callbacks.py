"""The Trainer's callbacks, on a member that may have joined late and may become the leader."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.utilities.model_helpers import is_overridden

from elf._frameworks.attributes import snapshot
from elf._frameworks.callbacks import CarriedCallbacks
from elf._frameworks.member import Member, replaced
from elf.lightning._loggers import Loggers, is_unnamed, set_rank_zero

# Readings of a clock, and what the leader's loggers decide.
_NOT_CARRIED = {"_last_time_checked", "_start_time", "_end_time", "_offset", "_fs", "dirpath"}
_LATE_HOOKS = "on_train_start", "on_train_epoch_start"


def unplaced(trainer: Any) -> list[object]:
    """The loggers and checkpoints for which the script has named no run or folder."""
    checkpoints = [each for each in trainer.callbacks if isinstance(each, ModelCheckpoint) and each.dirpath is None]
    return [*filter(is_unnamed, trainer.loggers), *checkpoints]


class Callbacks:
    """Until it joins, no worker logs or shows a bar. `once_unplaced` may since have been placed by a `validate()`."""

    def __init__(self, trainer: Any, member: Member, once_unplaced: Sequence[object]) -> None:
        self._trainer, self._member, self.loggers = trainer, member, Loggers(trainer, once_unplaced)
        self._once_unplaced = once_unplaced
        self._is_leading, self._is_asked = False, False
        self._has_begun = self._has_led = False
        set_rank_zero(False)

    def note_question(self) -> None:
        """Some code has asked who leads."""
        self._is_asked = True

    def before_setup(self) -> None:
        """Once the module's own callbacks are attached."""
        callbacks = self._trainer.callbacks
        self._bars = [each for each in callbacks if isinstance(each, ProgressBar) and getattr(each, "is_enabled", True)]
        self._unplaced = [each for each in callbacks if each in (*self._once_unplaced, *unplaced(self._trainer))]
        for bar in self._bars:
            bar.disable()

    def before_joining(self) -> None:
        others = [each for each in self._trainer.callbacks if not isinstance(each, ProgressBar)]
        self._carried = CarriedCallbacks(others, self._trainer.lightning_module, _NOT_CARRIED)

    @property
    def has_late_hooks(self) -> bool:
        """Of the user's, which might change the weights when a joiner runs them."""
        owners = [each for each in self._trainer.callbacks if not type(each).__module__.startswith("lightning.")]
        return any(
            is_overridden(hook, each) for each in (*owners, self._trainer.lightning_module) for hook in _LATE_HOOKS
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "attributes": self._carried.state_dict(),
            "states": {name: each.state_dict() for name, each in self._carried.named.items()},
            "folders": [each.dirpath for each in self._unplaced],
            "runs": self.loggers.runs,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loggers.name_runs(state["runs"])
        for checkpoint, folder in zip(self._unplaced, state["folders"], strict=False):
            checkpoint.dirpath = folder
        self._carried.load_state_dict(state["attributes"])
        for name in self._carried.named.keys() & state["states"].keys():
            if own := state["states"][name]:
                self._carried.named[name].load_state_dict(snapshot(own))

    def begin_run(self) -> None:
        """At the job's first step, on all members. Checkpoints go where the leader's logger has its run."""
        set_rank_zero(is_leader := self._member.is_leader)
        if is_leader:
            self.loggers.open(is_continued=False)
        self.loggers.name_runs(self._member.leaders(self.loggers.own_runs()))
        for checkpoint in self._unplaced:
            checkpoint.dirpath = None
            checkpoint.setup(self._trainer, self._trainer.lightning_module, "fit")
        self._is_leading = is_leader

    @contextmanager
    def starting(self, *, is_late: bool) -> Iterator[None]:
        """Around the hooks that begin the training."""
        received = snapshot(self.state_dict() | {"attributes": {}}) if is_late else None
        self._take_over_loggers()
        self._has_led = self._is_leading
        for bar in self._bars if self._is_leading else ():
            bar.enable()
        with ExitStack() as watches:
            for each in self._carried.named.values():
                hook = functools.partial(self._watch, each, each.on_train_start)
                watches.enter_context(replaced(each, on_train_start=hook))
            yield
        self._carried.settle(is_late=is_late)
        if received:
            self.load_state_dict(received)
        self._has_begun = True

    def _watch(self, callback: Any, hook: Callable[..., None], *arguments: Any) -> None:
        def asks_who_leads() -> bool:
            self._is_asked = hasattr(hook, "__wrapped__")  # by rank_zero_only
            hook(*arguments)
            return self._is_asked

        self._carried.set_up(callback, asks_who_leads)

    def follow_leader(self) -> None:
        if not self._has_begun:
            return
        self._take_over_loggers()
        if self._is_leading and not self._has_led:
            self._has_led, arguments = True, (self._trainer, self._trainer.lightning_module)
            with self._member.catching_up(), replaced(arguments[1], _current_fx_name="on_train_start"):
                self._carried.set_up_as_leader()
                for bar in self._bars:
                    bar.enable()
                    bar.on_train_start(*arguments)
                    bar.on_train_epoch_start(*arguments)

    def _take_over_loggers(self) -> None:
        was_leading, self._is_leading = self._is_leading, self._member.is_leader
        set_rank_zero(self._is_leading)
        if self._is_leading and not was_leading:
            with self._member.by_itself():
                self.loggers.open(is_continued=True)
