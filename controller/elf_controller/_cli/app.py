"""The entry point: the options and help of `elf` itself, and its exit codes."""

import os
import sys
from importlib import metadata
from typing import Annotated, NoReturn

import typer
from typer import Option

from elf_controller._cli import commands
from elf_controller._cli.display import show_error
from elf_proto._errors import ElfError, UsageError


def main() -> NoReturn:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_elf)
    commands.register(app)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="elf", standalone_mode=False))
    except (ElfError, OSError) as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except Exception as error:
        if os.environ.get("ELF_LOG_LEVEL") == "debug":
            raise
        _fail(f"unexpected {error!r}; ELF_LOG_LEVEL=debug shows where", 1)


def _fail(message: str, code: int) -> NoReturn:
    show_error(message)
    sys.exit(code)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"elf {metadata.version('elf-train')}")
        raise typer.Exit


def _elf(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Elastic training for PyTorch.

    Where the controller has an ELF_TOKEN, every command needs the same. Where it has TLS, ELF_TLS_CA names the
    certificate to trust.

    Exits 0 on success, 1 on failure, and 2 if the command line or a setting is wrong.
    """
