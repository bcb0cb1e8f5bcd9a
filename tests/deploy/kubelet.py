"""Stands in for one namespace's scheduler, kubelet and Service network.

Each Pod's own command, arguments and environment run as a process. With no container around it, three things are
translated: a mount's path to a folder, a Service's name to a loopback address, and 0.0.0.0 to that address.
"""

import base64
import os
import random
import re
import signal
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.operating import fetch


def expand(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


class Container:
    def __init__(self, pod, process, log):
        self.pod, self.process, self.log = pod, process, log
        self.ready = False
        self.exit_code = None
        self.kill_at = None

    def kill(self):
        """All of its processes, each of which may have a session of its own."""
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"POD_UID={self.pod['metadata']['uid']}".encode() in path.read_bytes():
                    os.kill(int(path.parent.name), signal.SIGKILL)


class Kubelet:
    def __init__(self, plane, namespace, folder):
        self.containers = {}  # every one that it has started, by its Pod's uid
        self.service_address = "127.{}.{}.{}".format(*random.SystemRandom().choices(range(1, 255), k=3))
        self._plane, self._api, self._folder = plane, f"/api/v1/namespaces/{namespace}", folder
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
            print(f"--- {container.pod['metadata']['name']}: {container.exit_code}\n{container.log.read_text()}")
        self.check()

    def secret(self, name):
        data = self._plane.request("GET", f"{self._api}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _run(self):
        while not self._closed.wait(0.2):
            for pod in self._plane.request("GET", f"{self._api}/pods")["items"]:
                self._sync(pod, f"{self._api}/pods/{pod['metadata']['name']}")

    def _sync(self, pod, path):
        metadata = pod["metadata"]
        container, deleted = self.containers.get(metadata["uid"]), "deletionTimestamp" in metadata
        if container is None:
            if not (deleted or pod["spec"].get("schedulingGates")):
                self._plane.request("POST", f"{path}/binding", {"metadata": metadata, "target": {"name": "stand-in"}})
                self.containers[metadata["uid"]] = self._start(pod)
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
        elif not (deleted or container.ready) and self._probe(pod["spec"]["containers"][0]):
            container.ready = True
            self._report(pod, path, "Running", running={})

    def _report(self, pod, path, phase, **state):
        [spec], ready = pod["spec"]["containers"], phase == "Running"
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [{"name": spec["name"], "image": spec["image"], "ready": ready, "state": state}],
        }
        self._plane.request("PATCH", f"{path}/status", {"status": status})

    def _start(self, pod):
        [spec], uid = pod["spec"]["containers"], pod["metadata"]["uid"]
        places = {mount["mountPath"]: str(self._mount(pod, mount)) for mount in spec["volumeMounts"]}
        places["0.0.0.0"] = self.service_address
        variables = {"PATH": str(Path(sys.executable).parent), "OMP_NUM_THREADS": "1", "POD_UID": uid}
        for service in self._plane.request("GET", f"{self._api}/services")["items"]:
            places |= self._routes(service)
            if pod["spec"]["enableServiceLinks"]:
                variables[f"{service['metadata']['name'].upper()}_PORT"] = f"tcp://{self.service_address}"

        def translate(text):
            return re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], expand(text, variables))

        for variable in spec["env"]:
            source = variable.get("valueFrom")
            variables[variable["name"]] = self._look_up(pod, source) if source else translate(variable.get("value", ""))
        command, log = [translate(word) for word in spec["command"] + spec["args"]], self._folder / f"{uid}.log"
        with log.open("w") as output:
            process = subprocess.Popen(command, env=variables, cwd=self._folder, stdout=output, stderr=output)
        return Container(pod, process, log)

    def _look_up(self, pod, source):
        if reference := source.get("secretKeyRef"):
            return self.secret(reference["name"])[reference["key"]]
        section, field = source["fieldRef"]["fieldPath"].split(".")
        return pod[section][field]

    def _mount(self, pod, mount):
        [volume] = [each for each in pod["spec"]["volumes"] if each["name"] == mount["name"]]
        claim = volume.get("persistentVolumeClaim")
        name = claim["claimName"] if claim else f"{pod['metadata']['uid']}-{volume['name']}"
        folder = self._folder / name / mount.get("subPath", "")
        folder.mkdir(parents=True, exist_ok=True)
        if source := volume.get("secret"):
            data = self.secret(source["secretName"])
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                (folder / item["path"]).write_text(data[item["key"]])
        return folder

    def _routes(self, service):
        selector = ",".join(f"{key}={value}" for key, value in service["spec"]["selector"].items())
        return {
            f"{service['metadata']['name']}:{port['port']}": self._address(
                pod["spec"]["containers"][0], port["targetPort"]
            )
            for pod in self._plane.request("GET", f"{self._api}/pods?labelSelector={selector}")["items"]
            for port in service["spec"]["ports"]
        }

    def _address(self, spec, port):
        numbers = {each["name"]: each["containerPort"] for each in spec["ports"]}
        return f"{self.service_address}:{numbers.get(port, port)}"

    def _probe(self, spec):
        with suppress(OSError, grpc.RpcError):
            match spec.get("readinessProbe"):
                case None:
                    return True
                case {"grpc": {"port": port}}:
                    with grpc.insecure_channel(self._address(spec, port), [("grpc.enable_http_proxy", 0)]) as channel:
                        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
                    return answer.status == answer.SERVING
                case {"httpGet": {"scheme": scheme, "port": port, "path": path}}:
                    url = f"{scheme.lower()}://{self._address(spec, port)}{path}"
                    return fetch(url, ssl._create_unverified_context())[0] == 200  # nor does a kubelet verify
        return False
