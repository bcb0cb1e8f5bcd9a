"""Forks a past release's processes, so that torch is imported once. It must not import the rest of tests/support.

Each line of its input names a folder that holds a pickled `call`. The process adds its `log`, `pid` and `result`.
"""

import gc
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

PACKAGES = ("elf", "elf_controller", "elf_proto")


def assert_imported_from(folder):
    files = [module.__file__ for name, module in list(sys.modules.items()) if name.partition(".")[0] in PACKAGES]
    strangers = [file for file in files if not Path(file).resolve().is_relative_to(Path(folder).resolve())]
    assert files and not strangers, f"elf was to come from {folder}, but this process has {strangers}"


def _publish(value, path):
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.rename(path)


def _run(place, release):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    log = os.open(place / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _publish(os.getpid(), place / "pid")
    try:
        function, arguments, options, environment = pickle.loads((place / "call").read_bytes())
        os.environ.update(environment)
        result = function(*arguments, **options)
        assert_imported_from(release)
        _publish(result, place / "result")
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)


def _serve(release):
    import torch
    import torch._dynamo  # every optimizer imports this

    import elf  # noqa: F401

    assert_imported_from(release)
    torch.set_num_threads(1)
    gc.freeze()  # a collection would copy every inherited page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    for line in sys.stdin:
        if os.fork() == 0:
            _run(Path(line.removesuffix("\n")), release)


if __name__ == "__main__":
    _serve(sys.argv[1])
