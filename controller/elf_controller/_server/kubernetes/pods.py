"""What the leader does to Pods: points the Service at its own, and frees those that a lost node holds on to."""

import time
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self

from elf_controller._server.kubernetes.api import Api, Conflict, Missing, Object
from elf_proto._errors import UsageError
from elf_proto._log import get_logger

_LEADER_LABEL = "elf-leader"
_WORKER_LABEL = "elf-controller"
_REPORT_SECONDS = 5  # for a live kubelet to say that it has killed a Pod


class OwnPod(NamedTuple):
    controller: str  # the name of the StatefulSet, the Service and the Lease
    ordinal: int

    @classmethod
    def parse(cls, name: str) -> Self:
        controller, _, ordinal = name.rpartition("-")
        if not controller or ordinal not in ("0", "1"):
            raise UsageError(f"a controller is a StatefulSet of two Pods, NAME-0 and NAME-1, so it cannot be {name!r}")
        return cls(controller, int(ordinal))

    @property
    def name(self) -> str:
        return f"{self.controller}-{self.ordinal}"

    @property
    def peer(self) -> str:
        return f"{self.controller}-{1 - self.ordinal}"


def route_service(api: Api, own: OwnPod) -> None:
    for name, wanted in ((own.peer, None), (own.name, "true")):
        with suppress(Missing):
            if api.get(f"pods/{name}")["metadata"]["labels"].get(_LEADER_LABEL) != wanted:
                api.patch(f"pods/{name}", {"metadata": {"labels": {_LEADER_LABEL: wanted}}})


def free_lost_pods(api: Api, own: OwnPod) -> None:
    """Kubernetes deletes the Pods of a lost node, but replaces none until its kubelet says that it has ended."""
    with suppress(Missing, Conflict):
        if _is_overdue(peer := api.get(f"pods/{own.peer}")["metadata"]):
            api.delete(f"pods/{own.peer}", peer["resourceVersion"])
            get_logger().warning("deleted a Pod whose node does not answer", pod=own.peer)
    unended = "status.phase!=Failed,status.phase!=Succeeded"
    workers = api.metadata("pods", labelSelector=f"{_WORKER_LABEL}={own.controller}", fieldSelector=unended)
    for worker in filter(_is_overdue, workers):
        with suppress(Missing, Conflict):
            _mark_failed(api, worker)


def _mark_failed(api: Api, pod: Object) -> None:
    """Deleting it would not do: its Job waits for the phase. The condition spares `backoffLimit`."""
    condition = {"type": "DisruptionTarget", "status": "True", "reason": "NodeLost"}
    condition["message"] = "elf: its grace period is over, and its node has not said that it ended"
    changes = {"metadata": {"resourceVersion": pod["resourceVersion"]}}
    api.patch(f"pods/{pod['name']}/status", changes | {"status": {"phase": "Failed", "conditions": [condition]}})
    get_logger().warning("marked a Pod as failed, since its node does not answer", pod=pod["name"])


def _is_overdue(pod: Object) -> bool:
    """A deletion's timestamp is the end of its grace period."""
    end = pod.get("deletionTimestamp")
    return end is not None and time.time() > datetime.fromisoformat(end).timestamp() + _REPORT_SECONDS
