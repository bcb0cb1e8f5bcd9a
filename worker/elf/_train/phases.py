"""Begins each phase: passes over it if the job has, or else puts its engine together and joins."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from structlog.typing import FilteringBoundLogger
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from elf._base.signals import LeaveHandler
from elf._base.warnings import Warnings
from elf._client.participant import JobSpec, Participant
from elf._client.telemetry import Telemetry
from elf._data.source import BatchSource
from elf._state.manager import StateManager
from elf._state.traits import settings_of
from elf._sync.bucketed import BucketedReducer
from elf._sync.compile_overlap import compiled_graphs_split
from elf._sync.context import StepContext
from elf._sync.reducer import Reducer
from elf._sync.sharded import ShardedReducer
from elf._train.agreement import Agreement, as_traits
from elf._train.config import LoopConfig, TrainerOptions
from elf._train.copies import CopyFinder
from elf._train.engine import StepEngine
from elf._train.progress import ProgressReporter
from elf._train.record import Stage
from elf._train.warm_up import run_warm_up
from elf_proto import elf_pb2 as pb
from elf_proto._errors import UsageError


class Phases:
    """`engine` is that of the newest phase that was not passed over. `join` registers with the controller."""

    def __init__(
        self,
        participant: Participant,
        state: StateManager,
        leave_handler: LeaveHandler,
        telemetry: Telemetry,
        options: TrainerOptions,
        log: FilteringBoundLogger,
        join: Callable[[JobSpec], None],
    ) -> None:
        self._participant, self._state, self._training = participant, state, state.training
        self._leave_handler, self._telemetry, self._options = leave_handler, telemetry, options
        self._log, self._warnings, self._join = log, Warnings(log), join
        self.engine: StepEngine | None = None
        self._resources = ExitStack()
        self._copies = CopyFinder(self._training)

    def close(self) -> None:
        """Frees what the newest phase has used."""
        self._resources.close()

    def begin(
        self,
        source: BatchSource,
        seed: int,
        micro_batch_size: int | None,
        warm_up: Callable[[Any], object] | None,
        *,
        final: bool,
    ) -> StepEngine | None:
        """None if the job is known to be past that phase."""
        state, participant = self._state, self._participant
        self._resources.callback(source.close)
        state.begin_phase(source, seed, final=final)
        phase, arguments = state.phase, source.describe_live() | self._options.describe(micro_batch_size)
        if not phase.number:  # the controller knows the job by its first phase
            self._description = state.description | self._training.describe_live() | arguments
        if state.is_over_in_checkpoint() or self._is_behind(phase.number):
            state.pass_phase()
            participant.pass_phase()
            self._log.info("passing over a phase that the job has ended", phase=phase.number)
            return None
        if phase.number and state.is_held and state.portable:
            self._look_for_copies()
        if warm_up is not None:
            with compiled_graphs_split(self._options.split_compiled_graphs):  # as in a step, which reuses this
                load = partial(source.load_for_trial, micro_batch_size, participant.expected_world_size)
                run_warm_up(warm_up, load, self._training)
        plan = self._describe_plan(arguments)
        self._fingerprint_samples()
        context = self._make_context(micro_batch_size)
        settings = settings_of(self._training.model, self._training.optimizers, self._training.holders)
        self._join(
            JobSpec(
                self._description,
                source.total_steps if phase.is_only else 0,
                self._options.can_resume or bool(state.start),
                state.bootstrap,
                [*plan, *state.samples, *([] if phase.number else settings)],
                None if phase.is_only else phase.number,
                state.goes_further,
            )
        )
        agreement = Agreement([*plan, *state.samples], self._describe_model()) if phase.number else Agreement(plan, {})
        self.engine = self._make_engine(context, agreement, micro_batch_size)
        if state.portable and not final:
            self._copies.note_phase()
        return self.engine

    def _is_behind(self, phase: int) -> bool:
        own, sharding = self._participant.is_behind(phase), self._training.sharding
        return any(sharding.exchange(own)) if sharding and phase else own

    def _describe_plan(self, arguments: Mapping[str, str]) -> list[pb.Trait]:
        """What is not in the job's description: a later phase's arguments, and those that a resume may change."""
        phase = self._state.phase
        plan = {"final": str(phase.final)} | phase.source.describe_plan(
            is_first=not phase.number, is_only=phase.is_only
        )
        plan |= self._training.describe_shards()
        if phase.number:
            plan |= phase.source.describe() | dict(arguments)
        return as_traits({phase.name(name): value for name, value in plan.items()})

    def _describe_model(self) -> dict[str, str]:
        training = self._training
        if not self._state.is_held:
            return {}
        description = training.describe() | training.describe_live()
        for number, group in enumerate(training.hyperparameters()):
            numbers = {key: value for key, value in group.items() if isinstance(value, float)}
            description |= {f"the {key} of parameter group {number}": f"{each:.10g}" for key, each in numbers.items()}
        return {self._state.phase.name(name): value for name, value in description.items()}

    def _fingerprint_samples(self) -> None:
        phase = self._state.phase
        self._state.samples = phase.source.fingerprint(self._warnings) if self._options.check_data else []
        for sample in self._state.samples:
            sample.name = phase.name(sample.name)

    def _look_for_copies(self) -> None:
        if name := self._copies.copied_parameter():
            self._warnings.once(
                "the script has a copy of trained weights that is not in state=",
                "a worker that joins or resumes later would have copied untrained ones: put it in state=",
                parameter=name,
            )

    def _make_context(self, micro_batch_size: int | None) -> StepContext:
        training, options, resources = self._training, self._options, self._resources
        parameters, at_start, wire_dtype = training.parameters, training.trained_at_start, options.gradient_dtype
        reducer: Reducer
        if training.sharding:
            reducer = ShardedReducer(training.sharding, parameters, training.structure.names, at_start, wire_dtype)
        else:
            reducer = BucketedReducer(parameters, at_start, keep_local=options.deterministic, wire_dtype=wire_dtype)
        resources.callback(reducer.close)
        for optimizer in training.optimizers:
            resources.enter_context(optimizer.register_step_pre_hook(self._check_update))
        resources.enter_context(register_optimizer_step_pre_hook(partial(self._note_update, threading.get_ident())))
        return StepContext(
            training.model,
            training.parameters,
            training.structure.names,
            training.scaler,
            reducer,
            self._warnings,
            micro_batches=micro_batch_size is not None,
            deterministic=options.deterministic,
        )

    def _make_engine(self, context: StepContext, agreement: Agreement, micro_batch_size: int | None) -> StepEngine:
        options, state, phase, log = self._options, self._state, self._state.phase, self._log
        config = LoopConfig(
            phase.seed,
            micro_batch_size,
            options.checkpoint_every,
            options.drift_every,
            options.balance and not context.needs_even_shares,
            options.split_compiled_graphs,
        )
        progress = ProgressReporter(
            self._telemetry, log, None if phase.is_only else phase.number, visible=options.progress
        )
        return StepEngine(
            self._participant, context, state, self._leave_handler, progress, agreement, config, log, self.engine
        )

    def _note_update(self, thread: int, optimizer: Optimizer, *_: Any) -> None:
        if self.engine and self.engine.stage and thread == threading.get_ident():  # another may have its own Trainer
            self.engine.advice.on_update(optimizer)

    def _check_update(self, optimizer: Optimizer, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        stage = self.engine.stage if self.engine else None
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
        if stage and (sharding := self._training.sharding) and sharding.is_gathered:
            raise UsageError(
                "a forward pass since the inner loop has put whole copies, with no gradients, in the place of some "
                "parameters: call model.reshard() after it, or move it behind optimizer.step()"
            )
