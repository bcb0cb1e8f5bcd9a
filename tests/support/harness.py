"""Real worker processes for tests, with faults at exact places.

    def loop(actor):                                  # at module level, so that it can be pickled
        with elf.Trainer(model, optimizer) as trainer:
            for step in trainer.steps(...):
                for x, y in step:
                    actor.at("inside", step.index, trainer)
                    ...
        return model.state_dict()

    a = cluster.spawn(loop, script={("inside", 3): kill})
    a.result()

Processes are forked from a server that has imported torch, so each starts in milliseconds.
"""

import functools
import gc
import io
import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from unittest import mock

import torch

import elf
from elf._protocol.member import Outcome
from elf._sync import buckets
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from support import fake_nccl
from support.devices import FAKE_NCCL

DEADLINE = 120


def wait_until(condition, what="the condition", timeout=DEADLINE):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.005)
    return value


# In the worker's process


class Actor:
    """Runs a script, which maps (place, step) to an action `(actor, trainer or worker)`. Each action runs once."""

    def __init__(self, name, device, script, pipe):
        self.name, self._script, self._pipe = name, dict(script), pipe
        self.on_fake_nccl = device == FAKE_NCCL
        self.device = torch.device("cpu" if self.on_fake_nccl else device)

    def at(self, place, step, member=None):
        if action := self._script.pop((place, step), None):
            self.tell("at", (place, step))
            return action(self, member)
        return None

    def is_resumed(self):
        """Whether the test has called `Process.resume`, and no `pause` has used that up."""
        return self._pipe.poll()

    def tell(self, kind, value=None):
        buffer = io.BytesIO()
        torch.save((kind, value), buffer)
        self._pipe.send_bytes(buffer.getvalue())


def kill(actor, member):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(actor, member):
    os.kill(os.getpid(), signal.SIGSTOP)


def terminate(actor, member):
    """SIGTERM to itself. It then waits for the go, so that it leaves within two steps."""
    os.kill(os.getpid(), signal.SIGTERM)
    await_go(actor, member)


def leave(actor, member):
    member.leave()
    await_go(actor, member)


def await_go(actor, member):
    """Holds the job until a join or a leave is ready, so that a short job cannot end before it."""
    wait_until(lambda: (state := protocol_state(member)).go or state.disband or state.outcome, "a go")


def session_of(member):
    """Of a Trainer or a Worker."""
    return member._participant if isinstance(member, elf.Trainer) else member._session


def protocol_state(member):
    return session_of(member)._member


def is_evicted(member):
    return protocol_state(member).outcome is Outcome.EVICTED


def pause(actor, member):
    """Holds this worker until the test calls `Process.resume`."""
    assert actor._pipe.poll(DEADLINE), "the test never resumed this worker"
    actor._pipe.recv_bytes()


def await_workers(count):
    """An action that holds the job until it has `count` workers, or is about to. For a return, whose time is open."""
    return functools.partial(_await_workers, count)


def _await_workers(count, actor, member):
    def ready():
        state = protocol_state(member)
        return state.phase == pb.Status.RUNNING and (state.go or state.assignment).size == count

    wait_until(ready, f"{count} workers")


class Trap:
    """An action that puts another inside elf: `action` runs before a call of `owner.method`, after `skip` others."""

    def __init__(self, owner, method, action, skip=0):
        self._owner, self._method, self._action, self._skip = owner, method, action, skip

    def __call__(self, actor, member=None):
        original, calls = getattr(self._owner, self._method), itertools.count()

        def trapped(*arguments, **options):
            if next(calls) == self._skip:
                actor.tell("at", ("trap", self._method))
                self._action(actor, member)
            return original(*arguments, **options)

        setattr(self._owner, self._method, trapped)


def use_several_buckets(actor):
    """So that on the CPU too, gradients go through the back end during the backward pass."""
    buckets.BUCKET_BYTES = 128


def prepared(actor, actions, function, *arguments, **options):
    """`spawn(prepared, [trap], train)` runs those actions before the worker has joined."""
    for action in actions:
        action(actor)
    return function(actor, *arguments, **options)


def _main(function, arguments, options, actor, environment, log):
    gc.freeze()  # a collection would copy every inherited page, and hold up the heartbeats meanwhile
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.setpgid(0, 0)
    os.chdir(log.parent)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader, as in a user's script
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    if actor.on_fake_nccl:
        fake_nccl.install()
    try:
        actor.tell("result", function(actor, *arguments, **options))
        if "RANK" in environment and actor.device.type == "cuda" and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()  # this process exits at once, and NCCL may still be sending
    except BaseException as error:
        traceback.print_exc()
        actor.tell("error", error)
        sys.exit(error.code if isinstance(error, SystemExit) else 1)


# In the test's process


