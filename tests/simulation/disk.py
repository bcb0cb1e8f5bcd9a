"""The checkpoint folder, in memory. A write takes time, and a writer that dies meanwhile leaves nothing."""

from contextlib import nullcontext

from elf._base import codec
from elf_proto._checkpoints import newest_first
from simulation.threads import current_process, sleep


def write_file(file, state):
    process = current_process()
    sleep(process.world.delay())
    process.run.referee.saved(codec.decode(state))
    process.run.files[file] = state


def list_files(_folder):
    return sorted(current_process().run.files, reverse=True)


def has_shard(path, rank):
    return rank in current_process().run.shards[path]


def write_shard(path, state, rank, _size):
    process = current_process()
    sleep(process.world.delay())
    process.run.referee.saved(codec.decode(state))
    process.run.shards[path][rank] = state


def publish(path, size):
    run, (file,) = current_process().run, newest_first(path.parent, [path.name])
    if is_last := len(run.shards[path]) == size and file not in run.files:
        run.files[file] = None
    return is_last


def read_file(path, _checked=None):
    process = current_process()
    sleep(process.world.delay())
    if shards := process.run.shards.get(path):
        return shards[process.shard]
    return next(state for file, state in process.run.files.items() if file.path == path)


def FileLock(*_, **__):
    """As on a file system with no locks, which must do as well."""
    return nullcontext()
