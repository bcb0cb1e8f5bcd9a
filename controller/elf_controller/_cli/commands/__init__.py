"""One file for each command: a function whose parameters are its options and whose docstring is its help."""

import typer

from elf_controller._cli.commands import checkpoints, controller, events, forget, remove, run, stacks, status


def register(app: typer.Typer) -> None:
    """In the order in which the help lists them."""
    app.command(context_settings={"allow_interspersed_args": False})(run.run)
    for command in (controller.controller, status.status, events.events, stacks.stacks, remove.remove, forget.forget):
        app.command()(command)
    app.command()(checkpoints.checkpoints)
