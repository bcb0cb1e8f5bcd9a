"""The Helm charts on a real control plane, whose Pods run as processes."""

import json
import re
import shlex
import signal
import uuid
from contextlib import closing
from pathlib import Path

import endless
import pytest
from control_plane import ControlPlane, self_signed
from kubelet import Kubelet

from elf_controller._cli.client import AdminClient
from support.harness import wait_until
from support.operating import HOSTILE, job_info

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
HELD = {"schedulingGates": [{"name": "held"}]}  # a Pod that is created and never run


class Namespace:
    """It admits only Pods of the restricted security standard."""

    def __init__(self, plane, folder):
        self.name, self.folder, self._plane = f"test-{uuid.uuid4().hex[:8]}", folder, plane
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        wait_until(lambda: self.get("serviceaccounts/default"))
        self.kubelet = Kubelet(plane, self.name, folder)
        self.address = f"{self.kubelet.service_address}:29600"

    def run(self, program, *args):
        result = self._plane.run(program, "--namespace", self.name, *args, cwd=ROOT)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def helm(self, release, chart, *flags, **values):
        (self.folder / "values.json").write_text(json.dumps({"image": "elf:test"} | values))
        flags = ["--install", "--values", self.folder / "values.json", *flags]
        self.run("helm", "upgrade", release, f"deploy/{chart}", *flags)

    def start_controller(self, **values):
        self.helm("elf", "elf-controller", **values)
        self.wait(lambda: self.get("statefulsets/elf", "apis/apps/v1")["status"].get("readyReplicas"), "a controller")

    def get(self, path, api="api/v1"):
        return self._plane.request("GET", f"/{api}/namespaces/{self.name}/{path}")

    def evict(self, pod):
        """What `kubectl drain` does to each Pod."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self._plane.request("POST", f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction", eviction)

    def job(self, name):
        return self.get(f"jobs/{name}", "apis/batch/v1")

    def ending(self, name):
        """Waits for the Job to end, and returns how and why."""

        def conditions():
            return [c for c in self.job(name)["status"].get("conditions", []) if c["type"] in ("Complete", "Failed")]

        [condition] = self.wait(conditions, f"{name} to end")
        return condition["type"], condition["reason"]

    def containers(self, release):
        """All that it has ever had, oldest first."""
        everyone = list(self.kubelet.containers.values())
        return [c for c in everyone if c.pod["metadata"]["labels"]["app.kubernetes.io/instance"] == release]

    def exit_codes(self, release):
        return [container.exit_code for container in self.containers(release)]

    def wait(self, condition, what):
        return wait_until(lambda: self.kubelet.check() or condition(), what)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def namespace(plane, tmp_path):
    namespace = Namespace(plane, tmp_path)
    with closing(namespace.kubelet):
        yield namespace


def scale(namespace, pods):
    [command] = re.findall(r"^kubectl patch job train .*parallelism.*", (ROOT / "docs/deployment.md").read_text(), re.M)
    namespace.run(*shlex.split(re.sub(r"\d+", str(pods), command)))


def await_members(namespace, count, without=()):
    """Waits until that many train and no others are there, and returns their names."""

    def settled():
        job = job_info(namespace.address, "train")
        names = {worker.name for worker in job.workers}
        return job if job.members == len(names) == count and names.isdisjoint(without) else None

    job = namespace.wait(settled, f"{count} members")
    namespace.wait(lambda: job_info(namespace.address, "train").step > job.step + 2, "more steps")
    return sorted(worker.name for worker in job.workers)


def causes(namespace, *kinds):
    with closing(AdminClient(namespace.address)) as client:
        return [event.cause for event in client.events("train") if event.kind in kinds]


def test_a_job_is_scaled_and_loses_pods_and_ends_with_the_weights_of_one_process(namespace, monkeypatch):
    namespace.start_controller(lease=60)
    monkeypatch.setenv("ELF_TOKEN", namespace.kubelet.secret("elf-token")["token"])
    values = {"script": endless.__file__, "args": ["stop", "/checkpoints"], "checkpointClaim": "shared"}
    namespace.helm("train", "elf-job", pods=2, initialWorkers=2, **values)
    assert await_members(namespace, 2) == sorted(c.pod["metadata"]["name"] for c in namespace.containers("train"))

    scale(namespace, 4)
    deleted = await_members(namespace, 4)[0]
    namespace.run("kubectl", "delete", "pod", deleted)
    await_members(namespace, 4, without=[deleted])

    namespace.run("kubectl", "delete", "pod", "elf-0")
    namespace.wait(lambda: [c.ready for c in namespace.containers("elf")] == [True, True], "another controller")
    await_members(namespace, 4)

    scale(namespace, 1)
    await_members(namespace, 1)
    namespace.wait(lambda: namespace.exit_codes("train").count(None) == 1, "the leavers to exit")
    assert causes(namespace, "leave") == ["asked"] * 4
    assert causes(namespace, "failure", "interruption", "resume") == []

    step = job_info(namespace.address, "train").step
    (namespace.folder / "stop").touch()
    assert namespace.ending("train")[0] == "Complete"
    endless.assert_as_in_one_process(namespace.folder / "shared/train", step)
    assert "failed" not in namespace.job("train")["status"]

    scale(namespace, 4)
    namespace.helm("later", "elf-job", pods=1, script="missing.py")
    namespace.ending("later")  # so the Job controller has had its chance to act on the last change
    assert sorted(namespace.exit_codes("train")) == [0, 143, 143, 143, 143]


def test_each_pod_is_a_replica(namespace, monkeypatch):
    namespace.start_controller(lease=60)
    monkeypatch.setenv("ELF_TOKEN", namespace.kubelet.secret("elf-token")["token"])
    values = {"script": endless.__file__, "args": ["stop", "/checkpoints"], "checkpointClaim": "shared"}
    namespace.helm("train", "elf-job", pods=2, gpusPerPod=2, replicaSize=2, **values)
    await_members(namespace, 4)
    assert len({worker.replica for worker in job_info(namespace.address, "train").workers}) == 2
    scale(namespace, 1)
    await_members(namespace, 2)
    assert causes(namespace, "failure", "interruption", "resume") == []
    step = job_info(namespace.address, "train").step
    (namespace.folder / "stop").touch()
    assert namespace.ending("train")[0] == "Complete"
    endless.assert_as_in_one_process(namespace.folder / "shared/train", step)


def test_over_tls_a_job_that_elf_has_stopped_fails_for_good(namespace, monkeypatch):
    cert, key = self_signed(namespace.folder, f"IP:{namespace.kubelet.service_address}")
    files = [f"--from-file={source}" for source in (cert, key, f"ca.crt={cert}")]
    namespace.run("kubectl", "create", "secret", "generic", "tls", *files)
    namespace.run("kubectl", "create", "secret", "generic", "mine", "--from-literal=token=$(saved) with a line end\n")
    secrets = {"tlsSecret": "tls", "tokenSecret": "mine"}
    namespace.start_controller(lease=60, **secrets)
    values = {"script": endless.__file__, "args": ["stop", "/checkpoints", "3"], "checkpointClaim": "shared"}
    namespace.helm("train", "elf-job", pods=1, backoffLimit=1, controller=secrets, **values)

    for said in ("restart 1", "restart 2", "the job failed"):
        namespace.wait(lambda said=said: any(said in c.log.read_text() for c in namespace.containers("train")), said)
    assert namespace.ending("train") == ("Failed", "BackoffLimitExceeded")
    assert namespace.exit_codes("train") == [1, 1]
    first, second = (container.log.read_text() for container in namespace.containers("train"))
    assert first.count("worker crashed; restart ") == 2
    assert "JobFailed" in second and "worker crashed; restart " not in second
    monkeypatch.setenv("ELF_TOKEN", "$(saved) with a line end")
    monkeypatch.setenv("ELF_TLS_CA", str(cert))
    assert causes(namespace, "stop") == ["crash_loop"]
    assert namespace.get("secrets/elf-token") is None
    assert len(list(namespace.folder.glob("*-tls/tls.key"))) == 1, "only the controller gets the key"


ONCE = """
import os, signal, sys
try:
    os.mkdir(os.environ["ELF_JOB"])
    sys.exit(int(sys.argv[1]))
