"""What a controller sees of Pods and does to them: points the Service at its own, and frees those of a lost node."""

import time
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, Self

from elf_controller._server.kubernetes.api import Api, Conflict, Missing, Object
from elf_controller._server.kubernetes.fence import Fence
from elf_proto._errors import UsageError
from elf_proto._log import get_logger

_LEADER_LABEL = "elf-leader"
_WORKER_LABEL = "elf-controller"
_JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
# Beyond a Pod's grace period, if Kubernetes has found its node at fault, and if not. GPUs can be slow to let go.
_LOST_SECONDS = 5
_SLOW_SECONDS = 120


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


def is_routable(api: Api, name: str) -> bool:
    """Whether the Service would lead to that Pod."""
    with suppress(Missing):
        pod = api.get(f"pods/{name}")
        return "deletionTimestamp" not in pod["metadata"] and _has_condition(pod, type="Ready", status="True")
    return False


def runs_alone(api: Api, name: str) -> bool:
    """Whether that Pod is a controller of a release that had no standby."""
    with suppress(Missing):
        containers = api.get(f"pods/{name}")["spec"]["containers"]
        return not any(arg.startswith("--pod=") for each in containers for arg in each.get("args", []))
    return False


def has_leader_label(api: Api, name: str) -> bool:
    return bool(api.get(f"pods/{name}")["metadata"]["labels"].get(_LEADER_LABEL) == "true")


def route_service(fence: Fence, own: OwnPod) -> None:
    """Claims even a Pod whose label is right, since an earlier term may be about to change it."""
    labels, versions = {own.peer: None, own.name: "true"}, {}
    for name, wanted in labels.items():
        with suppress(Missing):
            metadata = fence.api.get(f"pods/{name}")["metadata"]
            if metadata["labels"].get(_LEADER_LABEL) != wanted or not fence.has_marked(metadata):
                versions[name] = metadata["resourceVersion"]

    def claim(name: str) -> None:
        if name in versions:
            with suppress(Missing):
                fence.claim(f"pods/{name}", versions[name], {_LEADER_LABEL: labels[name]})

    if versions:
        fence.confirm()
    try:
        claim(own.peer)
    finally:
        claim(own.name)  # a Service that leads to both Pods is better than one that leads to none


def free_lost_pods(api: Api, own: OwnPod) -> None:
    """Kubernetes deletes the Pods of a lost node, but replaces none until its kubelet says that it has ended."""
    unended = "status.phase!=Failed,status.phase!=Succeeded"
    workers = api.metadata("pods", labelSelector=f"{_WORKER_LABEL}={own.controller}", fieldSelector=unended)
    for name in [own.peer, *(each["name"] for each in workers if _seconds_overdue(each) > _LOST_SECONDS)]:
        with suppress(Missing, Conflict):
            pod = api.get(f"pods/{name}")
            is_lost = _has_condition(pod, reason="DeletionByTaintManager")
            if _seconds_overdue(pod["metadata"]) > (_LOST_SECONDS if is_lost else _SLOW_SECONDS):
                _remove(api, pod["metadata"])


def _remove(api: Api, pod: Object) -> None:
    """A Job would wait for its phase. Without the finalizer it forgets the Pod, which also spares `backoffLimit`."""
    path = f"pods/{pod['name']}"
    if _JOB_FINALIZER in pod.get("finalizers", []):
        api.patch(path, {"metadata": {"uid": pod["uid"], "$deleteFromPrimitiveList/finalizers": [_JOB_FINALIZER]}})
    api.delete(path, uid=pod["uid"])
    get_logger().warning("removed a Pod whose node does not answer", pod=pod["name"])


def _has_condition(pod: Object, **fields: str) -> bool:
    return any(fields.items() <= each.items() for each in pod["status"].get("conditions", []))


def _seconds_overdue(pod: Object) -> float:
    """A deletion's timestamp is the end of its grace period."""
    end = pod.get("deletionTimestamp")
    return time.time() - datetime.fromisoformat(end).timestamp() if end else 0
