"""A controller that is held up at any one request, clock and all, must take nothing from the one that replaces it."""

import itertools
from contextlib import closing, contextmanager
from threading import Event

import pytest

from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.kubernetes.api import Api, Conflict
from elf_controller._server.kubernetes.fence import Fence, Superseded
from elf_controller._server.kubernetes.lease import Lease
from elf_controller._server.kubernetes.mirror import Mirror
from elf_controller._server.kubernetes.mirrored_storage import MirroredStorage
from elf_controller._server.kubernetes.pods import OwnPod, route_service
from elf_controller._server.kubernetes.term import Term
from elf_controller._server.settings import Settings
from support.operating import SECONDS, until

pytestmark = pytest.mark.deploy


class HeldUp(Api):
    """The request after `passing` others arrives only once `meanwhile` has returned."""

    def __init__(self, account, passing, meanwhile):
        super().__init__(account)
        self.request, self.is_released = None, Event()
        self._numbers, self._passing, self._meanwhile = itertools.count(), passing, meanwhile

    def _call(self, method, path, *args, **options):
        if next(self._numbers) == self._passing:
            self.request = f"{method} {path}"
            self._meanwhile()
            self.is_released.set()
        return super()._call(method, path, *args, **options)


@pytest.fixture
def api(api, namespace):
    """With both Pods, a Lease and a job."""
    namespace.wait(lambda: len(namespace.get("pods")["items"]) == 2, "the Pods")
    Lease(api, "elf", "elf-0").create()
    with closing(MirroredStorage(Mirror(Fence(api), "elf"))) as storage:
        storage.store(JobRecord("train", "", stage=Stage.FINISHED), [])
    return api


@contextmanager
def leading(api, pod, through=None):
    """It takes the Lease with no wait, so whoever had it still believes that it leads."""
    api.patch("leases/elf", {"spec": {"holderIdentity": None}})
    (lease := Lease(api, "elf", pod)).contend()
    lease._api = through or api
    term = Term(Settings.parse("127.0.0.1:0", lease=600), through or api, lease, OwnPod.parse(pod))
    try:
        yield term
    finally:
        term.end()


def routed(api):
    return [each["name"] for each in api.metadata("pods", labelSelector="elf-leader=true")]


def marks(api):
    return [
        each.get("annotations", {}).get("elf-term") for each in (*api.metadata("pods"), *api.metadata("configmaps"))
    ]


def test_a_replaced_leader_takes_neither_the_service_nor_a_job_back(namespace, api):
    def replace():
        earlier = marks(api)
        with leading(api, "elf-1") as new:
            until(lambda: new.error or (routed(api) == ["elf-1"] and set(marks(api)).isdisjoint(earlier)))
        left.append((new.error, marks(api)))

    requests, left = [], []
    while not any(each.startswith("GET pods?") for each in requests):  # which ends its first round of chores
        slow = HeldUp(namespace.folder, len(requests), replace)
        with leading(api, "elf-0", slow) as old:
            assert slow.is_released.wait(SECONDS)
        assert old.is_over and isinstance(old.error, Superseded | None)
        assert (routed(api), left.pop()) == (["elf-1"], (None, marks(api))), slow.request
        requests.append(slow.request)
    assert sum(each.startswith("PATCH") for each in requests) == 3


@pytest.mark.parametrize("kind", ["pods", "configmaps"])
def test_a_claim_outlasts_a_strangers_write_at_any_moment(namespace, api, kind):
    def annotate():
        namespace.run("kubectl", "annotate", kind, "--all", "--overwrite", f"seen={passing}")

    for passing in itertools.count():
        fence = Fence(slow := HeldUp(namespace.folder, passing, annotate))
        Mirror(fence, "elf").claim_all()
        route_service(fence, OwnPod("elf", passing % 2))
        assert (routed(api), marks(api)) == ([f"elf-{passing % 2}"], [*fence.annotations.values()] * 3)
        if not slow.request:
            break


def test_a_term_whose_lease_is_deleted_ends_and_overlooks_no_job(api):
    (lease := Lease(api, "elf", "elf-0")).contend()
    lease.delete()
    with pytest.raises(Superseded):
        Mirror(Fence(api, lease.confirm), "elf").claim_all()


def test_a_late_deletion_spares_the_next_lease(namespace, api):
    def replace():
        lease.delete()
        lease.create()
        lease.contend()

    lease = Lease(api, "elf", "elf-0")
    with pytest.raises(Conflict):
        Lease(HeldUp(namespace.folder, 1, replace), "elf", "elf-0").delete()
    lease.confirm()
