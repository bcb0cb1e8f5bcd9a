"""A ConfigMap for each job, which one term of office at a time can write.

A term begins by putting its mark on every one. That changes their versions, and each write names the version that it
replaces, so no earlier term can write or delete them any more. An earlier term can still create one, for a job that
this term has not stored. This term's own creation then fails, so it must begin again to decide for that job.
"""

import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from elf_controller._server.kubernetes.api import Conflict, Missing, Object, Unavailable
from elf_controller._server.kubernetes.fence import Fence, Superseded

T = TypeVar("T")

_OWNER_LABEL = "elf-state-of"
_PATIENCE_SECONDS = 5
_RETRY_SECONDS = 0.2
_CLAIMING_THREADS = 8


class Mirror:
    """One term's access. Calls for one job must not overlap."""

    def __init__(self, fence: Fence, controller: str) -> None:
        self._fence, self._api, self._controller = fence, fence.api, controller
        self._versions: dict[str, str] = {}  # by the object's name

    def name(self, job: str) -> str:
        return f"{self._controller}-job-{hashlib.sha256(job.encode()).hexdigest()[:20]}"

    def claim_all(self) -> list[Object]:
        """Returns them as they were when they became this term's."""
        selector = f"{_OWNER_LABEL}={self._controller}"
        found = _retrying(lambda: list(self._api.metadata("configmaps", labelSelector=selector)))
        _retrying(self._fence.confirm)
        with ThreadPoolExecutor(_CLAIMING_THREADS) as threads:
            return list(filter(None, threads.map(self._claim, found)))

    def disown(self, name: str) -> None:
        self._versions.pop(name)

    def try_creating(self, job: str) -> None:
        """Raises what creating it would, if this term has yet to."""
        if (name := self.name(job)) not in self._versions:
            self._api.create("configmaps?dryRun=All", {"metadata": self._metadata(name)})

    def write(self, job: str, content: Object) -> None:
        name = self.name(job)

        def attempt() -> None:
            if version := self._versions.get(name):
                stored = self._api.patch(f"configmaps/{name}", content | {"metadata": {"resourceVersion": version}})
            else:
                stored = self._api.create("configmaps", content | {"metadata": self._metadata(name)})
            self._versions[name] = stored["metadata"]["resourceVersion"]

        self._persist(job, attempt)

    def delete(self, job: str) -> None:
        if (name := self.name(job)) in self._versions:
            self._persist(job, lambda: self._api.delete(f"configmaps/{name}", resourceVersion=self._versions[name]))
            del self._versions[name]

    def _metadata(self, name: str) -> Object:
        return {"name": name, "labels": {_OWNER_LABEL: self._controller}, "annotations": self._fence.annotations}

    def _claim(self, listed: Object) -> Object | None:
        name = listed["name"]
        try:
            stored = _retrying(lambda: self._fence.claim(f"configmaps/{name}", listed["resourceVersion"]))
        except Missing:
            return None
        self._versions[name] = stored["metadata"]["resourceVersion"]
        return stored

    def _persist(self, job: str, attempt: Callable[[], None]) -> None:
        def at_the_right_version() -> None:
            try:
                attempt()
            except Conflict:
                self._find_version(job)
                attempt()

        try:
            _retrying(at_the_right_version)
        except Missing:
            raise Superseded(f"the ConfigMap of the job {job!r} has been deleted") from None

    def _find_version(self, job: str) -> None:
        """A conflict may come from an attempt of ours whose answer was lost, or from a tool that annotates objects."""
        metadata = self._api.get(f"configmaps/{self.name(job)}")["metadata"]
        if not self._fence.has_marked(metadata):
            raise Superseded(f"another controller has stored the job {job!r}")
        self._versions[metadata["name"]] = metadata["resourceVersion"]


def _retrying(call: Callable[[], T]) -> T:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return call()
        except (Unavailable, Conflict):
            if time.monotonic() >= deadline:
                raise
            time.sleep(_RETRY_SECONDS)
