"""Past releases of elf, each unpacked from its archive and run in processes of its own.

To add one, so that every test in tests/integration/compatibility covers it:

    git archive -o tests/data/releases/COMMIT.tar.gz COMMIT pyproject.toml proto controller worker examples deploy

An archive is never changed or removed.
"""

import os
import pickle
import subprocess
import sys
import tarfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from support.harness import DEADLINE, wait_until

TESTS = Path(__file__).parents[1]
ARCHIVES = {path.name.removesuffix(".tar.gz"): path for path in sorted(TESTS.glob("data/releases/*.tar.gz"))}

_COMMAND = """
import runpy, sys
from support.release_server import assert_imported_from

try:
    runpy.run_module("elf_controller", run_name="__main__")
finally:
    assert_imported_from({folder!r})
"""


class Release:
    """Its processes have its packages first on PYTHONPATH, and fail if they import any other copy of elf."""

    def __init__(self, archive, folder):
        self.folder, self._server = folder, None
        with tarfile.open(archive) as content:
            content.extractall(folder, filter="data")
        paths = [folder / "proto", folder / "controller", folder / "worker", TESTS]
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(("ELF", "SLURM"))}
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))

    def elf(self, *arguments):
        """What its `elf` command prints. That must succeed."""
        command = [sys.executable, "-c", _COMMAND.format(folder=str(self.folder)), *arguments]
        result = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=DEADLINE)
        assert result.returncode == 0, result.stderr
        return result.stdout

    @contextmanager
    def processes(self, folder):
        """Gives a `spawn`, which runs a function as `Cluster.spawn` does, but passes it no actor."""
        started = []

        def spawn(function, *arguments, env=None, **options):
            place = folder / f"released-{len(started)}"
            place.mkdir()
            (place / "call").write_bytes(pickle.dumps((function, arguments, options, env or {})))
            self._request(place)
            started.append(stack.enter_context(ReleasedProcess(place)))
            return started[-1]

        with ExitStack() as stack:
            yield spawn

    def _request(self, place):
        if self._server is None:
            command = [sys.executable, "-m", "support.release_server", self.folder]
            self._server = subprocess.Popen(command, env=self._environment, stdin=subprocess.PIPE, text=True)
        print(place, file=self._server.stdin, flush=True)
        wait_until(lambda: (place / "pid").exists() or self._server.poll() is not None, "a process of the release")
        assert self._server.poll() is None, "the release cannot be imported"

    def close(self):
        if self._server:
            self._server.stdin.close()
            self._server.wait(DEADLINE)


class ReleasedProcess:
    def __init__(self, place):
        self._place, self._process = place, None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pickle.loads((place / "pid").read_bytes()))

    @property
    def alive(self):
        return self._process is not None and self._process.is_running()

    @property
    def output(self):
        return (self._place / "log").read_text(errors="replace")

    def result(self):
        """What its function returned."""
        wait_until(lambda: not self.alive, f"{self._place.name} to end")
        assert (self._place / "result").exists(), f"{self._place.name} returned nothing:\n{self.output}"
        return pickle.loads((self._place / "result").read_bytes())

    def kill(self):
        if self.alive:
            with suppress(psutil.NoSuchProcess):
                self._process.kill()
        wait_until(lambda: not self.alive, f"{self._place.name} to die")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(f"--- {self._place.name}\n{self.output}")  # pytest shows this for a test that failed


def without_actor(actor, function, *arguments, **options):
    """`cluster.spawn(without_actor, function)` runs on today's code what was written for a release's `spawn`."""
    return function(*arguments, **options)
