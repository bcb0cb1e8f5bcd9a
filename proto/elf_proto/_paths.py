"""Paths as people write them."""

import os


def expand_home(path: str | os.PathLike[str]) -> str:
    """A shell leaves `~` alone in quotes and in `--option=~/x`. A file that really has such a name is still found."""
    return os.fspath(path) if os.path.exists(path) else os.path.expanduser(path)
