"""One spell as the leader: it serves the jobs until it is ended, a write fails or the Lease runs out."""

import threading
import time
from contextlib import closing, suppress
from functools import partial

from elf_controller._server.kubernetes.api import Api, ApiError
from elf_controller._server.kubernetes.lease import Lease
from elf_controller._server.kubernetes.mirror import Mirror, Superseded
from elf_controller._server.kubernetes.mirrored_storage import MirroredStorage
from elf_controller._server.kubernetes.pods import OwnPod, free_lost_pods, route_service
from elf_controller._server.manager import Takeover
from elf_controller._server.server import Server
from elf_controller._server.settings import Settings
from elf_proto._client import NOTICE_SECONDS
from elf_proto._log import get_logger

_CHORE_SECONDS = 5
_POLL_SECONDS = 0.1
_STALL_SECONDS = 30
_END_SECONDS = 20


class Term:
    """It has a thread of its own, so that nothing it waits for delays a renewal of the Lease."""

    def __init__(self, settings: Settings, api: Api, lease: Lease, pod: OwnPod) -> None:
        self.has_served = False
        self.error: Exception | None = None
        self._settings, self._api, self._lease, self._pod = settings, api, lease, pod
        self._loop_seen = time.monotonic()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="elf-term", daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    @property
    def is_stalled(self) -> bool:
        return self.has_served and time.monotonic() - self._loop_seen > _STALL_SECONDS

    def end(self) -> None:
        self._ending.set()
        self._thread.join(_END_SECONDS)

    def _run(self) -> None:
        try:
            storage = MirroredStorage(Mirror(self._api, self._pod.controller))
            with closing(Server(self._settings, Takeover(storage, self._check, NOTICE_SECONDS))) as server:
                self._check()
                route_service(self._api, self._pod)
                server.log_addresses()
                self.has_served = True
                self._attend(server, storage)
            if error := server.error():
                raise error
            with suppress(ApiError):
                storage.catch_up()
        except Exception as error:
            self.error = error

    def _attend(self, server: Server, storage: MirroredStorage) -> None:
        due = 0.0
        while not (self._ending.wait(_POLL_SECONDS) or server.error()):
            if time.monotonic() >= due and self._lease.is_held:
                self._do_chores(storage)
                due = time.monotonic() + _CHORE_SECONDS

    def _do_chores(self, storage: MirroredStorage) -> None:
        # The Service is routed again and again, since a request of the last leader's may come late.
        on_pods = [partial(chore, self._api, self._pod) for chore in (route_service, free_lost_pods)]
        for chore in (partial(storage.catch_up), *on_pods):
            try:
                chore()
            except Superseded:
                raise
            except ApiError as error:
                get_logger().warning(f"{error}; trying again later")

    def _check(self) -> None:
        self._loop_seen = time.monotonic()
        if not self._lease.is_held:
            raise Superseded("the Lease has run out, or another controller has it")
