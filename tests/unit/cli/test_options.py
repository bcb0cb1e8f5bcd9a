"""Times, paths and systems, as people give them to the commands and to `create_controller`."""

import sys

import pytest

from elf_controller import create_controller
from elf_controller._cli.client import AdminClient
from elf_controller._cli.commands import run
from elf_controller._cli.options import duration
from support.operating import certificate, elf_in_process


@pytest.mark.parametrize(
    ("text", "seconds"), [("10", 10), ("0", 0), ("1e1", 10), ("2.5s", 2.5), ("500ms", 0.5), ("2 m", 120), ("1h", 3600)]
)
def test_a_time(text, seconds):
    assert duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "-1", "inf", "nan", "10x", "1m30s"])
def test_what_is_no_time(monkeypatch, capsys, text):
    code, _, error = elf_in_process(monkeypatch, capsys, "run", f"--grace={text}", __file__)
    assert code == 2 and "--grace" in error and "such as 10, 10s" in error


def test_elf_run_takes_units_and_a_tilde(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "train.py").touch()
    seen = []
    monkeypatch.setattr(run, "launch", lambda config, own: seen.extend([config, own._settings]))
    options = ["--listen=127.0.0.1:0", "--lease=10s", "--grace=2m", "--state=~/x", "--job= b "]
    assert elf_in_process(monkeypatch, capsys, "run", *options, "~/train.py")[0] == 0
    config, settings = seen
    assert (settings.lease, config.grace, config.job, config.program) == (10, 120, "b", [f"{tmp_path}/train.py"])
    assert (tmp_path / "x").exists()


def test_a_controllers_paths_take_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ELF_TLS_CA", "~/c.pem")
    certificate(tmp_path, "c")
    with create_controller(state="~/x", tls_cert="~/c.pem", tls_key="~/c.key") as controller:
        client = AdminClient(controller.address)
        assert client.jobs("") == []
        client.close()
    assert (tmp_path / "x").exists()


@pytest.mark.parametrize(("platform", "name"), [("darwin", "macOS"), ("win32", "Windows")])
def test_elf_run_needs_linux(monkeypatch, capsys, platform, name):
    monkeypatch.setattr(sys, "platform", platform)
    code, _, error = elf_in_process(monkeypatch, capsys, "run", __file__)
    assert code == 2 and f"Linux only, and this is {name}" in error
