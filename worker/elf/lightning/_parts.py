"""`training_step` on this member's parts. What a part leaves behind counts only once its step is committed."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.trainer import call

import elf
from elf._frameworks.batching import samples_in_part
from elf._frameworks.effects import RateCheck, TotalsCheck, append, appends_taken_back
from elf._frameworks.member import replaced
from elf._frameworks.weights import PartWeights
from elf.lightning._data import SharedLoader
from elf.lightning._metrics import Metrics
from elf.lightning._results import Results

WEIGHT = "loss_weight"  # in what `training_step` returns


def stock_attributes() -> set[str]:
    own = {name for name in vars(LightningModule()) if name.startswith("_")}
    return own | {"_hparams", "_hparams_initial", "_hparams_name"}


class Parts:
    def __init__(self, trainer: Any, loader: SharedLoader) -> None:
        self._trainer, self._module, self._loader = trainer, trainer.lightning_module, loader
        self.metrics = Metrics(self._module)
        self.results = Results(trainer, self.metrics)
        self._rates, self._totals = RateCheck(trainer.optimizers[0]), TotalsCheck(self._module, stock_attributes())
        self._weights = PartWeights(loader.batching, loader.loading.part_size)
        self.newest: Any = None  # the part that hooks are shown
        self._extras: dict[str, Any] = {}  # what `training_step` has returned for that, beside its loss

    def compute(self, step: elf.Step, part: Any, first_batch: int) -> None:
        trainer, batching, part_size = self._trainer, self._loader.batching, self._loader.loading.part_size
        number, size = step.offset // batching.batch_size, samples_in_part(step, part_size)
        with (
            self._totals.around_part(),
            self.metrics.set_aside() as metrics,
            self.results.recorded(size) as calls,
            appends_taken_back(self._module) as appended,
            replaced(trainer, should_stop=trainer.should_stop),
        ):
            part = self._module._on_before_batch_transfer(trainer.precision_plugin.convert_input(part))
            self.newest = call._call_strategy_hook(trainer, "batch_to_device", part, dataloader_idx=0)
            arguments = trainer.fit_loop.epoch_loop._build_kwargs({}, self.newest, first_batch + number)
            output = call._call_strategy_hook(trainer, "training_step", *arguments.values())
            record: dict[str, Any] = {"batch": number, "stop": bool(trainer.should_stop)}
        self._rates.after_part(step.index * batching.accumulation + number)
        result = ClosureResult.from_training_step_output(output)
        record["loss"], record["size"], self._extras = None, size, result.extra
        if result.closure_loss is not None:
            loss = output["loss"] if isinstance(output, Mapping) else output
            factor, weight = (
                (1, result.extra[WEIGHT]) if WEIGHT in result.extra else self._weights.weigh(step, loss.grad_fn)
            )
            step.backward(loss := loss if factor == 1 else loss * factor, weight)
            record |= {"loss": loss.detach(), "weight": weight}
        step.add(parts=[record | {"calls": calls, "metrics": metrics, "appended": appended}])

    def apply(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Those of one batch. Returns its outputs, as hooks get them."""
        device = self._module.device
        self.metrics.add([record["metrics"] for record in records])
        self.results.log(records)
        for record in records:
            append(self._module, record["appended"], device)
            self._trainer.should_stop |= record["stop"]
        losses = [(float(each["weight"]), each["loss"]) for each in records if each["loss"] is not None]
        if not (total := sum(weight for weight, _ in losses)):
            return {}
        mean: Any = sum(loss * (weight / total) for weight, loss in losses if weight)
        return {"loss": (mean / self._loader.batching.accumulation).to(device), **self._extras}