class Process:
    def __init__(self, name, process, pipe, log):
        self.name, self.pid = name, process.pid
        self._process, self._pipe, self._log, self._messages = process, pipe, log, []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            while True:
                data = io.BytesIO(self._pipe.recv_bytes())
                self._messages.append(torch.load(data, map_location="cpu", weights_only=False))
        except (EOFError, OSError):
            pass

    def told(self, kind):
        """The values that it has told under `kind` so far."""
        return [value for each, value in list(self._messages) if each == kind]

    def wait_for(self, kind, condition=lambda value: True):
        def found():
            alive = self._reader.is_alive()
            values = [value for value in self.told(kind) if condition(value)]
            assert values or alive, f"{self.name} ended without telling {kind!r}"
            return values

        return wait_until(found, f"{self.name} to tell {kind!r}")[0]

    def reached(self, place, step):
        """Waits until its script's action there has begun."""
        self.wait_for("at", lambda value: value == (place, step))

    def resume(self):
        self._pipe.send_bytes(b"")

    def signal(self, number):
        os.kill(self.pid, number)

    @property
    def alive(self):
        return self._process.is_alive()

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def exit_code(self):
        self._process.join(DEADLINE)
        assert self._process.exitcode is not None, f"{self.name} is still running"
        self._reader.join(DEADLINE)
        return self._process.exitcode

    def result(self):
        """What its function returned. It must have exited with 0."""
        code = self.exit_code()
        assert code == 0 and self.told("result"), f"{self.name} exited with {code}: {self.told('error')!r}"
        return self.told("result")[0]

    def error(self):
        """What its function raised."""
        self.exit_code()
        assert self.told("error"), f"{self.name} raised nothing"
        return self.told("error")[0]


@functools.cache
def _fork_server(modules):
    """One for each set of modules, so that only a framework's tests pay for importing it, and only once."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(list(modules))
    return server


class Cluster:
    """A controller, on a thread unless an address is given, and the worker processes of its job."""

    def __init__(self, folder, device="cpu", lease=10.0, address=None, preload=()):
        self.folder, self.device, self.processes = folder, device, []
        self.controller = None if address else elf.create_controller(lease=lease)
        self.address = address or self.controller.address
        self._context = multiprocessing.get_context("forkserver")
        self._server = _fork_server(("torch", "torch._dynamo", "torch.distributed.fsdp", "elf", "pytest", *preload))

    def spawn(self, function, *arguments, name=None, script=None, initial_workers=1, env=None, **options):
        """Runs `function(actor, *arguments, **options)` in a process, with the job named in its environment."""
        name = name or f"w{len(self.processes)}"
        environment = {
            "ELF_CONTROLLER": self.address,
            "ELF_NAME": name,
            "ELF_INITIAL_WORKERS": str(initial_workers),
            # These let several NCCL ranks share one GPU.
            "NCCL_HOSTID": f"{name}-{len(self.processes)}",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
        } | (env or {})
        ours, theirs = self._context.Pipe()
        actor, log = Actor(name, self.device, script or {}, theirs), self.folder / f"{len(self.processes)}.log"
        process = self._context.Process(target=_main, args=(function, arguments, options, actor, environment, log))
        with mock.patch.object(
            multiprocessing.forkserver, "connect_to_new_process", self._server.connect_to_new_process
        ):
            process.start()
        theirs.close()
        self.processes.append(Process(name, process, ours, log))
        return self.processes[-1]

    def start(self, function, scripts, *arguments, **options):
        """The job's first workers, one for each script, ranked in that order."""
        processes = []
        for script in scripts:
            process = self.spawn(function, *arguments, script=script, initial_workers=len(scripts), **options)
            wait_until(lambda p=process: p.name in self.workers() or not p.alive, f"{process.name} to say hello")
            processes.append(process)
        return processes

    def call(self, method, request):
        with closing(Client(self.address)) as client:
            return getattr(client.stub, method)(request, timeout=DEADLINE, wait_for_ready=True)

    def job(self):
        jobs = self.call("ListJobs", pb.ListJobsRequest()).jobs
        return jobs[0] if jobs else pb.JobInfo()

    def workers(self):
        return {worker.name: worker for worker in self.job().workers}

    def events(self, *kinds):
        events = self.call("ListEvents", pb.ListEventsRequest()).events
        return [event for event in events if not kinds or event.kind in kinds]

    def alerts(self, cause):
        return [event for event in self.events("error") if event.cause == cause]

    def failures(self):
        return [(event.worker, event.cause) for event in self.events("failure")]

    def close(self):
        for process in self.processes:
            process._process.kill()
        for process in self.processes:
            process._process.join(DEADLINE)
            process._reader.join(DEADLINE)
            process._pipe.close()
            print(f"--- {process.name}\n{process.output}")  # pytest shows this for a test that failed
        if self.controller:
            self.controller.stop()


class ControllerProcess:
    """A real `elf controller` with a state file, which can be killed and started again at the same address."""

    def __init__(self, folder, lease):
        self.address, self.state = f"127.0.0.1:{lasting_port()}", folder / "state.db"
        self._log = folder / "controller.log"
        options = ["--listen", self.address, "--state", self.state, "--lease", str(lease)]
        self._command = [sys.executable, "-m", "elf_controller", "controller", *options]
        self._process = None

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def start(self):
        """Returns once it listens."""
        with self._log.open("a") as log:
            begin = log.tell()
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log)

        def listens():
            assert self._process.poll() is None, self.output
            return b"listening" in self._log.read_bytes()[begin:]

        wait_until(listens, "the controller to listen")
        return self

    def kill(self):
        self._process.kill()
        self._process.wait(DEADLINE)


def lasting_port():
    """Below the range that the kernel hands out, so that no connection takes it while its owner is down."""
    for port in random.SystemRandom().sample(range(10_000, 16_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")
