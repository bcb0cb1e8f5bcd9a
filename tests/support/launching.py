"""Small scripts for `elf run`, which speak the protocol and need no torch."""

from pathlib import Path

OWN = ("--listen", "127.0.0.1:0", "--lease", 600)  # fake workers send no heartbeats
PRELUDE = f"""
import json, os, pathlib, signal, sys, time
RANK = int(os.environ["LOCAL_RANK"])
HERE = pathlib.Path(__file__).parent
sys.path.append({str(Path(__file__).parents[1])!r})

def join():
    from elf_proto._name_socket import tell_launcher
    from support.operating import FakeWorker
    env = os.environ
    tell_launcher(f"w{{RANK}}")
    return FakeWorker(env["ELF_CONTROLLER"], f"w{{RANK}}", env["ELF_JOB"], int(env["ELF_INITIAL_WORKERS"]))

def idle():
    print("ready", os.getpid())
    for _ in range(2000):
        time.sleep(0.05)

def until(condition):
    from support.operating import until
    until(condition)

def await_file(name):
    until((HERE / name).exists)
"""
