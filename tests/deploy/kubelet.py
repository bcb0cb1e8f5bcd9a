"""Stands in for one namespace's scheduler, kubelets and Service network.

Each Pod's own command, arguments and environment run as a process. With no container around it, three things are
translated: a mount's path to a folder, the Service's name to a loopback address, and 0.0.0.0 to one of the Pod's own.
"""

import base64
import functools
import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from node import Node
from relay import Relay

from support.operating import SECONDS, fetch

NODES = 5
IMAGE_USER = 1000


def expand(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def _loopback_address():
    return "127.{}.{}.{}".format(*random.SystemRandom().choices(range(1, 255), k=3))


class Container:
    """A Pod's only one, after its init containers."""

    def __init__(self, pod, node, log):
        self.pod, self.name, self.node, self.log = pod, pod["metadata"]["name"], node, log
        self.address = _loopback_address()
        self.process = self.variables = self.exit_code = self.kill_at = None
        self.ready = False

    def signal(self, number):
        """All of its processes, each of which may have a session of its own."""
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"POD_UID={self.pod['metadata']['uid']}".encode() in path.read_bytes():
                    os.kill(int(path.parent.name), number)

    def kill(self):
        self.signal(signal.SIGKILL)

    def place(self, port):
        numbers = {each["name"]: each["containerPort"] for each in self.pod["spec"]["containers"][0]["ports"]}
        return self.address, numbers.get(port, port)

    def exec(self, *command):
        """As `kubectl exec` does."""
        return subprocess.check_output(command, env=self.variables, text=True, timeout=SECONDS)


class Kubelet:
    def __init__(self, plane, namespace, folder):
        self.containers = {}  # every one that it has started, by its Pod's uid
        self.images = {}  # the PYTHONPATH of those that have another elf than ours
        self.endpoints = []  # the containers that the Service `elf` leads to
        self.nodes = [Node(plane, f"{namespace}-{index}") for index in range(NODES)]
        self.service_address = _loopback_address()
        self._service = Relay((self.service_address, 29600), self._route)
        self._plane, self._namespace, self._folder = plane, namespace, folder
        self._api = f"/api/v1/namespaces/{namespace}"
        folder.chmod(0o755)
        self._closed = Event()
        self._executor = ThreadPoolExecutor(1)
        self._loop = self._executor.submit(self._run)

    def check(self):
        """Raises what has stopped it, if anything has."""
        if self._loop.done():
            self._loop.result()

    def close(self):
        self._closed.set()
        self._executor.shutdown()
        for container in self.containers.values():
            container.kill()
            container.process.wait()
            print(f"--- {container.name}: {container.exit_code}\n{container.log.read_text()}")
        for each in (self._service, *self.nodes):
            each.close()
        self.check()

    def secret(self, name):
        data = self._plane.request("GET", f"{self._api}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _run(self):
        while not self._closed.wait(0.2):
            for node in self.nodes:
                node.report()
            pods = self._plane.request("GET", f"{self._api}/pods")["items"]
            self._find_endpoints(pods)
            for pod in pods:
                self._sync(pod, f"{self._api}/pods/{pod['metadata']['name']}")

    # The Service

    def _find_endpoints(self, pods):
        service = self._plane.request("GET", f"{self._api}/services/elf")
        self.endpoints = [
            self.containers[pod["metadata"]["uid"]]
            for pod in pods
            if service
            and service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            and "deletionTimestamp" not in pod["metadata"]
            and _is_ready(pod)
        ]

    def _route(self):
        if endpoints := self.endpoints:
            container = random.choice(endpoints)
            return container.place("grpc"), container.node.service_link
        return None

    # Pods

    def _sync(self, pod, path):
        metadata = pod["metadata"]
        container, deleted = self.containers.get(metadata["uid"]), "deletionTimestamp" in metadata
        if container is None:
            if not (deleted or pod["spec"].get("schedulingGates")) and (node := self._schedule(pod)):
                named = {key: metadata[key] for key in ("name", "uid")}  # and not its version, which may be past
                self._plane.request("POST", f"{path}/binding", {"metadata": named, "target": {"name": node.name}})
                self._start(Container(pod, node, self._folder / f"{metadata['uid']}.log"), path)
        elif not container.node.is_reachable:
            return
        elif container.exit_code is not None:
            if deleted:
                self._plane.request("DELETE", path, {"gracePeriodSeconds": 0})
        elif (code := container.process.poll()) is not None:
            container.kill()
            container.exit_code = code if code >= 0 else 128 - code
            self._report(pod, path, "Failed" if code else "Succeeded", terminated={"exitCode": container.exit_code})
        elif deleted and container.kill_at is None:
            container.kill_at = time.monotonic() + metadata["deletionGracePeriodSeconds"]
            container.process.terminate()
        elif deleted and time.monotonic() > container.kill_at:
            container.kill()
        elif not (deleted or _is_ready(pod)) and _probe(container):  # also after the node controller has said otherwise
            container.ready = True
            self._report(pod, path, "Running", running={})

    def _schedule(self, pod):
        """Spreads each release over the nodes, from the first on."""

        def load(node):
            running = [each.pod for each in node.containers if each.exit_code is None]
            return [_release(each) for each in running].count(_release(pod))

        return min((node for node in self.nodes if node.is_reachable), key=load, default=None)

    def _report(self, pod, path, phase, failed_init=None, **state):
        spec, ready = failed_init or pod["spec"]["containers"][0], phase == "Running"
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]}
        statuses = [{"name": spec["name"], "image": spec["image"], "ready": ready, "state": state}]
        status["initContainerStatuses" if failed_init else "containerStatuses"] = statuses
        self._plane.request("PATCH", f"{path}/status", {"status": status})

    def _start(self, container, path):
        pod = container.pod
        with container.log.open("w") as output:
            start = functools.partial(subprocess.Popen, cwd=self._folder, stdout=output, stderr=output)
            for spec in pod["spec"].get("initContainers", []):
                # Only these can run as the image's user, who may not be able to reach this Python.
                user = spec["securityContext"].get("runAsUser", IMAGE_USER) if os.geteuid() == 0 else None
                command, _ = self._prepare(container, spec, lambda folder: folder.relative_to(self._folder))
                container.process = start(command, env={"PATH": os.defpath}, user=user, group=user)
                if code := container.process.wait(SECONDS):
                    container.exit_code = code
                    self._report(pod, path, "Failed", spec, terminated={"exitCode": code})
                    break
            else:
                command, container.variables = self._prepare(container, pod["spec"]["containers"][0])
                container.process = start(command, env=container.variables)
        container.node.containers.append(container)
        self.containers[pod["metadata"]["uid"]] = container

    def _prepare(self, container, spec, spell=Path):
        """The command and its environment."""
        pod = container.pod
        places = {mount["mountPath"]: str(spell(self._mount(pod, mount))) for mount in spec.get("volumeMounts", [])}
        places |= {"0.0.0.0": container.address, "elf:29600": f"{self.service_address}:29600"}
        variables = {
            "PATH": str(Path(sys.executable).parent),
            "OMP_NUM_THREADS": "1",
            "POD_UID": pod["metadata"]["uid"],
        }
        variables["PYTHONPATH"] = self.images.get(spec["image"], os.environ.get("PYTHONPATH", ""))
        variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(container.node.api.port)}
        if pod["spec"]["enableServiceLinks"]:
            variables["ELF_PORT"] = f"tcp://{self.service_address}"

        def translate(text):
            return re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], expand(text, variables))

        for variable in spec.get("env", []):
            source = variable.get("valueFrom")
            variables[variable["name"]] = self._look_up(pod, source) if source else translate(variable.get("value", ""))
        command = [translate(word) for word in spec["command"] + spec["args"]]
        if spec["image"] in self.images:  # whose script has another entry point
            command[:1] = [sys.executable, "-m", "elf_controller"]
        return command, variables

    def _look_up(self, pod, source):
        if reference := source.get("secretKeyRef"):
            return self.secret(reference["name"])[reference["key"]]
        section, field = source["fieldRef"]["fieldPath"].split(".")
        return pod[section][field]

    def _mount(self, pod, mount):
        """As on NFS, fsGroup does nothing. A missing subPath gets its volume's mode, and the kubelet's user."""
        [volume] = [each for each in pod["spec"]["volumes"] if each["name"] == mount["name"]]
        claim = volume.get("persistentVolumeClaim")
        root = self._folder / (claim["claimName"] if claim else f"{pod['metadata']['uid']}-{volume['name']}")
        folder = root / mount.get("subPath", "")
        for each in (root, folder):
            if not each.exists():
                each.mkdir()
                each.chmod(0o777 if each is root else root.stat().st_mode)
        if source := volume.get("secret"):
            data = self.secret(source["secretName"])
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).write_text(data[item["key"]])
        if "projected" in volume:
            self._plane.write_account(folder, self._namespace, pod["spec"]["serviceAccountName"])
        return folder


def _release(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/instance"]


def _is_ready(pod):
    return ("Ready", "True") in [(each["type"], each["status"]) for each in pod["status"].get("conditions", [])]


def _probe(container):
    with suppress(OSError, grpc.RpcError):
        match container.pod["spec"]["containers"][0].get("readinessProbe"):
            case None:
                return True
            case {"grpc": {"port": port}}:
                with grpc.insecure_channel(f"{container.address}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
                    answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
                return answer.status == answer.SERVING
            case {"httpGet": {"port": port, "path": path}}:
                return fetch("http://{}:{}".format(*container.place(port)) + path)[0] == 200
    return False
