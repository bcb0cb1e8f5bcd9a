"""Which of a job's workers are live, and for how long the others have been silent."""

from collections import OrderedDict
from dataclasses import dataclass

# With no holder to be heard, the controller may be the one that is cut off. This is how long it allows for that.
GRACE_LEASES = 30


@dataclass(frozen=True)
class Silence:
    since: float
    disconnected: bool  # as opposed to connected and saying nothing


class Leases:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.silent: dict[str, Silence] = {}
        self._renewed: OrderedDict[str, float] = OrderedDict()  # longest ago first

    def renew(self, worker: str, now: float) -> None:
        self.silent.pop(worker, None)
        self._renewed[worker] = now
        self._renewed.move_to_end(worker)

    def renew_connected(self, now: float) -> None:
        """Gives a new lease to the silent workers whose connections are still open."""
        for worker in [worker for worker, silence in self.silent.items() if not silence.disconnected]:
            self.renew(worker, now)

    def renew_live(self, now: float) -> None:
        self._renewed = OrderedDict.fromkeys(self._renewed, now)

    def expired(self, now: float) -> list[str]:
        workers = []
        for worker, renewed in self._renewed.items():
            if now - renewed < self.seconds:
                break
            workers.append(worker)
        return workers

    def mark_silent(self, worker: str, now: float, *, disconnected: bool) -> None:
        self._renewed.pop(worker, None)
        self.silent[worker] = Silence(now, disconnected)

    def forget(self, worker: str) -> None:
        self._renewed.pop(worker, None)
        self.silent.pop(worker, None)

    def why_silent(self, worker: str) -> tuple[str, str]:
        """An event's cause and reason."""
        if self.silent[worker].disconnected:
            return "disconnected", "its connection was lost"
        return "lease_expired", f"it was silent for {self.seconds:g} s"

    def grace_is_over(self, now: float) -> bool:
        """Whether every silent worker has had its time to come back."""
        return all(
            now - silence.since >= self.seconds * (1 if silence.disconnected else GRACE_LEASES)
            for silence in self.silent.values()
        )
