"""The checkpoint folder, in memory. A write takes time, and a writer that dies meanwhile leaves nothing."""

from contextlib import nullcontext

from elf._base import codec
from simulation.threads import current_process, sleep


def write_file(file, state):
    process = current_process()
    sleep(process.world.delay())
    process.run.referee.saved(codec.decode(state))
    process.run.files[file] = state


def list_files(_folder):
    return sorted(current_process().run.files, reverse=True)


def read_file(path):
    process = current_process()
    sleep(process.world.delay())
    return next(state for file, state in process.run.files.items() if file.path == path)


def FileLock(*_, **__):
    """As on a file system with no locks, which must do as well."""
    return nullcontext()
