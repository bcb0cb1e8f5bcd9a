"""`Trainer`: an ordinary training loop, on workers that come and go."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from elf._base.files import save_atomically
from elf._base.keywords import refuse_unknown
from elf._base.seeding import derive_seed, deterministic_algorithms
from elf._base.settings import optional_limit, optional_whole_number, resolve, seconds, whole_number
from elf._base.signals import LeaveHandler
from elf._base.warnings import Warnings
from elf._client.participant import JobSpec, Participant, Round
from elf._client.replica import ReplicaSession
from elf._client.session import Session
from elf._client.telemetry import Telemetry
from elf._comm.faults import FaultPlan
from elf._comm.group import Group
from elf._data.orders import Batches, Order
from elf._data.streams.datasets import keeps_position
from elf._data.streams.loader import Surroundings
from elf._protocol.member import Outcome
from elf._state.checkpoint_folder import KEEP
from elf._state.checkpoints import Checkpointer
from elf._state.manager import StateManager
from elf._state.readers import Readers
from elf._state.resume import Resume
from elf._state.saving import save_whole
from elf._state.training_state import TrainingState
from elf._sync.sync_batch_norm import sync_batch_norm_replaced
from elf._train.config import TrainerOptions
from elf._train.data import open_evaluation, open_source, plan_steps
from elf._train.ending import NO_NEXT_PHASE
from elf._train.engine import NoStepLeft, StepEngine
from elf._train.evaluation import Results, eval_mode
from elf._train.job_config import as_description
from elf._train.leading import run_on_leader
from elf._train.phases import Phases
from elf._train.record import Stage
from elf._train.step import Step
from elf._train.steps import Loop, Steps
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
        config: Mapping[str, Any] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        checkpoint_keep: int | None = KEEP,
        resume_from: str | os.PathLike[str] | None = None,
        override_settings: bool = False,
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
        if (sharding := self._training.sharding) and deterministic:
            raise UsageError("deterministic=True cannot fix the order of FSDP's sums: leave it out for a sharded model")
        keep, replica_size = optional_limit("checkpoint_keep", checkpoint_keep), sharding.size if sharding else 1
        refuse_unknown(worker_options, Trainer, resolve)
        settings = resolve(device=self._training.device, _replica_size=replica_size, **worker_options)
        log, telemetry = get_logger(worker=settings.name), Telemetry()
        self._warnings, self._job = Warnings(log), (threading.get_ident(), settings.controller, settings.job)
        can_resume = checkpoint_dir is not None or resume_from is not None
        # Otherwise no other process can ever need this one's state, or have other data.
        portable = settings.controller is not None or can_resume
        self._options = TrainerOptions(
            device=self._training.device,
            checkpoint_every=optional_whole_number("checkpoint_every", checkpoint_every),
            drift_every=optional_whole_number("drift_every", drift_every),
            deterministic=deterministic,
            gradient_dtype=gradient_dtype,
            split_compiled_graphs=split_compiled_graphs and not deterministic,  # which sends nothing before the end
            check_data=check_data and portable,
            balance=balance,
            progress=progress,
            can_resume=can_resume,
        )
        if portable:
            self._training.check_encodable()
        self._leave_handler = LeaveHandler(lambda reason: self._participant.leave(reason))
        session: Callable[..., Participant] = Session
        if sharding and replica_size > 1:
            session = partial(ReplicaSession, sharding, self._leave_handler, self._is_saving)
        self._participant: Participant = session(
            settings,
            faults,
            telemetry,
            seconds("leave_timeout", leave_timeout),
            on_leave_timeout=self._leave_handler.interrupt,
            on_hang=self._leave_handler.throw,
        )
        callbacks = self._participant.note_progress, self._leave_handler.throw
        self._surroundings = Surroundings(settings.device, check_data, portable, settings.step_timeout, *callbacks, log)
        self._checkpointer = None
        if checkpoint_dir is not None:
            self._checkpointer = Checkpointer(checkpoint_dir, log, telemetry.record_checkpoint, keep, sharding)
        resume = Resume(self._checkpointer, resume_from, log, Readers.of(sharding))
        self._state = StateManager(
            self._training, self._checkpointer, resume, log, portable=portable, override_settings=override_settings
        )
        self._state.config = as_description({} if config is None else config)
        self._phases = Phases(
            self._participant, self._state, self._leave_handler, telemetry, self._options, log, self._register
        )
        self._resources: ExitStack | None = None
        self._loop: Loop | None = None
        self._dataset: Any = None  # the newest phase's
        self._was_final = False

    @property
    def _engine(self) -> StepEngine | None:
        return self._phases.engine

    def _is_saving(self) -> bool:
        return self._checkpointer is not None and self._checkpointer.is_writing

    def __enter__(self) -> Self:
        if self._resources or self._engine or self._state.is_between_phases:
            raise UsageError("a Trainer is used once: make a new one")
        self._resources = ExitStack()
        self._leave_handler.install()
        self._resources.callback(self._leave_handler.restore)
        self._resources.callback(self._phases.close)
        self._resources.enter_context(sync_batch_norm_replaced())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        assert self._resources
        with self._resources:
            self._resources = None
            if loop := self._loop:
                engine = loop.engine
                try:
                    if error is None:
                        engine.stop(loop.exception_at)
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
            elif error is None and self._state.is_between_phases:
                raise UsageError(NO_NEXT_PHASE)
        return isinstance(error, NoStepLeft)

    def steps(
        self,
        dataset: Any,
        *,
        batch_size: int | Callable[[int], int] | None = None,
        batches: Batches | None = None,
        epochs: int | None = None,
        max_steps: int | None = None,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        order: Order | None = None,
        skip: Iterable[int] | None = None,
        start: int = 0,
        seed: int = 0,
        drop_last: bool = False,
        warm_up: Callable[[Any], object] | None = None,
        final: bool = True,
        **loader_options: Any,
    ) -> Iterator[Step]:
        """Joins the job, and yields its steps from the current one on. With `final=False` another call follows.

        `batch_size` is global, and `epochs` and `max_steps` are this call's totals. `loader_options` are DataLoader's.
        """
        if self._resources is None or self._was_final or (self._participant.joined and not self._loop):
            raise UsageError(
                "call steps() once, inside `with elf.Trainer(...) as trainer:`, or pass final=False if another follows"
            )
        if self._loop:
            self._loop.engine.require_next_phase(self._loop.exception_at)
            if self._loop.engine.ended:  # the job has finished, or the user has called leave()
                return Steps(None)
        if self._options.deterministic and micro_batch_size is None:
            raise UsageError("deterministic=True needs a micro_batch_size, so that the parts are always the same")
        if not (warm_up is None or callable(warm_up)):
            raise UsageError("warm_up must be a function that runs a forward and a backward pass on a part")
        micro_batch_size = optional_whole_number("micro_batch_size", micro_batch_size)
        self._state.start = whole_number("start", start, least=0)
        if start and (self._dataset is not None or not final):
            raise UsageError("start is for a job with one phase: to go on from a later one, use resume_from")
        refuse_unknown([k for k, v in loader_options.items() if v is not None], self.steps, DataLoader)
        limits = {"epochs": epochs, "max_steps": max_steps, "skip": skip, "drop_last": drop_last}
        plan = plan_steps(dataset, batches, order, shuffle, batch_size=batch_size, seed=seed, **limits)
        self._phases.close()
        self._dataset = dataset
        source = open_source(dataset, plan, loader_options, self._surroundings, shuffle=bool(shuffle))
        if self._options.deterministic:
            self._resources.enter_context(deterministic_algorithms())
        if (engine := self._phases.begin(source, plan.seed, micro_batch_size, warm_up, final=bool(final))) is None:
            return Steps(None)
        self._loop, self._was_final = Loop(engine), bool(final)
        return Steps(self._loop)

    def _register(self, spec: JobSpec) -> None:
        if self._participant.joined:
            self._participant.join(spec)
            return
        assert self._resources
        if self._checkpointer:
            self._resources.callback(self._checkpointer.wait)
        self._resources.callback(self._participant.close)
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

    def evaluate(
        self, dataset: Any, fn: Callable[[Any], Mapping[str, Any]], *, micro_batch_size: int, **loader_options: Any
    ) -> dict[str, Any]:
        """The totals of the sums that `fn(batch)` returns, and its lists joined in dataset order.

        Every member calls this before or after a step's inner loop. `fn` runs in eval mode, without gradients.
        """
        engine, size = self._between_steps("evaluate"), whole_number("micro_batch_size", micro_batch_size)
        refuse_unknown([k for k, v in loader_options.items() if v is not None], self.evaluate, DataLoader)
        if dataset is self._dataset and keeps_position(dataset):
            if not engine.ended:
                raise UsageError("this dataset keeps the training's position: make a second one to evaluate on")
            self._phases.close()
        if sharding := self._training.sharding:
            sharding.reshard()
        results = Results(fn, seed := derive_seed(engine.phase.seed, "evaluation"), self._training.device)
        with (
            open_evaluation(dataset, size, seed, results, loader_options, self._surroundings) as evaluation,
            eval_mode(self._training.model),
        ):
            if not engine.run_together(lambda group: evaluation.run(group, partial(self._begin_pass, group))):
                if sharding:  # siblings may have got different results so far, and must run the same passes
                    evaluation.start_over()
                evaluation.run_alone(engine.note_progress_alone)
        if sharding:
            sharding.reshard()
        engine.seed("after an evaluation", self._state.step)
        return results.totals()

    def _begin_pass(self, group: Group) -> None:
        self._participant.meet_siblings(group, "an evaluation's pass")
        self._participant.note_progress()

    def save(self, obj: Any, path: str | os.PathLike[str]) -> None:
        """`torch.save`, done atomically by one member. Every member calls this before or after a step's inner loop."""
        engine, target = self._between_steps("save"), Path(path).expanduser()
        sharding = self._training.sharding
        write = partial(save_whole, obj, target, sharding) if sharding else partial(save_atomically, obj, target)
        run_on_leader(write, "trainer.save()", engine, self._participant, sharding, shares_result=False)

    def on_leader(self, fn: Callable[[], Any]) -> Any:
        """Runs `fn()` on the leader, or on the next if that dies, and returns its result on every member.

        Every member calls this before or after a step's inner loop. Once the job is over, the others get None.
        """
        engine, sharding = self._between_steps("on_leader"), self._training.sharding
        result = run_on_leader(fn, "trainer.on_leader()", engine, self._participant, sharding, shares_result=True)
        engine.seed("after the leader's work", self._state.step)
        return result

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
    def replicas(self) -> int:
        """How many copies of the model there are. `world_size` counts the processes that shard them."""
        return self._round("replicas").group.replicas

    @property
    def is_leader(self) -> bool:
        """True on one member: rank 0 while the job runs, and afterwards the one that the controller has named."""
        self._finish_if_broken_out()
        if not (self._state.is_between_phases or (self._engine and (self._engine.round or self._engine.ended))):
            advice = "ask in the loop, since the leader can change: see 'Logging from the leader' in docs/recipes.md"
            self._warnings.once("trainer.is_leader is false on every worker before its first step", advice)
        return self._engine is not None and self._engine.is_leader

    @property
    def run_id(self) -> str:
        """The same on every member, across leaders and resumes."""
        self._round("run_id")
        return self._state.run_id

    def _round(self, attribute: str) -> Round:
        if self._engine is None or self._engine.round is None:
            raise UsageError(f"trainer.{attribute} is known from this worker's first step on")
        if self._is_between_phases:
            advice = "a worker that joins or resumes later gets a UsageError there: read it in the loop"
            self._warnings.once(f"trainer.{attribute} is read between two phases", advice)
        return self._engine.round

    @property
    def _is_between_phases(self) -> bool:
        return self._state.is_between_phases and not (self._engine and self._engine.ended)

    def _between_steps(self, method: str) -> StepEngine:
        self._finish_if_broken_out()
        if self._is_between_phases:
            raise UsageError(
                f"trainer.{method}() cannot be called between two phases, since a worker that joins later would lack "
                "the weights: call it in the loop, under `if step.is_last:` or before the `break`"
            )
        engine = self._engine
        if engine is None or not (engine.ended or engine.stage in (Stage.NEW, Stage.COMMITTED)):
            raise UsageError(f"trainer.{method}() belongs before or after a step's inner loop, on every member")
        return engine

    def _finish_if_broken_out(self) -> None:
        # While an exception is on its way out, the loop did not end by a `break`.
        # An iterator that is kept in a variable may be meant for another loop, if all members have left this one.
        loop = self._loop
        if loop and self._was_final and (loop.is_dropped or loop.engine.left_loop_alone) and sys.exception() is None:
            loop.engine.stop(loop.exception_at)
