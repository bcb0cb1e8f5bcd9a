"""A controller that is held up at any one request, clock and all, must take nothing from the one that replaces it."""

import itertools
import math
from contextlib import closing, contextmanager
from threading import Event
from unittest import mock

import pytest

from elf_controller._core.record import JobRecord, Stage
from elf_controller._server.kubernetes.api import Api, ApiError, Conflict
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


class Refusing(Api):
    """As an admission policy does with changes to those Pods."""

    def __init__(self, account, pods):
        super().__init__(account)
        self.pods, self.refusals = pods, 0

    def patch(self, path, changes):
        if path.removeprefix("pods/") in self.pods:
            self.refusals += 1
            raise ApiError("denied")
        return super().patch(path, changes)


@pytest.fixture
def api(api, namespace, monkeypatch):
    """With both Pods, a job, and a Lease that never runs out. Only the test decides which request is late."""
    for wait in ("api._CALL_SECONDS", "api._CONFIGMAP_SECONDS", "term._END_SECONDS"):
        monkeypatch.setattr(f"elf_controller._server.kubernetes.{wait}", SECONDS)
    monkeypatch.setattr("elf_controller._server.kubernetes.election.LEAD_SECONDS", math.inf)
    namespace.wait(lambda: len(namespace.get("pods")["items"]) == 2, "the Pods")
    lease = Lease(api, "elf", "elf-0")
    with closing(MirroredStorage(Mirror(Fence(api, lease.confirm_absent), "elf"))) as storage:
        storage.store(JobRecord("train", "", stage=Stage.FINISHED), [])
    lease.create()
    return api


def take_lease(api, pod, through=None):
    """With no wait, so whoever had it still believes that it leads. Its later requests go `through` another API."""
    api.patch("leases/elf", {"spec": {"holderIdentity": None}})
    (lease := Lease(api, "elf", pod)).contend()
    lease._api = through or api
    return lease


@contextmanager
def leading(api, pod, lease):
    term = Term(Settings.parse("127.0.0.1:0", lease=600), api, lease, OwnPod.parse(pod))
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
        with leading(api, "elf-1", take_lease(api, "elf-1")) as new:
            until(lambda: new.error or (routed(api) == ["elf-1"] and set(marks(api)).isdisjoint(earlier)))
        left.append((new.error, marks(api)))

    requests, left = [], []
    while not any(each.startswith("GET pods?") for each in requests):  # which ends its first round of chores
        slow = HeldUp(namespace.folder, len(requests), replace)
        with leading(slow, "elf-0", take_lease(api, "elf-0", slow)) as old:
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
        slow = HeldUp(namespace.folder, passing, annotate)
        fence = Fence(slow, take_lease(api, "elf-0", slow).confirm)
        Mirror(fence, "elf").claim_all()
        route_service(fence, OwnPod("elf", passing % 2))
        assert (routed(api), marks(api)) == ([f"elf-{passing % 2}"], [*fence.annotations.values()] * 3)
        if not slow.request:
            break


def test_a_term_ends_if_another_has_had_the_lease_even_though_it_is_back(api):
    with leading(api, "elf-0", lease := take_lease(api, "elf-0")) as term:
        until(lambda: routed(api) == ["elf-0"])
        with mock.patch.object(Lease, "is_held", True):  # as to a term that does not look in between
            take_lease(api, "elf-1").release()
            lease.contend()
            assert isinstance(until(lambda: term.error), Superseded)


@pytest.mark.parametrize(
    ("labelled", "refusing", "meanwhile"),
    [
        ("elf-0", ["elf-0", "elf-1"], ["elf-0"]),
        (None, ["elf-1"], ["elf-0"]),
        ("elf-1", ["elf-1"], ["elf-0", "elf-1"]),
    ],
)
def test_a_leader_that_workers_can_reach_serves_while_a_pod_refuses_writes(
    namespace, api, labelled, refusing, meanwhile
):
    if labelled:
        api.patch(f"pods/{labelled}", {"metadata": {"labels": {"elf-leader": "true"}}})
    guarded = Refusing(namespace.folder, refusing)
    with leading(guarded, "elf-0", take_lease(api, "elf-0")) as term:
        until(lambda: guarded.refusals > 2 * len(refusing) or term.error)  # so it is trying again and again
        assert routed(api) == meanwhile
        guarded.pods = []
        until(lambda: len(set(marks(api))) == 1 or term.error)
        assert (routed(api), term.is_over) == (["elf-0"], False)


def test_a_leader_that_workers_cannot_reach_ends_its_term_before_it_takes_them_for_lost(namespace, api):
    with leading(Refusing(namespace.folder, ["elf-0"]), "elf-0", take_lease(api, "elf-0")) as term:
        assert "denied" in str(until(lambda: term.error))


def test_a_late_import_takes_no_job_from_a_leader(namespace, api):
    def lead():
        lease.create()
        lease.contend()
        Mirror(Fence(api, lease.confirm), "elf").claim_all()
        left.append(marks(api))

    lease, left = Lease(api, "elf", "elf-1"), []
    for passing in range(3):  # the list, the look at the Lease and the claim
        lease.delete()
        slow = HeldUp(namespace.folder, passing, lead)
        with pytest.raises(Superseded):
            Mirror(Fence(slow, Lease(slow, "elf", "elf-0").confirm_absent), "elf").claim_all()
        assert marks(api) == left.pop()
    assert slow.request.startswith("PATCH")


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
