"""One spell as the leader: it serves the jobs until it is ended, a write fails or the Lease runs out."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from elf_controller._server.kubernetes.api import Api, ApiError
from elf_controller._server.kubernetes.fence import Fence, Superseded
from elf_controller._server.kubernetes.lease import Lease
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.mirrored_storage import MirroredStorage
from elf_controller._server.kubernetes.pods import OwnPod, free_lost_pods, has_leader_label, route_service
from elf_controller._server.manager import Takeover
from elf_controller._server.server import Server
from elf_controller._server.settings import Settings
from elf_proto._client import NOTICE_SECONDS
from elf_proto._log import get_logger

_CHORE_SECONDS = 5
_REROUTE_SECONDS = 1
_CATCH_UP_SECONDS = 30  # each rewrites every running job, and etcd keeps all versions for minutes
_POLL_SECONDS = 0.1
_STALL_SECONDS = 30
_END_SECONDS = 20


class Term:
    """It has a thread of its own, so that nothing it waits for delays a renewal of the Lease."""

    def __init__(self, settings: Settings, api: Api, lease: Lease, pod: OwnPod) -> None:
        self.error: Exception | None = None
        self._settings, self._api, self._lease, self._pod = settings, api, lease, pod
        self._fence, self._turn = Fence(api, lease.confirm), lease.turn
        self._loop_seen = math.inf
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="elf-term", daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._loop_seen > _STALL_SECONDS

    def end(self) -> None:
        self._ending.set()
        self._thread.join(_END_SECONDS)

    def _run(self) -> None:
        try:
            storage = MirroredStorage(Mirror(self._fence, self._pod.controller))
            with closing(Server(self._settings, Takeover(storage, self._check, NOTICE_SECONDS))) as server:
                self._check()
                self._become_reachable()
                server.log_addresses()
                self._attend(server, storage)
            if error := server.error():
                raise error
            with suppress(ApiError):
                storage.catch_up()
        except Exception as error:
            self.error = error

    def _become_reachable(self) -> None:
        """Or the term must end: it would take all workers for lost."""
        try:
            route_service(self._fence, self._pod)
        except ApiError as error:
            if isinstance(error, Superseded) or not has_leader_label(self._api, self._pod.name):
                raise

    def _attend(self, server: Server, storage: MirroredStorage) -> None:
        chores = [
            _Chore(partial(route_service, self._fence, self._pod), _CHORE_SECONDS, _REROUTE_SECONDS),
            _Chore(partial(free_lost_pods, self._api, self._pod), _CHORE_SECONDS, _CHORE_SECONDS),
            _Chore(storage.catch_up, _CATCH_UP_SECONDS, _CATCH_UP_SECONDS, due=time.monotonic() + _CATCH_UP_SECONDS),
        ]
        while not (self._ending.is_set() or server.error()):
            for chore in chores:
                if self._leads:
                    chore.run_if_due()
            self._ending.wait(_POLL_SECONDS)

    @property
    def _leads(self) -> bool:
        return self._lease.is_held and self._lease.turn == self._turn

    def _check(self) -> None:
        self._loop_seen = time.monotonic()
        if not self._leads:
            raise Superseded("the Lease has run out, or another controller has had it")


@dataclass
class _Chore:
    """The jobs are served even while one fails."""

    work: Callable[[], None]
    seconds: float  # until the next time
    retry_seconds: float
    due: float = -math.inf

    def run_if_due(self) -> None:
        if time.monotonic() < self.due:
            return
        try:
            self.work()
            self.due = time.monotonic() + self.seconds
        except Superseded:
            raise
        except ApiError as error:
            get_logger().warning(f"{error}; trying again later")
            self.due = time.monotonic() + self.retry_seconds
