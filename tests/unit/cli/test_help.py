"""What `elf` says about itself."""

import functools
from importlib import metadata

from support.operating import elf_in_process


def test_version_and_help(monkeypatch, capsys):
    command = functools.partial(elf_in_process, monkeypatch, capsys)
    assert command("--version") == (0, f"elf {metadata.version('elf-train')}\n", "")
    for name in ("controller", "run", "status", "events", "remove", "forget"):
        assert f"\n  {name} " in command()[1]
        code, text, _ = command(name, "-h")
        assert code == 0 and text.startswith(f"Usage: elf {name}")
