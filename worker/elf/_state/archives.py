"""Reading a file of `torch.save`, and telling a damaged one from a failing disk."""

import errno
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from elf_proto._errors import CheckpointError

_FAILED_CALL = re.compile(r"unable to (open|stat|mmap) ")  # torch reports these as a RuntimeError


class Damaged(Exception):
    """The file can be read, and its content is bad."""


def load_archive(path: Path) -> Any:
    """Its checksums reveal damage, and loading it runs no code."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        if entry := archive.testzip():
            raise Damaged(f"{entry} fails its checksum")
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


@contextmanager
def as_damage() -> Iterator[None]:
    """Whatever goes wrong in reading becomes `Damaged`, or an `OSError` if it is the disk's fault."""
    handled = sys.exception()  # by some caller, which makes it the context of whatever is raised here
    try:
        yield
    except (CheckpointError, Damaged, MemoryError):
        raise
    except Exception as error:  # a damaged archive or pickle can raise almost anything
        raise _disk_error(error, handled) or Damaged(str(error).partition("\n")[0]) from None


def _disk_error(error: Exception, handled: BaseException | None) -> OSError | None:
    """The failed system call behind `error`, if there is one. zipfile and torch hide it behind errors of their own."""
    if isinstance(error, RuntimeError) and _FAILED_CALL.match(str(error)):
        return OSError(errno.EIO, str(error).partition("\n")[0])
    cause = error if isinstance(error, OSError) else error.__context__
    # EINVAL comes from a seek to where a damaged directory points.
    if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL) and cause is not handled:
        return OSError(cause.errno, cause.strerror)
    return None
