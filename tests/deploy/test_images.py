"""The Dockerfiles' install steps, run without Docker."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pip
import pytest

from support.operating import SECONDS, fetch

pytestmark = pytest.mark.deploy

ROOT = Path(__file__).parents[2]


def instructions(name, kind):
    return re.findall(rf"^{kind} (.*)", (ROOT / "deploy" / name).read_text().replace("\\\n", ""), re.M)


@pytest.fixture
def context(tmp_path):
    """What .dockerignore lets through."""
    folder = tmp_path / "src"
    folder.mkdir()
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def run_python_steps(name, context, root, flags=""):
    steps = [step for step in instructions(name, "RUN") if step.startswith("python ")]
    assert steps
    for step in steps:
        step = re.sub(r"/opt/elf|/src", lambda match: f"{root}{match[0]}", step)
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        subprocess.run(f"{step} {flags}", shell=True, check=True, cwd=context, env=os.environ | {"PATH": path})


def test_the_controller_serves_without_torch(context, tmp_path):
    run_python_steps("controller.Dockerfile", context, tmp_path)
    shutil.rmtree(context)
    assert not [path for name in ("torch", "numpy") for path in tmp_path.glob(f"opt/elf/lib/*/site-packages/{name}")]

    [[program], args] = (json.loads(instructions("controller.Dockerfile", kind)[0]) for kind in ("ENTRYPOINT", "CMD"))
    args = [re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", arg).replace("/state", str(tmp_path)) for arg in args]
    options = {"env": {"PATH": str(tmp_path / "opt/elf/bin"), "ELF_TOKEN": "secret"}, "cwd": tmp_path, "text": True}
    with subprocess.Popen([program, *args], stderr=subprocess.PIPE, **options) as controller:
        try:
            said = dict(re.findall(r"(\w+)=(\S+)", controller.stderr.readline()))
            status = subprocess.check_output([program, "status", "--json", "--controller", said["address"]], **options)
            assert json.loads(status) == {"jobs": []}
            for page in ("", "metrics"):
                assert fetch(said["dashboard"] + page, Authorization="Bearer secret")[0] == 200
        finally:
            controller.terminate()
        assert controller.wait(SECONDS) == 0


def test_the_workers_image_gets_the_whole_package(context, tmp_path):
    # Without its dependencies, which are gigabytes.
    run_python_steps("worker.Dockerfile", context, tmp_path, f"--no-deps --target {tmp_path / 'site'}")
    check = "import elf; print(elf.__file__, elf.Trainer.__name__)"
    found = subprocess.check_output([sys.executable, "-c", check], cwd=tmp_path / "site", text=True)
    assert found.split() == [str(tmp_path / "site/elf/__init__.py"), "Trainer"]


def test_the_workers_image_installs_on_a_base_whose_python_is_the_systems(context, tmp_path):
    # Such a Python is in no virtual environment, and has this marker beside its standard library.
    base = tmp_path / "base"
    library = base / Path(os.__file__).parent.relative_to(sys.base_prefix)
    library.mkdir(parents=True)
    for path in Path(os.__file__).parent.iterdir():
        if path.name not in ("EXTERNALLY-MANAGED", "site-packages"):
            (library / path.name).symlink_to(path)
    (library / "EXTERNALLY-MANAGED").touch()
    (base / "pip").symlink_to(Path(pip.__file__).parent)

    def install(**env):
        [step] = [step for step in instructions("worker.Dockerfile", "RUN") if step.startswith("python ")]
        arguments = [*step.replace("/src", str(context)).split()[1:], "--no-deps", "--ignore-installed"]
        env = os.environ | {"PYTHONHOME": str(base), "PIP_BREAK_SYSTEM_PACKAGES": "0"} | env
        command = [Path(sys.executable).resolve(), *arguments]
        return subprocess.run(command, cwd=base, env=env, capture_output=True, text=True, timeout=300)

    assert "externally-managed-environment" in install().stderr
    result = install(**dict(setting.split("=") for setting in instructions("worker.Dockerfile", "ENV")))
    assert result.returncode == 0, result.stderr
    assert list(base.glob("**/bin/elf"))
