"""How far one step has got."""

from enum import Enum, auto

from elf._data.source import GlobalBatch
from elf._sync.metrics import StepMetrics
from elf_proto._errors import UsageError


class Stage(Enum):
    NEW = auto()
    RUNNING = auto()  # in the inner loop
    COMMITTED = auto()


class StepRecord:
    """The engine moves it on, and the user's `Step` shows it."""

    def __init__(self, batch: GlobalBatch) -> None:
        self.batch = batch
        self.stage = Stage.NEW
        self.metrics: StepMetrics | None = None

    def start(self) -> None:
        if self.stage is not Stage.NEW:
            raise UsageError("a step's inner loop runs once: do all of the work on a part in one `for part in step:`")
        self.stage = Stage.RUNNING

    def move_to(self, batch: GlobalBatch) -> None:
        self.batch = batch

    def commit(self, metrics: StepMetrics) -> None:
        self.stage, self.metrics = Stage.COMMITTED, metrics

    def require_committed(self) -> None:
        if self.stage is not Stage.COMMITTED:
            what = "skipped" if self.stage is Stage.NEW else "broken out of"
            raise UsageError(
                f"the inner loop of step {self.batch.step} was {what}: run `for part in step:` to its end in every "
                "step. To pass over a part use `continue`, and to stop, `break` after the inner loop"
            )
