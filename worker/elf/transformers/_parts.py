"""`training_step` on this member's parts. Each gives a mean over its own tokens or samples, and elf weighs them."""

import itertools
import warnings
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch.optim import Optimizer

import elf
from elf._frameworks.batching import Batching
from elf._frameworks.effects import RateCheck, TotalsCheck
from elf._frameworks.graphs import inputs_of, kind_of
from elf._frameworks.losses import reduction_of
from elf._frameworks.member import replaced
from elf._frameworks.weights import PartWeights
from elf.transformers import _subclass

_PASSING_ON = {"__get__", "to", "dim", "size", "is_floating_point", "detach", "clone", "contiguous"}


class Parts:
    def __init__(self, trainer: Any, batching: Batching, part_size: int, optimizer: Optimizer) -> None:
        self._trainer, self._batching, self._weights = trainer, batching, PartWeights(batching, part_size)
        self._rates, self._totals = RateCheck(optimizer), TotalsCheck(trainer, _subclass.stock_attributes())
        self._uses_count: bool | None = None  # the first part shows

    def compute(self, step: elf.Step, model: Any, part: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        with trainer.accelerator.in_part():
            (inputs,), count = trainer.get_batch_samples(iter([part]), 1, trainer.args.device)
            with replaced(state, num_input_tokens_seen=0):
                trainer._track_num_input_tokens(inputs)
                step.add(tokens=state.num_input_tokens_seen, flos=float(trainer.floating_point_ops(inputs)))
        tokens, uses, passes = None if count is None else float(count), list[str](), itertools.count()
        is_watched = self._uses_count is None and torch.is_tensor(count)

        def backward(loss: torch.Tensor, **options: Any) -> None:
            if next(passes):
                raise elf.UsageError(
                    "training_step runs a second backward pass, but the first one's gradients are not in .grad until "
                    "the step is summed: add the losses up, or use elf.Trainer with torch.autograd.grad"
                )
            self._uses_count = bool(uses) if is_watched else self._uses_count
            if uses and self._batching.accumulation > 1 and reduction_of(loss.grad_fn, 0).has_penalty:
                warnings.warn(
                    "a penalty beside a loss that uses num_items_in_batch counts once a step, where the stock Trainer "
                    "adds it for each accumulated batch: for both alike, divide it by the accumulation",
                    stacklevel=1,
                )
            factor, weight = self._weigh(step, loss, tokens)
            step.backward(loss if factor == 1 else loss * factor, weight, **options)

        trainer.current_gradient_accumulation_steps = 1
        with (
            trainer.accelerator.in_part(backward),
            replaced(trainer.args, gradient_accumulation_steps=1),
            self._totals.around_part(),
            _subclass.effects_set_aside(trainer) as effects,
            torch.compiler.set_stance("force_eager") if is_watched else nullcontext(),
        ):
            trainer.training_step(model, inputs, _watched(count, uses) if is_watched else count)
        self._rates.after_part(step.index * self._batching.accumulation + step.offset // self._batching.batch_size)
        if effects:
            step.add(effects=effects)

    def _weigh(self, step: elf.Step, loss: torch.Tensor, tokens: float | None) -> tuple[float, float]:
        """A factor for the loss, and the part's weight."""
        trainer, node = self._trainer, cast(Any, loss.grad_fn)
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = trainer.compute_loss_func is not None or (
                trainer.model_accepts_loss_kwargs and tokens is not None
            )
        if is_scaled and tokens is not None and self._uses_count is not False:
            return 1, tokens
        # The Trainer has multiplied it by the processes, or divided it by the accumulation. Both are 1 here.
        if kind_of(node) == ("Mul" if is_scaled else "Div") and _is_one(node._saved_other):
            node = inputs_of(node)[0]
        factor, weight = self._weights.weigh(step, node)
        if is_scaled and self._batching.accumulation > 1:
            warnings.warn(
                "the loss ignores num_items_in_batch, so, as in the stock Trainer, gradient accumulation adds the "
                "batches' losses up: for their mean, set trainer.model_accepts_loss_kwargs = False. Dividing by the "
                "accumulation does not work here, since compute_loss sees that as 1",
                stacklevel=1,
            )
            factor *= self._batching.batches_in(step.batch_size)
        return factor, weight


def _is_one(factor: Any) -> bool:
    return factor is not None and torch.as_tensor(factor).is_cpu and bool(factor == 1)


def _watched(count: torch.Tensor, uses: list[str]) -> torch.Tensor:
    """Many models take `num_items_in_batch` among their keywords, and never look at it."""

    class Count(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function.__name__ in _PASSING_ON:
                return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
            uses.append(function.__name__)
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

    return count.as_subclass(Count)
