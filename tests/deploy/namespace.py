"""What a test does in a namespace of its own, and what it sees there."""

import json
import re
import shlex
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

import endless
from kubelet import Kubelet

from elf_controller._cli.client import AdminClient, Unreachable
from elf_proto import elf_pb2 as pb
from support.harness import wait_until
from support.operating import job_info

ROOT = Path(__file__).parents[2]
HELD = {"schedulingGates": [{"name": "held"}]}  # a Pod that is created and never run


class Namespace:
    """It admits only Pods of the restricted security standard."""

    def __init__(self, plane, folder, monkeypatch):
        self.name, self.folder, self._plane = f"test-{uuid.uuid4().hex[:8]}", folder, plane
        self._monkeypatch = monkeypatch
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})
        wait_until(lambda: self.get("serviceaccounts/default"))
        self.charts = ROOT / "deploy"
        self.kubelet = Kubelet(plane, self.name, folder)
        self.address = f"{self.kubelet.service_address}:29600"

    def run(self, program, *args):
        result = self._plane.run(program, "--namespace", self.name, *args, cwd=ROOT)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def helm(self, release, chart, *flags, **values):
        (self.folder / "values.json").write_text(json.dumps({"image": "elf:test"} | values))
        flags = ["--install", "--values", self.folder / "values.json", *flags]
        self.run("helm", "upgrade", release, self.charts / chart, *flags)

    def start_controller(self, **values):
        """Also gives this process its token."""
        self.helm("elf", "elf-controller", **values)
        self.await_controller()
        self._monkeypatch.setenv("ELF_TOKEN", self.kubelet.secret(values.get("tokenSecret", "elf-token"))["token"])

    def await_controller(self):
        self.wait(self._controller_is_ready, "a controller")

    def _controller_is_ready(self):
        found = self.get("statefulsets/elf", "apis/apps/v1")
        status, wanted = found["status"], found["spec"]["replicas"]
        is_current = status.get("observedGeneration") == found["metadata"]["generation"]
        return is_current and status.get("readyReplicas") == status.get("updatedReplicas") == wanted and self.leader()

    def leader(self):
        """The container that the Service leads to, if any."""
        endpoints = self.kubelet.endpoints
        assert len(endpoints) <= 1
        return endpoints[0] if endpoints else None

    def start_job(self, **values):
        """One that trains until `finish`."""
        script = {"script": endless.__file__, "args": ["stop", "/checkpoints"], "checkpointClaim": "shared"}
        self.helm("train", "elf-job", **script | values)

    def finish(self):
        """The job must end with the weights of one plain process, and with no Pod counted as failed."""
        step = self.info().step
        (self.folder / "stop").touch()
        assert self.ending("train")[0] == "Complete"
        endless.assert_as_in_one_process(self.folder / "shared/train", step)
        assert "failed" not in self.job("train")["status"]

    def info(self, job="train"):
        """Empty while no controller answers."""
        with suppress(Unreachable):
            return job_info(self.address, job)
        return pb.JobInfo()

    def events(self, *kinds):
        with closing(AdminClient(self.address)) as client:
            return [event for event in client.events("train") if event.kind in kinds]

    def causes(self, *kinds):
        return [event.cause for event in self.events(*kinds)]

    def await_members(self, count, without=()):
        """Waits until that many train and no others are there, and returns their names."""

        def settled():
            job = self.info()
            names = {worker.name for worker in job.workers if worker.host}  # it has none until it has said hello
            is_all = job.members == len(job.workers) == len(names) == count
            return job if is_all and names.isdisjoint(without) else None

        job = self.wait(settled, f"{count} members")
        self.wait(lambda: self.info().step > job.step + 2, "more steps")
        return sorted(worker.name for worker in job.workers)

    def scale(self, pods):
        page = (ROOT / "docs/deployment.md").read_text()
        [command] = re.findall(r"^kubectl patch job train .*parallelism.*", page, re.M)
        self.run(*shlex.split(re.sub(r"\d+", str(pods), command)))

    def get(self, path, api="api/v1"):
        return self._plane.request("GET", f"/{api}/namespaces/{self.name}/{path}")

    def limit_configmaps(self, most, used=0):
        """No quota controller runs here to fill the status in."""
        self.run("kubectl", "create", "quota", "few", f"--hard=configmaps={most}")
        status = {"hard": {"configmaps": str(most)}, "used": {"configmaps": str(used)}}
        self._plane.request("PATCH", f"/api/v1/namespaces/{self.name}/resourcequotas/few/status", {"status": status})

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
        """It asks gently, since most conditions cost a call."""
        return wait_until(lambda: self.kubelet.check() or condition() or time.sleep(0.1), what)
