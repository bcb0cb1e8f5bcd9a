"""Writing a file so that a reader finds all of it or none of it, also after a power cut or on a disk that falters."""

import errno
import fcntl
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch

from elf._base import forks
from elf_proto._errors import UsageError

_T = TypeVar("_T")
Dump = Callable[[Any, BinaryIO], object]  # in place of torch.save

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

_LASTING = (*NO_ROOM, errno.EACCES, errno.EPERM, errno.EROFS, errno.EFBIG, errno.ENOTDIR, errno.EISDIR)
_PAUSES = (0.05, 0.25, 1.0, 4.0)
_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial")
_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]+:/")  # a Path has made one slash of the two
_STALE_SECONDS = 600.0
_WATCH_SECONDS = 1.0


def local_path(option: str, value: object) -> Path:
    """The absolute path that the user has given for `option`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise UsageError(f"{option} must be a path, not {value!r}")
    if not text.strip():
        raise UsageError(f"{option} is empty ({text!r}): is a variable unset? For the current folder, pass '.'")
    if _URL.match(text):
        raise UsageError(f"{option} is a URL ({text}), but elf writes to file systems only: mount it, and pass a path")
    if "\0" in text:
        raise UsageError(f"{option} has a null character: {text!r}")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise UsageError(f"{option} is {text}, but that home folder is not known") from None


def patiently(operation: Callable[[], _T]) -> _T:
    """Tries again for some seconds after an error that may pass, as EIO and ESTALE do on a network file system."""
    for pause in _PAUSES:
        try:
            return operation()
        except OSError as error:
            if error.errno in _LASTING:
                raise
        time.sleep(pause)
    return operation()


def save_atomically(value: Any, path: Path, dump: Dump | None = None) -> None:
    """What dead writers have left in that folder goes first, if it is old or its room is needed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stale = time.time() - _STALE_SECONDS
    remove_unless_locked(partial for partial, (_, written) in partial_files(path.parent).items() if written < stale)
    try:
        patiently(lambda: save_once(value, path, partial_path(path), dump))
    except OSError as error:
        if error.errno not in NO_ROOM or not _make_room(path.parent):
            raise
        patiently(lambda: save_once(value, path, partial_path(path), dump))
    patiently(lambda: sync_folder(path.parent))


def partial_path(path: Path) -> Path:
    """A new name beside it, under which a file is swept up if its writer dies."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def partial_files(folder: Path) -> dict[Path, tuple[int, float]]:
    """Those that can be seen, with the size of each and when it was last written to."""
    found = {}
    with suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):
            with suppress(OSError):
                status = (folder / name).stat()
                found[folder / name] = status.st_size, status.st_mtime
    return found


def remove_unless_locked(partials: Iterable[Path]) -> bool:
    """A writer holds a lock on its partial file for as long as it lives. Says whether any was removed."""
    removed = False
    for partial in partials:
        with suppress(OSError):
            with partial.open("rb") as file:
                locked = not _try_lock(file.fileno(), fcntl.LOCK_SH)
            if not locked:
                partial.unlink()
                removed = True
    return removed


def _make_room(folder: Path) -> bool:
    """A file that grows has a live writer too: one of an older release, or whose locks do not reach this host."""
    if not (before := partial_files(folder)):
        return False
    time.sleep(_WATCH_SECONDS)
    after = partial_files(folder)
    removed = remove_unless_locked(partial for partial, seen in before.items() if after.get(partial) == seen)
    return removed or bool(before.keys() - after.keys())  # another member may have been quicker


def _try_lock(descriptor: int, kind: int) -> bool:
    """False if another holds it. On a file system with no locks, none does."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def save_once(value: Any, path: Path, partial: Path, dump: Dump | None = None) -> None:
    """Writes `partial`, and moves it to `path`."""
    try:
        with partial.open("wb") as file, forks.withheld(file.fileno()):
            _try_lock(file.fileno(), fcntl.LOCK_EX)
            (dump or torch.save)(value, file)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind an error of its own
            # A copy: the original would close a cycle, which keeps `value` in memory until a full collection.
            raise OSError(*error.__context__.args) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
