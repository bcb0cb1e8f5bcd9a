"""The Helm charts on a real control plane, whose Pods run as processes."""

import json
import os
import re
import signal

import pytest
from control_plane import self_signed
from kubelet import IMAGE_USER
from namespace import HELD, ROOT

from support.operating import HOSTILE

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(600)]


def test_a_job_is_scaled_and_loses_pods_and_ends_with_the_weights_of_one_process(namespace):
    namespace.start_controller(lease=60)
    namespace.start_job(pods=2, initialWorkers=2)
    assert namespace.await_members(2) == sorted(c.name for c in namespace.containers("train"))

    namespace.scale(4)
    deleted = namespace.await_members(4)[0]
    namespace.run("kubectl", "delete", "pod", deleted)
    namespace.await_members(4, without=[deleted])

    namespace.run("kubectl", "delete", "pod", "elf-0", "elf-1")
    namespace.wait(lambda: [c.ready for c in namespace.containers("elf")] == [True] * 4, "other controllers")
    namespace.await_members(4)

    namespace.scale(1)
    namespace.await_members(1)
    namespace.wait(lambda: namespace.exit_codes("train").count(None) == 1, "the leavers to exit")
    assert namespace.causes("leave") == ["asked"] * 4
    assert namespace.causes("failure", "interruption", "resume") == []

    namespace.finish()

    namespace.scale(4)
    namespace.helm("later", "elf-job", pods=1, script="missing.py")
    namespace.ending("later")  # so the Job controller has had its chance to act on the last change
    assert sorted(namespace.exit_codes("train")) == [0, 143, 143, 143, 143]


def test_each_pod_is_a_replica(namespace):
    namespace.start_controller(lease=60)
    namespace.start_job(pods=2, gpusPerPod=2, replicaSize=2)
    namespace.await_members(4)
    assert len({worker.replica for worker in namespace.info().workers}) == 2
    namespace.scale(1)
    namespace.await_members(2)
    assert namespace.causes("failure", "interruption", "resume") == []
    namespace.finish()


def test_over_tls_a_job_that_elf_has_stopped_fails_at_once(namespace, monkeypatch):
    cert, key = self_signed(namespace.folder, f"IP:{namespace.kubelet.service_address}")
    files = [f"--from-file={source}" for source in (cert, key, f"ca.crt={cert}")]
    namespace.run("kubectl", "create", "secret", "generic", "tls", *files)
    namespace.run("kubectl", "create", "secret", "generic", "mine", "--from-literal=token=$(saved) with a line end\n")
    secrets = {"tlsSecret": "tls", "tokenSecret": "mine"}
    namespace.start_controller(lease=60, **secrets)
    namespace.start_job(args=["stop", "/checkpoints", "3"], pods=1, controller=secrets)

    for said in ("restart 1", "restart 2", "the job failed"):
        namespace.wait(lambda said=said: any(said in c.log.read_text() for c in namespace.containers("train")), said)
    assert namespace.ending("train") == ("Failed", "PodFailurePolicy")
    assert namespace.exit_codes("train") == [3]
    assert namespace.containers("train")[0].log.read_text().count("worker crashed; restart ") == 2
    assert [" failed" in each.exec("elf", "status") for each in namespace.containers("elf")] == [True, True]
    monkeypatch.setenv("ELF_TLS_CA", str(cert))
    assert namespace.causes("stop") == ["crash_loop"]
    assert namespace.get("secrets/elf-token") is None
    assert len(list(namespace.folder.glob("*-tls/tls.key"))) == 2, "only the controllers get the key"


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
    namespace.evict(evicted.name)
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
    ours = " ".join(sorted(name.removeprefix("ELF_") for name in environment if name.startswith("ELF_")))
    assert ours == "CONTROLLER CONTROLLER_WAIT INITIAL_WORKERS JOB JOB_FAILED_CODE NAME NAME_SOCKET TOKEN"
    assert (environment["ELF_JOB"], environment["ELF_NAME"]) == ("123", f"{container.name}-1")
    assert container.pod["metadata"]["labels"]["team"] == "007"
    assert container.pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "2"}


