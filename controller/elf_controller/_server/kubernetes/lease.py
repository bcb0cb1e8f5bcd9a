"""The Lease object, read and written as the election says."""

import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

from elf_controller._server.kubernetes.api import Api, Missing, Object
from elf_controller._server.kubernetes.election import LEASE_SECONDS, Election
from elf_controller._server.kubernetes.fence import Superseded


class Lease:
    def __init__(self, api: Api, name: str, pod: str) -> None:
        self._api, self._name, self._path = api, name, f"leases/{name}"
        # A Pod that was deleted by force may still run beside the next one of its name.
        self._election = Election(f"{pod}_{uuid.uuid4().hex[:8]}")

    @property
    def is_held(self) -> bool:
        """Any thread may ask."""
        return self._election.leads(time.monotonic())

    @property
    def turn(self) -> int:
        return self._election.turn

    def confirm(self) -> None:
        """Unlike `is_held`, it trusts no clock. Any thread may call it."""
        with suppress(Missing):
            if self._read()[0] == self._election.identity:
                return
        raise Superseded("this controller no longer has the Lease")

    def confirm_absent(self) -> None:
        """That is, that nobody can lead."""
        with suppress(Missing):
            self._read()
            raise Superseded("the Lease has been made again")

    def create(self) -> None:
        self._api.create("leases", {"metadata": {"name": self._name}})

    def delete(self) -> None:
        """A request that arrives late spares the next one."""
        with suppress(Missing):
            self._api.delete(self._path, uid=self._api.get(self._path)["metadata"]["uid"])

    def contend(self) -> None:
        """Renews it, or takes it if it is free. Raises `Missing` if it has yet to be created."""
        try:
            holder, version = self._read()
        except Missing:
            self._election.resign()
            raise
        if self._election.on_read(holder, version, now := time.monotonic()):
            spec = {"holderIdentity": self._election.identity, "leaseDurationSeconds": LEASE_SECONDS}
            self._write(version, spec | {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")})
            self._election.on_written(now)

    def release(self) -> None:
        """Lets the other candidate take it at once."""
        self._election.resign()
        holder, version = self._read()
        if holder == self._election.identity:
            self._write(version, {"holderIdentity": None})

    def _read(self) -> tuple[str, str]:
        lease = self._api.get(self._path)
        return lease["spec"].get("holderIdentity", ""), lease["metadata"]["resourceVersion"]

    def _write(self, version: str, spec: Object) -> None:
        self._api.patch(self._path, {"metadata": {"resourceVersion": version}, "spec": spec})
