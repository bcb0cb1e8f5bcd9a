"""`Trainer`: an ordinary training loop, on workers that come and go."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elf._base.files import save_atomically
from elf._base.keywords import refuse_unknown
from elf._base.seeding import derive_seed, deterministic_algorithms
from elf._base.settings import optional_whole_number, resolve, seconds, whole_number
from elf._base.signals import LeaveHandler
from elf._base.warnings import Warnings
from elf._client.participant import JobSpec, Participant, Round
from elf._client.session import Session
from elf._client.telemetry import Telemetry
from elf._comm.faults import FaultPlan
from elf._comm.group import Group
from elf._data.indexed import IndexedSource
from elf._data.loader import Loader, length_of
from elf._data.schedule import BatchSchedule, Order
from elf._data.source import BatchSource
from elf._protocol.member import Outcome
from elf._state.checkpoints import Checkpointer
from elf._state.manager import StateManager
from elf._state.training_state import TrainingState
from elf._state.traits import settings_of
from elf._sync.bucketed import BucketedReducer
from elf._sync.compile_overlap import compiled_graphs_split
from elf._sync.context import StepContext
from elf._train.config import LoopConfig
from elf._train.engine import NoStepLeft, StepEngine
from elf._train.evaluation import Evaluation, eval_mode
from elf._train.progress import ProgressReporter
from elf._train.record import Stage
from elf._train.step import Step
from elf._train.steps import Steps
from elf._train.warm_up import run_warm_up
from elf_proto._errors import Refused, UsageError
from elf_proto._log import get_logger

# Each as a thread, a controller's address and a job's name.
_finished_jobs: set[tuple[int, str | None, str]] = set()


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
        gradient_dtype: torch.dtype | None = None,
        split_compiled_graphs: bool = False,
        leave_timeout: float = 25.0,
        drift_every: int | None = 100,
        check_data: bool = True,
        balance: bool = True,
        progress: bool = True,
        faults: FaultPlan | None = None,
        **worker_options: Any,
    ) -> None:
        self._training = TrainingState(
            model, optimizer, {} if state is None else state, scaler, sync_frozen=sync_frozen
        )
        for option, instead in (("device", "the device is the model's"), ("shards_per_batch", "use batch_size")):
            if option in worker_options:
                raise UsageError(f"a Trainer takes no {option}: {instead}")
        if checkpoint_every is not None and checkpoint_dir is None:
            raise UsageError("checkpoint_every needs a checkpoint_dir")
        if gradient_dtype not in (None, torch.bfloat16, torch.float16):
            raise UsageError(f"gradient_dtype must be None, torch.bfloat16 or torch.float16, not {gradient_dtype!r}")
        if gradient_dtype and deterministic:
            raise UsageError("gradient_dtype rounds each member's sum, so it does not go with deterministic=True")
        self._gradient_dtype = gradient_dtype
        self._splits_graphs = split_compiled_graphs and not deterministic  # which sends nothing before the end
        self._checkpoint_every = optional_whole_number("checkpoint_every", checkpoint_every)
        self._drift_every = optional_whole_number("drift_every", drift_every)
        self._deterministic, self._balance, self._show_progress = deterministic, balance, progress
        refuse_unknown(worker_options, Trainer, resolve)
        settings = resolve(device=self._training.device, **worker_options)
        self._log, self._telemetry = get_logger(worker=settings.name), Telemetry()
        self._warnings, self._job = Warnings(self._log), (threading.get_ident(), settings.controller, settings.job)
        # Otherwise no other process can ever need this one's state, or have other data.
        self._portable = settings.controller is not None or checkpoint_dir is not None
        self._check_data = check_data and self._portable
        if self._portable:
            self._training.check_encodable()
        self._leave_handler = LeaveHandler(lambda reason: self._participant.leave(reason))
        self._participant: Participant = Session(
            settings,
            faults,
            self._telemetry,
            seconds("leave_timeout", leave_timeout),
            on_leave_timeout=self._leave_handler.interrupt,
            on_hang=self._leave_handler.throw,
        )
        self._checkpointer = None
        if checkpoint_dir is not None:
            self._checkpointer = Checkpointer(checkpoint_dir, self._log, self._telemetry.record_checkpoint)
        self._resources: ExitStack | None = None
        self._engine: StepEngine | None = None
        self._broken_out = False
        self._exception_at: str | None = None  # where one has left the loop

    def __enter__(self) -> Self:
        if self._resources or self._engine:
            raise UsageError("a Trainer is used once: make a new one")
        self._resources = ExitStack()
        self._leave_handler.install()
        self._resources.callback(self._leave_handler.restore)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        assert self._resources
        with self._resources:
            self._resources = None
            if engine := self._engine:
                try:
                    if error is None:
                        engine.stop(self._exception_at)
                except BaseException as raised:
                    error = raised
                    raise
                finally:
                    engine.abandon(error)
                    self._leave_handler.defer_signals(True)  # nothing may cut short a checkpoint that is being written
                if self._participant.outcome is Outcome.FINISHED:
                    _finished_jobs.add(self._job)
                if error is None or isinstance(error, NoStepLeft | SystemExit):
                    engine.require_result()
        return isinstance(error, NoStepLeft)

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
        warm_up: Callable[[Any], object] | None = None,
        **loader_options: Any,
    ) -> Iterator[Step]:
        """Joins the job, and yields its steps from the current one on.

        `batch_size` is global, and `epochs` and `max_steps` are the job's totals. `loader_options` are DataLoader's.
        """
        if self._resources is None or self._participant.joined:
            raise UsageError("call steps() once, inside `with elf.Trainer(...) as trainer:`")
        if self._deterministic and micro_batch_size is None:
            raise UsageError("deterministic=True needs a micro_batch_size, so that the parts are always the same")
        micro_batch_size = optional_whole_number("micro_batch_size", micro_batch_size)
        refuse_unknown([k for k, v in loader_options.items() if v is not None], self.steps, torch.utils.data.DataLoader)
        schedule = BatchSchedule(
            length_of(dataset),
            batch_size=batch_size,
            epochs=epochs,
            max_steps=max_steps,
            shuffle=shuffle,
            order=order,
            seed=seed,
            drop_last=drop_last,
        )
        source = IndexedSource(dataset, schedule, self._training.device, loader_options)
        self._resources.callback(source.close)
        if self._deterministic:
            self._resources.enter_context(deterministic_algorithms())
        if warm_up is not None:
            self._warm_up(warm_up, source, micro_batch_size)
        self._engine = self._join(self._resources, source, schedule.seed, micro_batch_size)
        return Steps(self._steps(self._engine), self._on_loop_left, self._on_next_step)

    def _warm_up(self, fn: Callable[[Any], object], source: BatchSource, micro_batch_size: int | None) -> None:
        if not callable(fn):
            raise UsageError("warm_up must be a function that runs a forward and a backward pass on a part")
        size = micro_batch_size or -(-source.batch_size // self._participant.expected_world_size())
        with compiled_graphs_split(self._splits_graphs):  # as in a step, which reuses what this compiles
            run_warm_up(fn, lambda: source.load_for_trial(size), self._training)

    def _on_loop_left(self, exception_at: str | None) -> None:
        assert self._engine
        self._exception_at = exception_at
        self._engine.on_loop_left(raised=exception_at is not None)

    def _on_next_step(self) -> None:
        assert self._engine
        self._exception_at = None
        self._engine.on_next_step()

    def _join(self, resources: ExitStack, source: BatchSource, seed: int, micro_batch_size: int | None) -> StepEngine:
        """Puts the engine together, and registers this worker with the controller."""
        training, deterministic, log = self._training, self._deterministic, self._log
        samples = source.fingerprint(self._warnings) if self._check_data else []
        state = StateManager(training, source, self._checkpointer, log, portable=self._portable, samples=samples)
        reducer = BucketedReducer(
            training.model, training.parameters, keep_local=deterministic, wire_dtype=self._gradient_dtype
        )
        resources.callback(reducer.close)
        context = StepContext(
            training.model,
            training.parameters,
            training.structure.names,
            training.scaler,
            reducer,
            self._warnings,
            micro_batches=micro_batch_size is not None,
            deterministic=deterministic,
        )
        for optimizer in training.optimizers:
            resources.enter_context(optimizer.register_step_pre_hook(self._check_update))
        resources.enter_context(register_optimizer_step_pre_hook(partial(self._note_update, threading.get_ident())))

        self._state = state
        live = training.describe_live() | source.describe_live() | self._describe_options(micro_batch_size)
        traits = [*samples, *settings_of(training.model, training.optimizers, training.holders)]
        if self._checkpointer:
            resources.callback(self._checkpointer.wait)
        resources.callback(self._participant.close)
        resumable = self._checkpointer is not None
        self._register(JobSpec(state.description | live, source.total_steps, resumable, state.bootstrap, traits))

        balance = self._balance and not context.needs_even_shares
        config = self._config = LoopConfig(
            seed, micro_batch_size, self._checkpoint_every, self._drift_every, balance, self._splits_graphs
        )
        progress = ProgressReporter(self._telemetry, log, source.total_steps, visible=self._show_progress)
        return StepEngine(self._participant, source, context, state, self._leave_handler, progress, config, log)

    def _register(self, spec: JobSpec) -> None:
        self._leave_handler.defer_signals(True)  # from its hello on, the job may count on this worker
        try:
            self._participant.join(spec)
        except BaseException as error:
            self._leave_handler.defer_signals(False)
            if isinstance(error, Refused):
                self._refuse_second_run()
            raise
        if self._participant.outcome is Outcome.TOO_LATE:
            self._refuse_second_run()

    def _refuse_second_run(self) -> None:
        if self._job in _finished_jobs:
            raise UsageError(
                f"this process has already finished the job {self._job[-1]!r}: give the second Trainer a job= of its "
                "own, or make both one job, with final=False in the first call of steps()"
            ) from None

    def _steps(self, engine: StepEngine) -> Generator[Step, None, None]:
        while record := engine.begin_step():
            try:
                yield Step(engine, record)
            except GeneratorExit:  # a `break`, or an exception: `Steps` and the `with` block can tell which
                self._broken_out = True
                raise
            engine.end_step()

    def evaluate(
        self, dataset: Any, fn: Callable[[Any], Mapping[str, Any]], *, micro_batch_size: int, **loader_options: Any
    ) -> dict[str, Any]:
        """The totals of the sums that `fn(batch)` returns, and its lists joined in dataset order.

        Every member calls this after a step's inner loop. `fn` runs in eval mode, without gradients.
        """
        engine, device = self._between_steps("evaluate"), self._training.device
        length, size = length_of(dataset), whole_number("micro_batch_size", micro_batch_size)
        with closing(Loader(dataset, device, loader_options)) as loader, eval_mode(self._training.model):
            evaluation = Evaluation(loader, length, size, fn, derive_seed(self._config.seed, "evaluation"), device)
            if not engine.run_together(lambda group: evaluation.run(group, self._participant.note_progress)):
                evaluation.run_alone(engine.note_progress_alone)
        engine.seed("after an evaluation", self._state.step)
        return evaluation.totals()

    def save(self, obj: Any, path: str | os.PathLike[str]) -> None:
        """`torch.save`, done atomically by one member. Every member calls this after a step's inner loop."""
        engine, target = self._between_steps("save"), Path(path).expanduser()

        def write(group: Group) -> None:
            group.exchange("trainer.save()")
            if group.rank == 0:
                save_atomically(obj, target)

        # With no outcome yet, another member has broken out of its loop, and any member may turn out to lead.
        if not engine.run_together(write) and (self._participant.is_leader or not self._participant.outcome):
            save_atomically(obj, target)

    def leave(self) -> None:
        """Asks to leave. The loop ends once the others are ready to do without this worker."""
        self._leave_handler.leave_voluntarily()

    @property
    def rank(self) -> int:
        return self._round("rank").rank

    @property
    def world_size(self) -> int:
        return self._round("world_size").world_size

    @property
    def is_leader(self) -> bool:
        """True on one member: rank 0 while the job runs, and afterwards the one that the controller has named."""
        self._finish_if_broken_out()
        if self._engine is None or not (self._engine.round or self._engine.ended):
            advice = "ask in the loop, since the leader can change: see 'Logging from the leader' in docs/recipes.md"
            self._warnings.once("trainer.is_leader is false on every worker before its first step", advice)
        return self._engine is not None and self._engine.is_leader

    @property
    def run_id(self) -> str:
        """The same on every member, across leaders and resumes."""
        self._round("run_id")
        return self._state.run_id

    def _describe_options(self, micro_batch_size: int | None) -> dict[str, str]:
        """Live members must agree on these, but a resume may change them."""
        options: dict[str, object] = {
            "micro_batch_size": micro_batch_size,
            "deterministic": self._deterministic,
            "drift_every": self._drift_every,
            "balance": self._balance,
        }
        if self._gradient_dtype:
            options["gradient_dtype"] = self._gradient_dtype
        if self._deterministic and self._training.device.type == "cpu":
            options["torch.get_num_threads()"] = torch.get_num_threads()
        return {name: str(value) for name, value in options.items()}

    def _round(self, attribute: str) -> Round:
        if self._engine is None or self._engine.round is None:
            raise UsageError(f"trainer.{attribute} is known from this worker's first step on")
        return self._engine.round

    def _between_steps(self, method: str) -> StepEngine:
        self._finish_if_broken_out()
        engine = self._engine
        if engine is None or not (engine.ended or engine.stage is Stage.COMMITTED):
            raise UsageError(f"trainer.{method}() belongs after a step's inner loop, on every member")
        return engine

    def _finish_if_broken_out(self) -> None:
        # While an exception is on its way out, the loop did not end by a `break`.
        # An iterator that is kept in a variable may be meant for another loop, if all members have left this one.
        if self._engine and (self._broken_out or self._engine.left_loop_alone) and sys.exception() is None:
            self._engine.stop(self._exception_at)

    def _note_update(self, thread: int, optimizer: Optimizer, *_: Any) -> None:
        if self._engine and self._engine.stage and thread == threading.get_ident():  # another may have its own Trainer
            self._engine.advice.on_update(optimizer)

    def _check_update(self, optimizer: Optimizer, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        stage = self._engine.stage if self._engine else None
        if stage and any(map(callable, [*arguments, options.get("closure")])):
            raise UsageError(
                "a closure would compute gradients on this worker alone: call optimizer.step() without one. "
                "For an optimizer that needs one, such as LBFGS, use elf.Worker and allreduce in the closure"
            )
        if stage and stage is not Stage.COMMITTED:
            raise UsageError(
                "optimizer.step() belongs after the inner loop, `for part in step:`, has run to its end: "
                "only then is the gradient that of the whole batch. Do not skip that loop or break out of it"
            )
