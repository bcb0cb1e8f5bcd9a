"""Which of a job's workers are live, and for how long the others have been silent."""

from collections import OrderedDict
from dataclasses import dataclass

# With no holder to be heard, the controller may be the one that is cut off. This is how long it allows for that.
PATIENCE_LEASES = 30


@dataclass(frozen=True)
class Silence:
    since: float
    disconnected: bool  # as opposed to connected and saying nothing


class Leases:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.silent: dict[str, Silence] = {}
        self._heard: OrderedDict[str, float] = OrderedDict()  # longest unheard first

    def renew(self, worker: str, now: float) -> None:
        self.silent.pop(worker, None)
        self._heard[worker] = now
        self._heard.move_to_end(worker)

    def renew_connected(self, now: float) -> None:
        """Gives a new lease to the silent workers whose connections are still open."""
        for worker in [worker for worker, silence in self.silent.items() if not silence.disconnected]:
            self.renew(worker, now)

    def renew_live(self, now: float) -> None:
        self._heard = OrderedDict.fromkeys(self._heard, now)

    def expired(self, now: float) -> list[str]:
        workers = []
        for worker, heard in self._heard.items():
            if now - heard < self.seconds:
                break
            workers.append(worker)
        return workers

    def silence(self, worker: str, now: float, *, disconnected: bool) -> None:
        self._heard.pop(worker, None)
        self.silent[worker] = Silence(now, disconnected)

    def forget(self, worker: str) -> None:
        self._heard.pop(worker, None)
        self.silent.pop(worker, None)

    def why_silent(self, worker: str) -> tuple[str, str]:
        """An event's cause and reason."""
        if self.silent[worker].disconnected:
            return "disconnected", "its connection was lost"
        return "lease_expired", f"it was silent for {self.seconds:g} s"

    def hopeless(self, now: float) -> bool:
        """Whether every silent worker has had its time to come back."""
        return all(
            now - silence.since >= self.seconds * (1 if silence.disconnected else PATIENCE_LEASES)
            for silence in self.silent.values()
        )
