"""`Trainer`: an ordinary training loop, on workers that come and go."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from elf._base import settings as _settings
from elf._base.files import save_atomically
from elf._base.seeding import derive, seed_generators
from elf._base.settings import whole_number
from elf._base.signals import Signals
from elf._client.session import Session, Terms
from elf._comm.group import Group
from elf._data.indexed import Feed
from elf._data.loader import Loader, length_of
from elf._data.schedule import Order, Plan, describe_split
from elf._state.checkpoints import Checkpoints
from elf._state.manager import Keeper
from elf._state.training_state import Replica
from elf._sync.attempt import Workbench
from elf._train.ending import Ending
from elf._train.evaluation import Evaluation, eval_mode
from elf._train.loop import Habits, Loop, LoopOver
from elf._train.progress import Reporter
from elf._train.step import Stage, Step
from elf.testing import FaultPlan
from elf_proto._errors import UsageError


class Trainer:
    """Trains `model` as one member of a job. docs/reference.md lists the options.

    with elf.Trainer(model, optimizer) as trainer:
        for step in trainer.steps(dataset, batch_size=256, epochs=3):
            for x, y in step:
                step.backward(F.cross_entropy(model(x), y))
            optimizer.step()
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        state: Mapping[str, Any] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        sync_frozen: bool = True,
        deterministic: bool = False,
        leave_timeout: float = 25.0,
        drift_every: int | None = 100,
        balance: bool = True,
        progress: bool = True,
        faults: FaultPlan | None = None,
        **worker_options: Any,
    ) -> None:
        self._replica = Replica(model, optimizer, {} if state is None else state, scaler, sync_frozen=sync_frozen)
        for option, instead in (("device", "the device is the model's"), ("shards_per_batch", "use batch_size")):
            if option in worker_options:
                raise UsageError(f"a Trainer takes no {option}: {instead}")
        if checkpoint_every is not None and checkpoint_dir is None:
            raise UsageError("checkpoint_every needs a checkpoint_dir")
        self._checkpoint_every = (
            None if checkpoint_every is None else whole_number("checkpoint_every", checkpoint_every)
        )
        self._drift_every = None if drift_every is None else whole_number("drift_every", drift_every)
        self._deterministic, self._balance, self._progress = deterministic, balance, progress
        session = self._session = Session(_settings.resolve(device=self._replica.device, **worker_options), faults)
        session.leave_timeout = _settings.seconds("leave_timeout", leave_timeout)
        self._signals = Signals(session.leave)
        session.on_leave_timeout = self._signals.hurry
        self._checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, session.log, self._saved)
        self._resources: ExitStack | None = None
        self._loop: Loop | None = None
        self._wants_to_leave = False

    def __enter__(self) -> Self:
        if self._resources or self._loop:
            raise UsageError("a Trainer is used once: make a new one")
        self._resources = ExitStack()
        self._signals.install()
        self._resources.callback(self._signals.restore)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        assert self._resources
        with self._resources:
            self._resources = None
            if loop := self._loop:
                try:
                    if error is None:
                        loop.ending.break_out(loop.step)
                except BaseException as raised:
                    error = raised
                    raise
                finally:
                    loop.ending.abandon(error, loop.step, alone=loop.alone)
                    self._signals.deferring = True  # nothing may cut short a checkpoint that is being written
        return isinstance(error, LoopOver)

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int,
        epochs: int | None = None,
        max_steps: int | None = None,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        order: Order | None = None,
        seed: int = 0,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> Iterator[Step]:
        """Joins the job, and yields its steps from the current one on.

        `batch_size` is global, and `epochs` and `max_steps` are the job's totals. `loader_options` are DataLoader's.
        """
        resources, replica, session = self._resources, self._replica, self._session
        if resources is None or session.joined:
            raise UsageError("call steps() once, inside `with elf.Trainer(...) as trainer:`")
        if self._deterministic and micro_batch_size is None:
            raise UsageError("deterministic=True needs a micro_batch_size, so that the parts are always the same")
        plan = Plan(
            length_of(dataset),
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            epochs=epochs,
            max_steps=max_steps,
            shuffle=shuffle,
            order=order,
            seed=seed,
            drop_last=drop_last,
        )
        loader = resources.enter_context(closing(Loader(dataset, replica.device, loader_options)))
        bench = Workbench(replica, micro_batches=micro_batch_size is not None, deterministic=self._deterministic)
        resources.callback(bench.gradients.close)
        for optimizer in replica.optimizers:
            resources.enter_context(optimizer.register_step_pre_hook(self._check_update))
        if self._deterministic:
            resources.enter_context(_deterministic_algorithms())

        # Unequal shares would change what BatchNorm sees, unless the micro-batches are fixed.
        balance = self._balance and (bench.micro_batches or not bench.statistics.layers)
        habits = Habits(self._checkpoint_every, self._drift_every, balance)
        description = replica.describe() | plan.describe() | describe_split(dataset)
        keeper = self._keeper = Keeper(bench, description, self._checkpoints, session.log)
        terms = description | replica.describe_layout() | plan.describe_order() | self._describe_options(plan)

        if self._checkpoints:
            resources.callback(self._checkpoints.wait)
        resources.callback(session.close)
        session.join(Terms(terms, plan.total_steps, self._checkpoints is not None, keeper.found))
        reporter = Reporter(session.meter, session.log, plan.total_steps, visible=self._progress)
        self._seed = plan.seed
        ending = Ending(session, bench, keeper, self._signals, reporter)
        self._loop = Loop(session, bench, keeper, plan, Feed(plan, loader), self._signals, reporter, ending, habits)
        ending.left_by_choice, self._signals.deferring = self._wants_to_leave, True
        return self._loop.steps()

    def evaluate(
        self, dataset: Any, fn: Callable[[Any], Mapping[str, Any]], *, micro_batch_size: int, **loader_options: Any
    ) -> dict[str, Any]:
        """The totals of the sums that `fn(batch)` returns, and its lists joined in dataset order.

        Every member calls this after a step's inner loop. `fn` runs in eval mode, without gradients.
        """
        loop, device = self._between_steps("evaluate"), self._replica.device
        length, size = length_of(dataset), whole_number("micro_batch_size", micro_batch_size)
        with closing(Loader(dataset, device, loader_options)) as loader, eval_mode(self._replica.model):
            evaluation = Evaluation(loader, length, size, fn, derive(self._seed, "evaluation"), device)
            if not loop.together(evaluation.together):
                evaluation.alone()
        seed_generators(derive(self._seed, "after an evaluation", self._keeper.cursor.step), device)
        return evaluation.totals()

    def save(self, obj: Any, path: str | os.PathLike[str]) -> None:
        """`torch.save`, done atomically by one member. Every member calls this after a step's inner loop."""
        loop, target = self._between_steps("save"), Path(path).expanduser()

        def write(group: Group) -> None:
            group.exchange("trainer.save()")
            if group.rank == 0:
                save_atomically(obj, target)

        if not loop.together(write) and self._session.is_leader:
            save_atomically(obj, target)

    def leave(self) -> None:
        """Asks to leave. The loop ends once the others are ready to do without this worker."""
        self._wants_to_leave = True
        if self._loop:
            self._loop.ending.left_by_choice = True
        self._session.leave("it called leave()")

    @property
    def rank(self) -> int:
        return self._group("rank").rank

    @property
    def world_size(self) -> int:
        return self._group("world_size").size

    @property
    def is_leader(self) -> bool:
        """True on one member: rank 0 while the job runs, and afterwards the one that the controller has named."""
        self._finish_if_broken_out()
        return self._loop is not None and self._loop.leads

    @property
    def run_id(self) -> str:
        """The same on every member, across leaders and resumes."""
        self._group("run_id")
        return self._keeper.run_id

    def _describe_options(self, plan: Plan) -> dict[str, str]:
        """Live members must agree on these, but a resume may change them."""
        options = {
            "micro_batch_size": plan.micro_batch_size,
            "deterministic": self._deterministic,
            "drift_every": self._drift_every,
            "balance": self._balance,
        }
        if self._deterministic and self._replica.device.type == "cpu":
            options["torch.get_num_threads()"] = torch.get_num_threads()
        return {name: str(value) for name, value in options.items()}

    def _group(self, attribute: str) -> Group:
        if self._loop is None or self._loop.group is None:
            raise UsageError(f"trainer.{attribute} is known from this worker's first step on")
        return self._loop.group

    def _between_steps(self, method: str) -> Loop:
        self._finish_if_broken_out()
        loop = self._loop
        if loop is None or not (loop.ending.over or (loop.step and loop.step._stage is Stage.COMMITTED)):
            raise UsageError(f"trainer.{method}() belongs after a step's inner loop, on every member")
        return loop

    def _finish_if_broken_out(self) -> None:
        # While an exception is on its way out, the loop did not end by a `break`.
        if self._loop and self._loop.broken_out and sys.exception() is None:
            self._loop.ending.break_out(self._loop.step)

    def _check_update(self, optimizer: Optimizer, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        step = self._loop and not self._loop.ending.over and self._loop.step
        if step and any(map(callable, [*arguments, options.get("closure")])):
            raise UsageError(
                "a closure would compute gradients on this worker alone: call optimizer.step() without one. "
                "For an optimizer that needs one, such as LBFGS, use elf.Worker and allreduce in the closure"
            )
        if step and step._stage is not Stage.COMMITTED:
            raise UsageError(
                "optimizer.step() belongs after the inner loop, `for part in step:`, has run to its end: "
                "only then is the gradient that of the whole batch. Do not skip that loop or break out of it"
            )

    def _saved(self) -> None:
        self._session.meter.checkpointed_at = time.monotonic()


@contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    enabled, benchmark = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
