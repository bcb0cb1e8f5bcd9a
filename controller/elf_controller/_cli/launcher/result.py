"""Whether a finished job has its result, which the script writes after the controller has seen the finish."""

from collections.abc import Callable, Iterable

from elf_controller._cli.launcher.processes import Exit
from elf_proto import elf_pb2 as pb


class Result:
    """Keeps the exits other than 0 that may have come after the finish."""

    def __init__(self, job_at_start: pb.JobInfo) -> None:
        self.finish: pb.JobInfo | None = None  # kept, since another launcher's controller may end before we do
        self._earlier_finish = job_at_start.generation if job_at_start.state == "finished" else None
        self._exits: list[Exit] = []
        self._raised: dict[str, Exit] = {}  # at any time, by worker

    @property
    def needs_news(self) -> bool:
        return bool(self._exits) and not self.finish

    def note_exit(self, ended: Exit) -> None:
        if ended.code:
            self._exits.append(ended)
        if ended.raised:
            self._raised |= dict.fromkeys(ended.names, ended)

    def note_job(self, job: pb.JobInfo) -> None:
        """Forgets the exits that came before the finish. A restarted worker may lead under the same name."""
        self.finish = job if job.state == "finished" and job.generation != self._earlier_finish else None
        if job.state == "recovering":  # perhaps towards the finish, and unaware that its leader-to-be is dead
            live = {worker.name for worker in job.workers if worker.state != "silent"}
            self._exits = [ended for ended in self._exits if ended.names & live]
        elif not self.finish:
            self._exits.clear()

    def note_no_job(self) -> None:
        """It has not begun, unless it was seen to finish and has been forgotten since."""
        if not self.finish:
            self._exits.clear()

    def problem(self, job: pb.JobInfo, events: Callable[[], Iterable[pb.Event]]) -> str | None:
        """The leader must exit with 0. Another member may be stopped or killed, but an error of its own counts."""
        for ended in self._exits:
            if any(worker.state == "leader" and worker.name in ended.names for worker in job.workers):
                return f"the job finished, but its result may be missing, since the leader failed: {ended}"
        # One that told no name has never made a worker: the script itself is broken.
        members = {worker.name for worker in job.workers}
        for ended in self._exits:
            if ended.raised and (ended.names & members or not ended.names):
                return f"the job finished, but then {ended}"
        return self._error_in_last_step(job, events() if self._raised else ())

    def _error_in_last_step(self, job: pb.JobInfo, events: Iterable[pb.Event]) -> str | None:
        """Under `if step.is_last and trainer.is_leader`, say. The next leader was already past that line."""
        culprit = None
        for event in events:
            if event.kind in ("start", "resume"):  # the step is done again
                culprit = None
            elif (event.kind, event.cause, event.step) == ("failure", "exception", job.step):
                culprit = self._raised.get(event.worker, culprit)
        return culprit and f"the job finished, but its result may be missing, since after the last step {culprit}"
