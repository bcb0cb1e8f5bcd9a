"""Starts workers, decides which to restart, and says how the job ended."""

import math
import os
import shlex
import signal
import sys
import time
import uuid
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from elf_controller._cli.client import AdminClient, NotFound, Unreachable, checked_name
from elf_controller._cli.display import show_error
from elf_controller._cli.launcher import host, stops
from elf_controller._cli.launcher.output import Output
from elf_controller._cli.launcher.processes import LEFT, Exit, Processes
from elf_controller._cli.launcher.replica import ALONE, Replica
from elf_controller._cli.launcher.result import Result
from elf_controller._server.server import Server
from elf_controller._server.settings import Settings
from elf_proto import elf_pb2 as pb
from elf_proto._address import DEFAULT_CONTROLLER, Address
from elf_proto._client import token
from elf_proto._errors import ControllerError, ElfError, UsageError
from elf_proto._log import get_logger

DEFAULT_CONTROLLER_WAIT = 15  # for a named controller that is starting at the same time
_POLL_SECONDS = 0.1
_CHECK_SECONDS = 0.5
_STAND_IN_SECONDS = 30  # for a worker from elsewhere to take the place of an initial one that is gone


@dataclass(frozen=True)
class LaunchConfig:
    program: list[str]  # a script, or "-m" and a module
    args: list[str]
    job: str
    workers: int | None
    initial_workers: int | None
    max_restarts: int
    grace: float
    replica_size: int | None = None
    job_failed_code: int = 1
    controller_wait: float = DEFAULT_CONTROLLER_WAIT

    def __post_init__(self) -> None:
        checked_name("job's name", self.job)
        if self.workers and self.workers % (self.replica_size or 1):
            raise UsageError(f"-n counts processes, so it must be a multiple of --replica-size, {self.replica_size}")
        if len(self.program) == 1 and not os.path.exists(self.program[0]):
            raise UsageError(f"there is no script {self.program[0]!r}")


def start_own_controller(listen: str | None, **options: Any) -> Server:
    """Prefers the default address, where the other commands look."""
    if os.environ.get("ELF_TLS_CA"):
        raise UsageError("ELF_TLS_CA is set, but only `elf controller` serves TLS: name one with --controller")
    if listen is None:
        with suppress(ControllerError):
            return Server(Settings.parse(DEFAULT_CONTROLLER, **options))
    return Server(Settings.parse("127.0.0.1:0" if listen is None else listen, **options))


def launch(config: LaunchConfig, controller: Server | str) -> int:
    """Runs the workers to their end, and returns the exit code. `controller` is our own, or another's address."""
    with ExitStack() as stack:
        output = stack.enter_context(Output())
        if isinstance(controller, Server):
            stack.callback(controller.close)  # while its log lines cannot block, and before we wait for a reader
            own, address = controller, host.advertised_address(Address.parse(controller.address))
            controller.log_addresses()
        else:
            own, address = None, Address.parse(controller)
        client = stack.enter_context(closing(AdminClient(str(address))))
        processes = stack.enter_context(closing(Processes(config.grace, output, interactive=config.workers == 1)))
        launcher = stack.enter_context(closing(_Launcher(config, address, own, client, processes, output)))
        try:
            return launcher.run()
        except (ElfError, OSError) as error:
            launcher.report(str(error))  # here, since outside `output` it could block for ever
            return 1


