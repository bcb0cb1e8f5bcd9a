"""elf as a user gets it: installed away from the checkout, and started in each of the usual ways."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

from elf_controller import create_controller

ROOT = Path(__file__).parents[2]
TORCHRUN = ["python", "-m", "torch.distributed.run", "--nproc-per-node", "2"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]

TRAIN = """
import sys, torch, elf

assert elf.__file__.startswith(sys.prefix), elf.__file__
model = torch.nn.Linear(1, 1, bias=False).double()
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with elf.Trainer(model, optimizer) as trainer:
    for step in trainer.steps(torch.arange(8.0).double()[:, None], batch_size=4, epochs=3, shuffle=False):
        for x in step:
            step.backward((model(x) - 3 * x).square().mean())
        optimizer.step()
        members = trainer.world_size
if trainer.is_leader:
    sys.stdout.write(f"{members} members got {model.weight.item()}\\n")
"""


def plain_weight():
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    for x in torch.arange(8.0).double().split(4) * 3:
        [gradient] = torch.autograd.grad((weight * x - 3 * x).square().mean(), weight)
        weight = weight - 0.01 * gradient
    return weight.item()


class Installation:
    """A new virtual environment that borrows our dependencies, but not our editable install."""

    def __init__(self, folder, requirement):
        self.folder = folder
        venv.create(folder / "venv", symlinks=True)
        [self.packages] = folder.glob("venv/lib/*/site-packages")
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        (folder / "train.py").write_text(TRAIN)
        flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-compile"]
        result = self.run("python", "-m", "pip", "install", *flags, requirement)
        assert result.returncode == 0, result.stderr

    def run(self, program, *args, **env):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | env
        command = [self.folder / "venv/bin" / program, *args]
        return subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=200)

    def files(self):
        paths = [path for path in self.packages.glob("elf*/**/*") if path.is_file()]
        own = [path for path in paths if path.suffix != ".pyc" and path.name not in ("RECORD", "direct_url.json")]
        return {path.relative_to(self.packages): path.read_bytes() for path in own}

    def check_trains(self, members, *command, **env):
        result = self.run(*command, "train.py", **env)
        assert result.returncode == 0, result.stderr
        [(count, weight)] = re.findall(r"(\d+) members got (\S+)", result.stdout)
        assert (int(count), float(weight)) == (members, pytest.approx(plain_weight(), abs=1e-12))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("proto", "controller", "worker"):
        shutil.copytree(ROOT / name, folder / name)
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
        subprocess.run([*git, *step], check=True)
    return folder


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source], check=True)
    return Installation(folder, *folder.glob("*.whl"))


@pytest.mark.long
def test_a_git_url_installs_the_same_as_the_wheel(source, installed, tmp_path):
    from_git = Installation(tmp_path, f"git+{source.as_uri()}")
    assert from_git.files() == installed.files()
    from_git.check_trains(1, "python")


def test_the_page_and_the_types_are_shipped(installed):
    for name in (
        "elf_controller/_server/dashboard.html",
        "elf_proto/elf.proto",
        "elf/py.typed",
        "elf_controller/py.typed",
    ):
        assert (installed.packages / name).is_file()


def test_python_alone(installed):
    installed.check_trains(1, "python")


def test_elf_run(installed):
    installed.check_trains(2, "elf", "run", "-n", "2", "--listen", "127.0.0.1:0")


@pytest.mark.long
def test_torchrun(installed):
    with create_controller(lease=60) as controller:
        installed.check_trains(2, *TORCHRUN, ELF_CONTROLLER=controller.address, ELF_INITIAL_WORKERS="2")


@pytest.mark.long
def test_torchrun_without_a_controller_is_an_error(installed):
    result = installed.run(*TORCHRUN, "train.py")
    assert result.returncode and not result.stdout
    assert re.search(r"UsageError: .*no controller is named.*ELF_CONTROLLER", result.stderr)
