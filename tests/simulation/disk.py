"""The checkpoint folder, in memory. A write takes time, and a writer that dies meanwhile leaves nothing."""

from contextlib import nullcontext

from elf._base import codec
from elf._state import checkpoints
from simulation.threads import current_process, sleep


def save_atomically(content, path):
    process = current_process()
    sleep(process.world.delay())
    state = codec.Encoded(content["skeleton"].encode(), content["tensors"])
    values = codec.decode(state)
    process.run.referee.saved(values)
    process.run.files[checkpoints._File(values["step"], values["run_id"], path)] = state


def list_files(_folder):
    return sorted(current_process().run.files, reverse=True)


def read(path):
    process = current_process()
    sleep(process.world.delay())
    return next(state for file, state in process.run.files.items() if file.path == path)


def FileLock(*_, **__):
    """As on a file system with no locks, which must do as well."""
    return nullcontext()
