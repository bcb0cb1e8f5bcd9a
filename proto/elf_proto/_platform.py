"""Where workers can run."""

import sys

from elf_proto._errors import UsageError

_NAMES = {"darwin": "macOS", "win32": "Windows"}


def require_linux() -> None:
    """Workers and their launcher rely on Linux's socket options, signals and `prctl`."""
    if sys.platform != "linux":
        system = _NAMES.get(sys.platform, sys.platform)
        raise UsageError(f"elf trains on Linux only, and this is {system}: use a Linux container or virtual machine")