except (FileExistsError, ValueError):
    print("pid", os.getpid())
    signal.pause()
"""


def test_what_counts_against_a_job(namespace):
    namespace.start_controller()
    (namespace.folder / "once.py").write_text(ONCE)
    # With no failure to spare, a Job that gets a second Pod has not counted its first.
    for name, code in {"removed": "75", "terminated": "143", "crashed": "1", "evicted": "", "killed": ""}.items():
        limit = int(name == "killed")
        namespace.helm(name, "elf-job", script="once.py", args=[code], pods=1, maxRestarts=0, backoffLimit=limit)
    namespace.helm("missing", "elf-job", script="missing.py", pods=1)

    def running(name):
        namespace.wait(lambda: any("] pid" in c.log.read_text() for c in namespace.containers(name)), name)
        return namespace.containers(name)[0]

    running("killed").kill()
    evicted = running("evicted")
    # Its node goes before the worker can leave.
    evicted.process.send_signal(signal.SIGSTOP)
    namespace.evict(evicted.pod["metadata"]["name"])
    evicted.kill()

    for name, code in {"removed": 75, "terminated": 143, "evicted": 137, "killed": 137}.items():
        namespace.wait(lambda name=name: len(namespace.containers(name)) == 2, f"{name} to be replaced")
        assert namespace.exit_codes(name) == [code, None]
        assert namespace.job(name)["status"].get("failed", 0) == (name == "killed")
    assert (namespace.ending("crashed"), namespace.exit_codes("crashed")) == (("Failed", "BackoffLimitExceeded"), [1])
    assert (namespace.ending("missing"), namespace.exit_codes("missing")) == (("Failed", "PodFailurePolicy"), [2])


def test_a_users_text_reaches_the_script_as_written(namespace):
    namespace.start_controller()
    texts = ["$(ELF_TOKEN)", "$$(ELF_JOB)", "$", "", "--", "--help", "1e-3", "no", "{{ .x }}", "a\n- b: #", HOSTILE]
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    (namespace.folder / "show.py").write_text(script)
    env = {f"TEXT{index}": text for index, text in enumerate(texts)}
    labels = {"team": "007", "app.kubernetes.io/instance": "another"}
    namespace.helm(
        "123", "elf-job", script="show", module=True, args=texts, env=env, pods=1, gpusPerPod=2, podLabels=labels
    )
    namespace.wait(lambda: any(namespace.exit_codes("123")), "the script")

    container = namespace.containers("123")[0]
    args, environment = json.loads(re.search(r"^\[1\] (.*)", container.log.read_text(), re.M)[1])
    assert args == texts
    assert env.items() <= environment.items()
    assert {name for name in environment if name.startswith("ELF_")} == {
        f"ELF_{name}" for name in ("CONTROLLER", "INITIAL_WORKERS", "JOB", "NAME", "NAME_SOCKET", "TOKEN")
    }
    assert (environment["ELF_JOB"], environment["ELF_NAME"]) == ("123", f"{container.pod['metadata']['name']}-1")
    assert container.pod["metadata"]["labels"]["team"] == "007"
    assert container.pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}


def test_upgrades_keep_the_token_and_can_scale(namespace):
    namespace.helm("elf", "elf-controller", podSpec=HELD)
    token = namespace.kubelet.secret("elf-token")["token"]
    namespace.helm("elf", "elf-controller", podSpec=HELD, lease=0.5)
    assert namespace.kubelet.secret("elf-token")["token"] == token
    namespace.run("helm", "uninstall", "elf")
    namespace.helm("elf", "elf-controller", podSpec=HELD)
    assert namespace.kubelet.secret("elf-token")["token"] == token
    namespace.helm("other", "elf-controller", podSpec=HELD)
    assert namespace.kubelet.secret("other-token")["token"] != token

    values = {"script": "train.py", "podSpec": HELD}
    namespace.helm("train", "elf-job", pods=2, **values)
    scale(namespace, 4)
    namespace.helm("train", "elf-job", "--force-conflicts", pods=3, **values)
    assert namespace.job("train")["spec"]["parallelism"] == 3


def test_rdma_adds_devices_and_needs_privileges_only_to_lock_memory(namespace):
    def container(release, **values):
        namespace.helm(release, "elf-job", script="train.py", pods=1, podSpec=HELD, **values)
        path = f"pods?labelSelector=app.kubernetes.io/instance={release}"
        return namespace.wait(lambda: namespace.get(path)["items"], "its Pod")[0]["spec"]["containers"][0]

    plain = container("plain", rdma={"devices": {"rdma/ib": 2}}, resources={"limits": {"cpu": "3"}})
    assert plain["resources"]["limits"] == {"cpu": "3", "nvidia.com/gpu": "1", "rdma/ib": "2"}

    label = "pod-security.kubernetes.io/enforce=privileged"
    namespace.run("kubectl", "label", "--overwrite", "namespace", namespace.name, label)
    own = {"runAsUser": 7, "runAsNonRoot": True, "capabilities": {"add": ["SYS_PTRACE"]}}
    assert container("locking", rdma={"ipcLock": True}, securityContext=own)["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"add": ["SYS_PTRACE", "IPC_LOCK"], "drop": ["ALL"]},
        "runAsNonRoot": False,
        "runAsUser": 0,
    }


def test_network_policies_admit_only_whom_they_should(namespace):
    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}

    def selected(selector):
        query = ",".join(f"{key}={value}" for key, value in selector["matchLabels"].items())
        pods = namespace.get(f"pods?labelSelector={query}")["items"]
        return sorted(pod["metadata"]["name"].split("-")[0] for pod in pods)

    def policy(name):
        """Whom it guards, and for each rule the ports and who gets in."""
        spec = namespace.get(f"networkpolicies/{name}", "apis/networking.k8s.io/v1")["spec"]
        return selected(spec["podSelector"]), [
            (
                [port["port"] for port in rule.get("ports", [])],
                [selected(peer["podSelector"]) if "podSelector" in peer else peer for peer in rule["from"]],
            )
            for rule in spec["ingress"]
        ]

    namespace.helm("elf", "elf-controller", podSpec=HELD)
    for job, controller in {"a": "elf", "b": "elf", "c": "other"}.items():
        namespace.helm(job, "elf-job", script="train.py", pods=1, podSpec=HELD, controller={"name": controller})
    namespace.wait(lambda: len(namespace.get("pods")["items"]) == 4, "the Pods")
    assert policy("a") == (["a"], [([], [["a"]])])
    assert policy("elf") == (["elf"], [([29600], [["a", "b"]])])
    namespace.helm("elf", "elf-controller", podSpec=HELD, networkPolicy={"httpFrom": [monitoring]})
    assert policy("elf") == (["elf"], [([29600], [["a", "b"]]), ([29601], [monitoring])])


@pytest.mark.parametrize(
    ("chart", "setting", "named"),
    [
        ("elf-controller", "image=", "set image"),
        ("elf-controller", "lease=0", "lease"),
        ("elf-controller", "storage.size=1 GB", "size"),
        ("elf-controller", "podSpec.containers[0].name=x", "podSpec.containers"),
        ("elf-job", "script=", "set script"),
        ("elf-job", "replicas=4", "replicas"),
        ("elf-job", "replicaSize=2", "a multiple of replicaSize"),
        ("elf-job", "rdma=true", "rdma"),
        ("elf-job", "rdma.devices.ib=1", "rdma"),
        ("elf-job", "gracePeriod=25", "gracePeriod"),
        ("elf-job", "args={--epochs,3}", "args"),
        ("elf-job", "env.ELF_TOKEN=x", "env.ELF_TOKEN"),
        ("elf-job", "podLabels.owner=Ada Lovelace", "podLabels"),
        ("elf-job", "podSpec.restartPolicy=OnFailure", "podSpec.restartPolicy"),
    ],
)
def test_a_wrong_value_is_named(plane, chart, setting, named):
    needed = "image=elf,script=train.py" if chart == "elf-job" else "image=elf"
    result = plane.run("helm", "template", ROOT / "deploy" / chart, "--set", needed, "--set", setting)
    assert result.returncode and named in result.stderr
