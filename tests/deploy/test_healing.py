"""Nodes that are lost, cut off and drained, on a real control plane. No test types a command to mend anything."""

import socket
import time
from contextlib import closing, suppress

import pytest

from elf_controller._cli.client import AdminClient
from elf_controller._server.kubernetes.election import LEAD_SECONDS, LEASE_SECONDS
from elf_proto import elf_pb2 as pb
from support.operating import FakeWorker, job_info
from support.releases import ARCHIVES, Release

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]


def is_serving(container):
    with suppress(ConnectionError), socket.create_connection(container.place("grpc")):
        return True
    return False


def holder(namespace):
    return namespace.get("leases/elf", "apis/coordination.k8s.io/v1")["spec"].get("holderIdentity", "").split("_")[0]


def await_other_leader(namespace, old):
    return namespace.wait(lambda: (new := namespace.leader()) is not old and new, "another leader")


def workers_on(namespace, node):
    return [each.name for each in namespace.containers("train") if each.node is node]


def test_a_job_loses_a_workers_node_and_then_the_controllers(namespace):
    # Only Kubernetes' own waits are cut short. All of elf's are the defaults.
    hasty = [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 0}]
    namespace.start_controller(podSpec={"tolerations": hasty})
    namespace.start_job(pods=3, initialWorkers=3, lostNodeSeconds=0, gracePeriod=30)
    namespace.await_members(3)

    node = namespace.kubelet.nodes[2]
    [first] = workers_on(namespace, node)
    assert node not in [each.node for each in namespace.containers("elf")]
    node.lose()
    lost = time.time()
    namespace.await_members(2, without=[first])
    namespace.await_members(3, without=[first])
    print(f"a replacement had joined after {namespace.events('join')[-1].time - lost:.1f} s")

    # A worker goes with it, so that the job stands still until a controller has decided.
    old, before = namespace.leader(), namespace.events("join", "failure")
    [second] = workers_on(namespace, old.node)
    old.node.lose()
    lost = time.time()
    await_other_leader(namespace, old)
    print(f"the standby served after {time.time() - lost:.1f} s")
    namespace.await_members(2, without=[second])
    print(f"the job trained again after {(seconds := time.time() - lost):.1f} s")
    assert seconds < 60

    namespace.await_members(3, without=[second])
    namespace.wait(lambda: [each.ready for each in namespace.containers("elf")] == [True] * 3, "a new standby")
    assert [event.id for event in namespace.events("join", "failure")[: len(before)]] == [event.id for event in before]
    assert [event.worker for event in namespace.events("failure")] == [first, second]
    assert namespace.causes("interruption", "resume") == []
    for each in namespace.containers("elf")[:2]:
        assert each is old or "train" in each.exec("elf", "status")
    namespace.finish()


@pytest.mark.parametrize("fault", ["cut_off", "lose"])
def test_a_controller_that_still_has_its_workers_decides_nothing_once_it_is_replaced(namespace, fault):
    """It is cut off from the API server and runs on, or it is frozen and then thawed."""
    namespace.start_controller(lease=600)
    old = namespace.leader()
    direct = "{}:{}".format(*old.place("grpc"))
    with FakeWorker(direct, "a", "train", 2) as a, FakeWorker(direct, "b", "train", 2) as b:
        generation = a.wait_for_rank().status.generation
        b.wait_for_rank()
        getattr(old.node, fault)()
        if fault == "cut_off":
            namespace.wait(lambda: not is_serving(old), "it to stop serving")
            assert holder(namespace) == old.name
        b.report(phase=pb.Status.GONE)  # which calls for a fence and a verdict
        a.report(phase=pb.Status.HELD)
        new = await_other_leader(namespace, old)

        old.node.bring_back()
        namespace.wait(lambda: "standing by" in old.log.read_text().rpartition("listening")[2], "it to stand by")
        namespace.wait(lambda: not is_serving(old), "it to stop serving")
        assert (a.orders.fence, a.orders.verdict.seat.generation) == ("", generation)
        assert not b.orders.HasField("dismissal")
    assert (namespace.leader(), holder(namespace)) == (new, new.name)
    assert (namespace.info().generation, namespace.info().members) == (generation, 2)
    assert "train" in old.exec("elf", "status")


def test_a_leader_that_the_service_does_not_lead_to_hands_over(namespace):
    namespace.start_controller()
    old = namespace.leader()
    old.node.has_kubelet = False  # its processes and its network go on
    new = await_other_leader(namespace, old)
    assert holder(namespace) == new.name
    namespace.wait(lambda: not is_serving(old), "it to stop serving")


