"""The elf controller and the `elf` command. Nothing here imports torch."""

from elf_controller._server.controller import Controller, create_controller

__all__ = ["Controller", "create_controller"]
