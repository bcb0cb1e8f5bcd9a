"""The `elf` command. A new command goes here."""

from elf_controller._cli.commands import main

__all__ = ["main"]