class _Launcher:
    def __init__(
        self,
        config: LaunchConfig,
        address: Address,
        own: Server | None,
        client: AdminClient,
        processes: Processes,
        output: Output,
    ) -> None:
        self._config, self._address, self._own = config, address, own
        self._client, self._processes, self._output = client, processes, output
        self._log = get_logger()
        self._job_at_start = self._await_controller()
        size = config.replica_size or 1
        self._placement = host.Placement(config.workers, address, config.job, self._job_at_start.workers, size)
        self._network = host.nccl_network(address)
        self._count = len(self._placement.ranks)
        self._replicas = [Replica(self._placement.ranks[first : first + size]) for first in range(0, self._count, size)]
        self._initial_workers = config.initial_workers or self._count
        self._gone: list[Exit] = []  # the workers that have ended for good
        self._result = Result(self._job_at_start)
        self._started = False  # whether the job has been seen past its wait for the initial workers
        self._stopped_by: int | None = None  # the exit code that stands for a signal
        self._error: ElfError | None = None
        self._kill_at = self._give_up_at = math.inf

    def run(self) -> int:
        self._log_join_command()
        self._catch_signals()
        for replica in self._replicas:
            self._start(replica, self._initial_workers)
        next_check = 0.0
        while self._processes:
            for ended in self._processes.poll(_POLL_SECONDS):
                self._on_exit(ended)
            self._kill_leftovers()
            if time.monotonic() >= self._kill_at:
                self._log.warning(f"killing the workers that have not left within {self._config.grace:g} s")
                self._processes.signal(signal.SIGKILL)
                self._kill_at = math.inf
            elif time.monotonic() >= next_check and not self._stopping:
                self._check_health()
                next_check = time.monotonic() + _CHECK_SECONDS
        if self._own:
            self._serve_added_workers()
        return self._exit_code()

    def report(self, error: str) -> None:
        show_error(error)
        if self._own:
            self._own.show_run_error(error)

    def close(self) -> None:
        self._placement.seats.close()

    # Starting

    def _await_controller(self) -> pb.JobInfo:
        deadline = time.monotonic() + self._config.controller_wait
        while True:
            try:
                return self._client.jobs(self._config.job)[0]
            except NotFound:
                return pb.JobInfo()
            except Unreachable:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(_POLL_SECONDS)

    def _log_join_command(self) -> None:
        config = self._config
        what, size = (
            ("replica", ["--replica-size", str(config.replica_size)]) if config.replica_size else ("worker", [])
        )
        command = ["elf", "run", "-n", str(config.replica_size or 1), *size]
        command += ["--controller", str(self._address), "--job", config.job]
        where = "on this host" if self._address.is_loopback else "on any host"
        needs = ", with the same ELF_TOKEN" if token() else ""
        self._log.info(f"to add a {what} {where}{needs}: {shlex.join([*command, *config.program, *config.args])}")

    def _start(self, replica: Replica, initial_workers: int) -> None:
        replica.exits, replica.kill_at = [], math.inf
        variables = replica.process_group_variables() if self._config.replica_size else [{}]
        for rank, own in zip(replica.ranks, variables, strict=True):
            self._start_worker(rank, self._environment(rank, initial_workers) | own)

    def _start_worker(self, rank: int, environment: dict[str, str]) -> None:
        if self._stopping:
            return
        command = [sys.executable, *self._config.program, *self._config.args]
        pid = self._processes.start(rank, command, environment)
        if self._stopping:  # the signal came while this one was starting, too early for it to have any state
            os.kill(pid, signal.SIGTERM)
        self._log.info("worker started", local_rank=rank, pid=pid)

    def _environment(self, rank: int, initial_workers: int) -> dict[str, str]:
        defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(self._placement.threads)} | self._network
        defaults["NCCL_RUNTIME_CONNECT"] = "0"  # as elf would set it, but NCCL reads it once, perhaps before that
        if self._config.replica_size:
            defaults["GLOO_SOCKET_IFNAME"] = "lo"  # for the replica's own group, which is on this host
        elif not os.environ.keys() & ALONE.keys():
            defaults |= ALONE
        ours = {
            "ELF_CONTROLLER": str(self._address),
            "ELF_JOB": self._config.job,
            "ELF_INITIAL_WORKERS": str(initial_workers),
            "LOCAL_RANK": str(rank),
        }
        if (name := os.environ.get("ELF_NAME", "").strip()) and self._count > 1:
            ours["ELF_NAME"] = f"{name}-{rank}"
        if self._placement.seats.shares(rank):
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. That costs this one NVLink.
            ours["NCCL_HOSTID"] = f"{os.environ.get('NCCL_HOSTID') or 'elf'}-{uuid.uuid4().hex}"
        return defaults | dict(os.environ) | ours

    # Stopping

    @property
    def _stopping(self) -> bool:
        return bool(self._stopped_by or self._error)

    def _catch_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_stop_signal)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, self._on_stop_signal)
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: self._processes.signal(number))

    def _on_stop_signal(self, number: int, _frame: object) -> None:
        passed = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
        if not self._stopped_by:
            self._stopped_by = 128 + passed
            self._output.end_by(time.monotonic() + self._config.grace)
        self._stop_workers(passed)

    def _stop_workers(self, number: int) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + self._config.grace)
        self._processes.signal(number)

    def _check_health(self) -> None:
        if self._own and (error := self._own.error()):
            self._error = ControllerError(f"the controller stopped: {error}")
        elif self._lacks_initial_workers or self._result.needs_news:
            self._check_start(self._job())
        if self._error:
            self._stop_workers(signal.SIGTERM)

    @property
    def _lacks_initial_workers(self) -> bool:
        return not self._started and bool(self._gone) and len(self._processes) < self._initial_workers

    def _check_start(self, job: pb.JobInfo) -> None:
        """Gives up on a job that waits for a worker of ours that will never come."""
        # A restarted worker that is still on its way may start the job, since it waits for no one.
        if not (self._lacks_initial_workers and job.state == "waiting" and len(job.workers) >= len(self._processes)):
            return
        culprit = max(self._gone, key=lambda ended: ended.crashed)
        if self._initial_workers > self._count and self._give_up_at == math.inf:
            self._log.warning(f"waiting {_STAND_IN_SECONDS} s for the job to start on other workers, since {culprit}")
            self._give_up_at = time.monotonic() + _STAND_IN_SECONDS
        if self._initial_workers <= self._count or time.monotonic() >= self._give_up_at:
            waits = f"the job waits for {self._initial_workers} workers, but only {len(job.workers)} came"
            self._error = ElfError(f"{waits}; {culprit}")

    # Ending

    def _on_exit(self, ended: Exit) -> None:
        rank, code = ended.rank, ended.code
        log = self._log.bind(local_rank=rank, **({"exit_code": code} if code >= 0 else {"signal": -code}))
        self._result.note_exit(ended)
        replica = next(each for each in self._replicas if rank in each.ranks)
        replica.exits.append(ended)
        crash = "replica crashed" if len(replica.ranks) > 1 else "worker crashed"
        if replica.running or self._stopping or not any(each.crashed for each in replica.exits):
            log.info("worker ended")
        elif (state := self._job().state) in ("finished", "failed"):
            log.warning(f"{crash}; not restarting it, since the job has {state}")
        elif ended.quit_debugger and self._config.workers == 1 and sys.stdin and sys.stdin.isatty():
            log.info("worker ended by its debugger")
        elif replica.restarts >= self._config.max_restarts:
            log.warning(f"{crash}; it has no restarts left")
        else:
            replica.restarts += 1
            log.warning(f"{crash}; restart {replica.restarts} of {self._config.max_restarts}")
            self._start(replica, initial_workers=1)  # the others may have come and gone
            return
        if replica.running and not self._stopping:
            self._end_siblings(replica, ended)
            return
        for each in replica.exits:
            self._placement.seats.release(each.rank)
        self._gone += replica.exits
        replica.exits, replica.ranks = [], replica.running

    def _end_siblings(self, replica: Replica, ended: Exit) -> None:
        """They exit by themselves, unless one is frozen or has not yet made its Trainer."""
        if ended.code and self._job().state != "finished":
            replica.kill_at = min(replica.kill_at, time.monotonic() + self._config.grace)
            for number in (signal.SIGTERM, signal.SIGCONT):
                self._processes.signal(number, replica.running)

    def _kill_leftovers(self) -> None:
        for replica in self._replicas:
            if replica.running and time.monotonic() >= replica.kill_at:
                self._log.warning(f"killing what is left of a replica after {self._config.grace:g} s")
                self._processes.signal(signal.SIGKILL, replica.running)
                replica.kill_at = math.inf

    def _serve_added_workers(self) -> None:
        """Workers that were added from elsewhere still need our controller."""
        since, logged = time.monotonic(), False
        while not self._stopping and _has_live_workers(job := self._job()):
            self._check_start(job)
            if not logged and time.monotonic() - since > 1:
                self._log.info("no worker is left here; the controller goes on for those that were added")
                logged = True
            time.sleep(_CHECK_SECONDS)
        if not self._stopping:
            self._check_health()

    def _exit_code(self) -> int:
        job, codes = self._job(), [ended.code for ended in self._gone]
        # A job that had finished before we came says nothing about a script that crashed on its first line.
        if job.state == "finished" and (self._job_at_start.state != "finished" or 0 in codes):
            if problem := self._result.problem(job, self._events):
                self.report(problem)
                return self._stopped_by or 1
            self._log.info("the job finished", job=job.name, step=job.step)
            return 0
        if self._error:
            raise self._error
        if self._stopped_by:
            return self._stopped_by
        if job.state == "failed":
            show_error(f"the job failed: {job.reason}")
            return self._failed_jobs_code(job)
        if any(ended.crashed for ended in self._gone):
            raise ElfError("workers crashed, and the job did not finish here; their output is above")
        if not job.state and not any(codes):
            raise ElfError(f"the workers have ended, but {job.reason}")
        self._log.warning("the workers have left, and the job has not finished", job=job.name, step=job.step)
        return max(LEFT[code] for code in codes)

    def _failed_jobs_code(self, failed: pb.JobInfo) -> int:
        """A scheduler that hears `job_failed_code` ends every worker, so one that is cut off first gets time."""
        config, events = self._config, self._events()
        if config.job_failed_code == 1 or not stops.is_for_good(events):
            return 1
        if self._own or not stops.holder_may_return(events):
            return config.job_failed_code
        self._log.warning(f"waiting {config.controller_wait:g} s for a lost worker to come back with the job's state")
        deadline = time.monotonic() + config.controller_wait
        while not self._stopped_by and time.monotonic() < deadline:
            if self._has_gone_on(failed):
                self._log.info("the job is no longer stopped: start these workers again")
                return os.EX_TEMPFAIL
            time.sleep(_CHECK_SECONDS)
        return self._stopped_by or (config.job_failed_code if self._job().state == "failed" else 1)

    def _has_gone_on(self, failed: pb.JobInfo) -> bool:
        """It also runs for a moment, at the same step, whenever a new worker looks for a checkpoint."""
        try:
            job = self._client.jobs(failed.name)[0]
        except ControllerError as error:
            return isinstance(error, NotFound)
        return job.state == "finished" or (job.state == "running" and job.step != failed.step)

    def _events(self) -> list[pb.Event]:
        with suppress(ControllerError):  # another launcher's controller may have ended
            return list(self._client.events(self._config.job))
        return []

    def _job(self) -> pb.JobInfo:
        """Without a state, and with the reason, if the controller cannot say."""
        try:
            job = self._client.jobs(self._config.job)[0]
        except ControllerError as error:
            if isinstance(error, NotFound):
                self._result.note_no_job()
            return self._result.finish or pb.JobInfo(name=self._config.job, reason=str(error))
        self._started |= job.state != "waiting"
        self._result.note_job(job)
        return job


def _has_live_workers(job: pb.JobInfo) -> bool:
    return job.state != "finished" and any(worker.state != "silent" for worker in job.workers)
