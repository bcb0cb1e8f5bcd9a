"""The elf controller and the `elf` command. Nothing here imports torch."""

from elf_controller._server.server import Controller, create_controller

__all__ = ["Controller", "create_controller"]
