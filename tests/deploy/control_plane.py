"""A real etcd, kube-apiserver and kube-controller-manager, on loopback."""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, suppress

from support.operating import SECONDS, until

PROGRAMS = ["etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm", "openssl"]
CONTROLLERS = [
    *("job", "statefulset", "serviceaccount", "garbage-collector"),
    *("node-lifecycle", "taint-eviction", "pod-garbage-collector"),
]
NODE_GRACE_SECONDS = 15  # of silence, after which a node is unreachable. A cluster's default is 50


def self_signed(folder, names):
    cert, key = folder / "tls.crt", folder / "tls.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", f"subjectAltName={names}", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


def _free_urls(*schemes):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in schemes]
        return [f"{scheme}://127.0.0.1:{each.getsockname()[1]}" for scheme, each in zip(schemes, sockets, strict=True)]


class ControlPlane:
    def __init__(self, folder):
        missing = [program for program in PROGRAMS if not shutil.which(program)]
        assert not missing, f"not on the PATH: {missing}; docs/development.md says how to get them"
        self._folder, self._processes = folder, []
        self._etcd, self._peer, self._url = _free_urls("http", "http", "https")
        self.address = "127.0.0.1", int(self._url.rpartition(":")[2])
        self._cert, self._key = self_signed(folder, "IP:127.0.0.1")
        self._token = secrets.token_hex()
        handler = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self._cert))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), handler)
        # Nothing is inherited, so that no command can find the cluster of whoever runs the tests.
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def start(self):
        tokens = self._folder / "tokens.csv"
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        self._configure("set-cluster", "test", f"--server={self._url}", f"--certificate-authority={self._cert}")
        self._configure("set-credentials", "test", f"--token={self._token}")
        self._configure("set-context", "test", "--cluster=test", "--user=test")
        self._configure("use-context", "test")
        self._spawn(
            "etcd",
            f"--data-dir={self._folder / 'etcd'}",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={self._peer}",
        )
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.address[1]}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--tls-cert-file={self._cert}",
            f"--tls-private-key-file={self._key}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self._url}",
            f"--service-account-key-file={self._cert}",
            f"--service-account-signing-key-file={self._key}",
        )
        until(self._is_ready)
        self._spawn(
            "kube-controller-manager",
            f"--kubeconfig={self._environment['KUBECONFIG']}",
            "--secure-port=0",
            "--leader-elect=false",
            f"--controllers={','.join(f'{name}-controller' for name in CONTROLLERS)}",
            f"--node-monitor-grace-period={NODE_GRACE_SECONDS}s",
            "--node-monitor-period=1s",
        )

    def stop(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def run(self, *command, cwd=None):
        """kubectl or helm, against this control plane."""
        return subprocess.run(command, cwd=cwd, env=self._environment, capture_output=True, text=True, timeout=SECONDS)

    def request(self, method, path, body=None):
        """The answer, or None if there is no such object."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                assert error.code == 404, f"{method} {path}: {error.read().decode()}"
            return None

    def write_account(self, folder, namespace, name):
        """The files that a kubelet gives a Pod of that service account."""
        issued = self.request("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token", {"spec": {}})
        (folder / "token").write_text(issued["status"]["token"])
        (folder / "namespace").write_text(namespace)
        shutil.copy(self._cert, folder / "ca.crt")

    def _configure(self, *args):
        self.run("kubectl", "config", *args).check_returncode()

    def _spawn(self, *command):
        with (self._folder / f"{command[0]}.log").open("w") as log:
            self._processes.append(subprocess.Popen(command, env=self._environment, stdout=log, stderr=log))

    def _is_ready(self):
        assert all(process.poll() is None for process in self._processes), f"see the logs in {self._folder}"
        with suppress(OSError, AssertionError):
            return self.request("GET", "/api/v1/namespaces/default")
        return None