def test_a_namespaces_admin_can_install_the_charts_and_a_new_controller_has_no_volume(namespace):
    for role in ("admin", "edit", "view"):  # which a cluster folds into its role `admin`
        namespace.run(
            "kubectl", "create", "rolebinding", role, f"--clusterrole=system:aggregate-to-{role}", "--user=ada"
        )
    namespace.helm("elf", "elf-controller", "--kube-as-user=ada", podSpec=HELD)
    namespace.helm("train", "elf-job", "--kube-as-user=ada", script="train.py", podSpec=HELD)
    assert "volumeClaimTemplates" not in namespace.get("statefulsets/elf", "apis/apps/v1")["spec"]
    # It could be for one that has.
    assert "volumeClaimTemplates" in namespace.run("helm", "template", "deploy/elf-controller", "--set=image=elf")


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
    namespace.scale(4)
    namespace.helm("train", "elf-job", "--force-conflicts", pods=3, **values)
    assert namespace.job("train")["spec"]["parallelism"] == 3


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a process as the image's user")
def test_the_checkpoint_folder_is_the_workers_own_where_fs_group_does_nothing(namespace):
    namespace.run("kubectl", "create", "secret", "generic", "elf-token", "--from-literal=token=x")

    def start(release, owner, **values):
        """On a claim that only its owner may write. Gives the job's folder, and the Pod's output."""
        claim = namespace.folder / f"for-{release}"
        claim.mkdir(mode=0o755)
        os.chown(claim, owner, owner)
        namespace.helm(release, "elf-job", script="missing.py", pods=1, checkpointClaim=claim.name, **values)
        namespace.ending(release)
        return claim / release, namespace.containers(release)[0].log.read_text()

    folder, said = start("own", IMAGE_USER)
    assert folder.stat().st_uid == IMAGE_USER and "there is no script" in said

    folder, said = start("locked", 0, backoffLimit=0)
    assert "elf: user 1000 cannot make or write the folder locked of the claim for-locked" in said
    assert not folder.exists() and "there is no script" not in said

    label = "pod-security.kubernetes.io/enforce=baseline"
    namespace.run("kubectl", "label", "--overwrite", "namespace", namespace.name, label)
    folder, said = start("given", 0, checkpointOwner="1000:7")
    assert (folder.stat().st_uid, folder.stat().st_gid) == (1000, 7) and "there is no script" in said


def test_a_queued_job_is_resized_preempted_and_admitted_again(namespace):
    """Kueue itself does not run. This does to the Job what Kueue does."""

    def change(**spec):
        patch = json.dumps({"spec": spec})
        namespace.run("kubectl", "patch", "job", "train", "--field-manager=kueue", "--patch", patch)

    namespace.start_controller(lease=60)
    values = {"kueue": {"queue": "team"}}
    namespace.start_job(pods=1, **values)
    metadata = namespace.job("train")["metadata"]
    assert metadata["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert metadata["annotations"]["kueue.x-k8s.io/elastic-job"] == "true"
    namespace.await_members(1)
    namespace.start_job(pods=2, **values)
    namespace.await_members(2)

    step = namespace.info().step
    change(suspend=True)
    namespace.wait(lambda: namespace.exit_codes("train") == [143, 143], "all to leave")
    namespace.start_job(pods=1, **values)
    assert namespace.job("train")["spec"]["suspend"], "an upgrade must not jump the queue"
    # With a flavor's toleration.
    namespace.wait(lambda: not namespace.job("train")["status"].get("terminating"), "its Pods to go")
    status = json.dumps({"status": {"startTime": None}})
    namespace.run("kubectl", "patch", "job", "train", "--subresource=status", "--patch", status)
    tolerations = [*namespace.job("train")["spec"]["template"]["spec"]["tolerations"], {"key": "spot", "value": "yes"}]
    change(suspend=False, template={"spec": {"tolerations": tolerations}})
    namespace.await_members(1)
    namespace.start_job(pods=2, **values)
    namespace.await_members(2)
    assert [event.step >= step for event in namespace.events("resume")] == [True]
    assert namespace.causes("failure") == []
    namespace.finish()

    namespace.helm("rigid", "elf-job", script="train.py", podSpec=HELD, kueue={"queue": "team", "elastic": False})
    assert "kueue.x-k8s.io/elastic-job" not in namespace.job("rigid")["metadata"]["annotations"]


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
    namespace.wait(lambda: len(namespace.get("pods")["items"]) == 5, "the Pods")
    assert policy("a") == (["a"], [([], [["a"]])])
    assert policy("elf") == (["elf", "elf"], [([29600], [["a", "b"], ["elf", "elf"]])])
    namespace.helm("elf", "elf-controller", podSpec=HELD, networkPolicy={"httpFrom": [monitoring]})
    assert policy("elf") == (["elf", "elf"], [([29600], [["a", "b"], ["elf", "elf"]]), ([29601], [monitoring])])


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
        ("elf-job", "checkpointOwner=me", "checkpointOwner"),
        ("elf-job", "lostNodeSeconds=-1", "lostNodeSeconds"),
        ("elf-job", "kueue.queue=My Queue", "queue"),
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
