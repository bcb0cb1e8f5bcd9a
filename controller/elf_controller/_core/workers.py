"""What the controller keeps in memory about one worker."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from elf_controller._core.bounds import bounded
from elf_controller._core.outbox import Outbox
from elf_proto import elf_pb2 as pb

_ALERTS = ("no_majority", "not_finite", "checkpoint", "learning_rate")


@dataclass
class WorkerState:
    """A worker that has said hello since the controller started."""

    hello: pb.Hello
    status: pb.Status = field(default_factory=pb.Status)
    alerts_heard: int = 0

    def __post_init__(self) -> None:
        self.hello = bounded(self.hello)  # without the description, which can be large; the job keeps its own

    def enter_phase(self, hello: pb.Hello) -> None:
        """Takes a later hello. In place, since the wait list has the same object."""
        own = self.hello
        own.phase, own.held_step, own.can_resume = hello.phase, min(hello.held_step, own.held_step), hello.can_resume
        own.between_phases = hello.between_phases
        del own.traits[:]
        own.traits.extend(bounded(hello).traits)

    def hear_alerts(self, alerts: Iterable[pb.Alert], outbox: Outbox) -> None:
        """Makes events of the new ones. One whose acknowledgement a restart has lost is heard twice."""
        for alert in alerts:
            if alert.number > self.alerts_heard:
                self.alerts_heard = alert.number
                outbox.event("error", alert.cause if alert.cause in _ALERTS else "other", alert.reason, self.hello)
                outbox.notify([self.hello.worker])
