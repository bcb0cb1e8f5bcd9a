"""The `elf` command. A new command goes in `commands/`."""

from elf_controller._cli.app import main

__all__ = ["main"]
