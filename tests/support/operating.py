"""For the tests of the command, the launcher, security and monitoring. Nothing here imports torch."""

import json
import os
import queue
import re
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from contextlib import closing, suppress
from pathlib import Path

import grpc

from elf_controller import _cli
from elf_controller._cli.client import AdminClient, NotFound
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client

ELF = [sys.executable, "-m", "elf_controller"]
HOSTILE = '<img src=x onerror=alert(1)> [red]"a\\b" $(id) é'
SECONDS = 90


def until(condition):
    """Waits for `condition()` to be true, and returns its value."""
    deadline = time.monotonic() + SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def elf(*args, **env):
    return subprocess.run(
        [*ELF, *map(str, args)], env=os.environ | env, capture_output=True, text=True, timeout=SECONDS
    )


def elf_in_process(monkeypatch, capsys, *args):
    """Runs `elf` in this process, and returns its exit code, output and error."""
    monkeypatch.setattr(sys, "argv", ["elf", *args])
    capsys.readouterr()
    try:
        _cli.main()
    except SystemExit as end:
        return end.code or 0, *capsys.readouterr()


def job_info(address, job="default"):
    with closing(AdminClient(address)) as client, suppress(NotFound):
        return client.jobs(job)[0]
    return pb.JobInfo()


def fetch(url, context=None, **headers):
    """The status and the text of a GET."""
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        response = urllib.request.build_opener(*handlers).open(
            urllib.request.Request(url, headers=headers), None, SECONDS
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def certificate(folder, name):
    """A self-signed one for 127.0.0.1, and its key."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True, timeout=SECONDS)
    return cert, key


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Background:
    """The `elf` command, left running, with its output and error in one list of lines."""

    def __init__(self, *args, env=None, program=ELF, **popen):
        self.process = subprocess.Popen(
            [*program, *map(str, args)],
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            **popen,
        )
        self.lines = []
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.process.stdout), daemon=True)
        self._reader.start()

    @property
    def output(self):
        return "".join(self.lines)

    def expect(self, pattern, count=1):
        """Waits until the output has that many matches, and returns them."""
        until(lambda: len(re.findall(pattern, self.output)) >= count or not self._reader.is_alive())
        found = re.findall(pattern, self.output)
        assert len(found) >= count, self.output
        return found

    def address(self):
        return self.expect(r"listening +address=(\S+)")[0]

    def json_lines(self):
        return [json.loads(line) for line in self.lines if line.startswith("{")]

    def wait(self):
        code = self.process.wait(SECONDS)
        self._reader.join(SECONDS)
        return code

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.wait()
        self.process.stdout.close()
        print(self.output)


class FakeWorker:
    """Speaks a worker's side of the protocol over a real stream, and reports whatever the test tells it to."""

    def __init__(self, address, name, job="default", initial_workers=1, total_steps=0, phase=None):
        self.status, self.telemetry = pb.Status(phase=pb.Status.WAITING), pb.Telemetry()
        self.orders = pb.Orders()
        self._client, self._reports, self._lock = Client(address), queue.SimpleQueue(), threading.RLock()
        hello = pb.Hello(job=job, worker=uuid.uuid4().hex, name=name, host="node", phase=phase)
        hello.initial_workers, hello.total_steps = initial_workers, total_steps
        self._reports.put(pb.Report(hello=hello, status=self.status))
        self._call = self._client.stub.Attend(iter(self._reports.get, None), metadata=self._client.metadata)
        self._obey(next(self._call))
        threading.Thread(target=self._listen, daemon=True).start()

    def report(self, step=None, phase=None, **telemetry):
        with self._lock:
            if step is not None:
                self.status.step = self.status.ballots = self.status.shard = step
            if phase is not None:
                self.status.phase = phase
            self.telemetry.MergeFrom(pb.Telemetry(**telemetry))
            self._reports.put(pb.Report(status=self.status, telemetry=self.telemetry))

    def wait_for_rank(self):
        until(lambda: self.status.generation)
        return self

    def finish(self):
        self.wait_for_rank().report(phase=pb.Status.ENDED)
        until(lambda: self.orders.verdict.kind == pb.Verdict.FINISH)

    def quit(self, cause=None, reason="it had enough"):
        with self._lock:
            self.status.failure.CopyFrom(pb.Failure(cause=cause, reason=reason))
            self.report(phase=pb.Status.GONE)
        until(lambda: self.orders.HasField("dismissal"))

    def close(self):
        self._reports.put(None)
        self._call.cancel()
        self._client.close()

    def _listen(self):
        with suppress(grpc.RpcError):
            for orders in self._call:
                self._obey(orders)

    def _obey(self, orders):
        with self._lock:
            self.orders, status = orders, self.status
            if status.phase in (pb.Status.ENDED, pb.Status.GONE):
                return
            if orders.verdict.seat.generation > status.generation:
                status.generation, status.holder = orders.verdict.seat.generation, True
                self.report(phase=pb.Status.RUNNING)
            if orders.fence:
                self.report(phase=pb.Status.HELD)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
