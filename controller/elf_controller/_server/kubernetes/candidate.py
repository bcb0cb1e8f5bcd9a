"""Contends for the Lease, and begins a term whenever it has it."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from elf_controller._server.kubernetes.api import Api, ApiError, Missing
from elf_controller._server.kubernetes.fence import Fence
from elf_controller._server.kubernetes.lease import Lease
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.pods import OwnPod, is_routable, runs_alone
from elf_controller._server.kubernetes.probe import serve_probe
from elf_controller._server.kubernetes.state_import import import_state
from elf_controller._server.kubernetes.term import Term
from elf_controller._server.settings import Settings
from elf_proto._address import Address
from elf_proto._log import get_logger

_ROUND_SECONDS = 1


class Candidate:
    def __init__(self, settings: Settings, pod: str, account: Path) -> None:
        self._settings, self._state_file = replace(settings, state=None), settings.state
        self._pod, self._api = OwnPod.parse(pod), Api(account)
        self._lease = Lease(self._api, self._pod.controller, pod)
        self._term: Term | None = None
        self._has_begun = False  # after that, an outage of the API server fails no probe
        self._last_said = ""
        self._log = get_logger()

    def run(self, probe: Address) -> None:
        """Until an exception, such as a signal's. It then hands over."""
        with serve_probe(probe, self._is_healthy):
            try:
                while True:
                    self._round()
                    time.sleep(_ROUND_SECONDS)
            finally:
                if self._term:
                    self._term.end()
                with suppress(ApiError):
                    self._lease.release()

    def _round(self) -> None:
        if (term := self._term) and term.is_over:
            self._term = None
            if term.error and not isinstance(term.error, ApiError):
                raise term.error
            self._say(f"not leading: {term.error}")
        try:
            if not self._has_begun:
                self._begin()
            self._contend()
        except ApiError as error:
            self._say(str(error))
            return
        if not self._lease.is_held:
            self._say("standing by", is_trouble=False)
        elif self._term is None:
            self._say("leading", is_trouble=False)
            self._term = Term(self._settings, self._api, self._lease, self._pod)

    def _begin(self) -> None:
        """Nobody may lead beside a controller that runs alone, or before its jobs are imported."""
        if runs_alone(self._api, self._pod.peer):
            self._lease.delete()  # one that a rollback has left
        if self._state_file and self._pod.ordinal == 0 and (file := Path(self._state_file)).exists():
            # Without a Lease the peer waits for this Pod to make one.
            mirror = Mirror(Fence(self._api, self._lease.confirm_absent), self._pod.controller)
            import_state(file, mirror, stop_peer=self._lease.delete)
        self._has_begun = True

    def _contend(self) -> None:
        """It leaves the Lease to a peer that workers can reach, if they cannot reach this one."""
        is_fit = is_routable(self._api, self._pod.name)
        if not (is_fit or (self._lease.is_held and not is_routable(self._api, self._pod.peer))):
            if self._lease.is_held:
                self._lease.release()
            return
        try:
            self._lease.contend()
        except Missing:
            if self._pod.ordinal == 0 or not self._state_file:
                self._lease.create()
                self._lease.contend()

    def _is_healthy(self) -> bool:
        term = self._term
        return self._has_begun and not (term and term.is_stalled)

    def _say(self, news: str, *, is_trouble: bool = True) -> None:
        if news != self._last_said:
            self._last_said = news
            (self._log.warning if is_trouble else self._log.info)(news)