def test_a_job_is_not_harmed_by_drains_or_an_outage_of_the_api_server(namespace):
    namespace.start_controller()
    namespace.start_job(pods=3, initialWorkers=3)
    namespace.await_members(3)

    old = namespace.leader()
    [drained] = workers_on(namespace, old.node)
    began = time.monotonic()
    namespace.evict(drained)
    namespace.evict(old.name)
    await_other_leader(namespace, old)
    print(f"the standby served {(seconds := time.monotonic() - began):.1f} s after the drain")
    assert seconds < LEAD_SECONDS < LEASE_SECONDS
    members = namespace.await_members(3, without=[drained])
    assert [each.exit_code for each in (old, *namespace.containers("train")) if each.kill_at] == [0, 143]
    assert namespace.causes("leave") == ["asked"]

    leader, generation = namespace.leader(), namespace.info().generation
    for node in namespace.kubelet.nodes:
        node.api_link.clear()
    namespace.wait(lambda: not is_serving(leader), "it to stop serving")
    for node in namespace.kubelet.nodes:
        node.bring_back()
    assert namespace.await_members(3) == members
    assert namespace.info().generation == generation
    assert namespace.causes("failure", "interruption", "resume") == []
    namespace.finish()


def start_controller_without_a_standby(namespace, folder):
    """Returns its release's charts."""
    released, ours = Release(ARCHIVES["9c6c927"], folder / "released").folder, namespace.charts
    namespace.kubelet.images["elf:old"] = ":".join(str(released / part) for part in ("proto", "controller", "worker"))
    namespace.charts = released / "deploy"
    namespace.start_controller(image="elf:old", lease=60)
    namespace.charts = ours
    return released / "deploy"


def test_a_quota_leaves_a_finished_job_out_of_an_upgrade_until_it_is_imported_again(namespace, tmp_path):
    start_controller_without_a_standby(namespace, tmp_path)
    with FakeWorker(namespace.address, "a", "done") as worker:
        worker.finish()
    namespace.start_job(pods=1)
    members = namespace.await_members(1)
    namespace.limit_configmaps(1)
    namespace.start_controller(lease=60)
    assert (namespace.await_members(1), job_info(namespace.address, "done").state) == (members, "")
    namespace.finish()

    namespace.run("kubectl", "delete", "quota", "few")
    (kept := namespace.folder / "state-elf-0" / "elf.db.left-out").rename(kept.with_suffix(""))
    namespace.run("kubectl", "delete", "pod", "elf-0")
    namespace.wait(lambda: namespace.info("done").state == "finished", "the import")
    namespace.await_controller()
    assert namespace.info().state == "finished"


def test_an_upgrade_from_a_controller_without_a_standby_keeps_every_job(namespace, tmp_path):
    released, ours = start_controller_without_a_standby(namespace, tmp_path), namespace.charts
    namespace.charts = released
    namespace.start_job(pods=1)
    members = namespace.await_members(1)
    with FakeWorker(namespace.address, "a", "done") as worker:
        worker.finish()
    with closing(AdminClient(namespace.address)) as client:
        events, generation = [(event.id, event.kind) for event in client.events("")], namespace.info().generation

    namespace.charts = ours
    namespace.start_controller(lease=60)
    assert namespace.await_members(1) == members
    assert (namespace.info().generation, job_info(namespace.address, "done").state) == (generation, "finished")
    with closing(AdminClient(namespace.address)) as client:
        assert [(event.id, event.kind) for event in client.events("")][: len(events)] == events
        client.forget("done")

    # What was imported does not come back, even if the Lease has to be made again.
    namespace.run("kubectl", "delete", "lease", "elf")
    namespace.run("kubectl", "delete", "pod", "elf-0", "elf-1")
    # Its Pod template cannot change, and that flag brings no default for a newer value.
    namespace.run("helm", "upgrade", "train", ours / "elf-job", "--reuse-values", "--set=pods=2")
    namespace.await_members(2)
    assert job_info(namespace.address, "done").state == ""

    # Its workers carry the job through a rollback, and what happened meanwhile outlasts the next upgrade.
    namespace.run("helm", "rollback", "elf", "1")
    namespace.await_controller()
    with FakeWorker(namespace.address, "a", "meanwhile") as worker:
        worker.finish()
    members, generation = namespace.await_members(2), namespace.info().generation
    namespace.start_controller(lease=60)
    assert (namespace.await_members(2), namespace.info().generation) == (members, generation)
    assert job_info(namespace.address, "meanwhile").state == "finished"
    namespace.finish()
