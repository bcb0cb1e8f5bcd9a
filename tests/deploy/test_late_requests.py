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
from elf_controller._server.server import Server
from elf_controller._server.settings import Settings
from support.operating import SECONDS, FakeWorker, until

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
def api(api, namespace, monkeypatch):
    """With both Pods, a job, and a Lease that never runs out."""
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


def test_a_leader_serves_while_it_cannot_write_pods_and_is_routed_once_it_can(api, monkeypatch):
    def refuse_pods(path, changes):
        if path.startswith("pods") and not mended.is_set():
            refused.set()
            raise ApiError("an admission webhook is down")
        return Api.patch(api, path, changes)

    refused, mended, servers = Event(), Event(), []
    monkeypatch.setattr(api, "patch", refuse_pods)
    monkeypatch.setattr(Server, "log_addresses", lambda server: servers.append(server))
    with leading(api, "elf-0", take_lease(api, "elf-0")) as term:
        assert refused.wait(SECONDS)
        with FakeWorker(servers[0].address, "a") as worker:
            worker.wait_for_rank()
        assert routed(api) == []
        mended.set()
        until(lambda: routed(api) == ["elf-0"])
        assert not term.is_over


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
