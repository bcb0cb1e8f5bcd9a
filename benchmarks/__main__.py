"""Runs the benchmarks: `python -m benchmarks [MEASURE ...]`, from the repository's root."""

import argparse
import os
import pkgutil
import signal
import socket
import sys
import time
from pathlib import Path

MEASURES = {
    "steady": "steady:mlps",
    "pauses": "pauses:sleeping",
    "transfer": "transfer:run",
    "checkpoint": "checkpoint:run",
    "straggler": "straggler:run",
    "controller": "controller:run",
    "mesh": "mesh:run",
    "churn": "churn:run",
    "streams": "streams:run",
    "stream-pauses": "stream_pauses:run",
    "sharded-step": "steady:sharded",
    "sharded-pauses": "pauses:sharded",
    "frameworks": "steady:frameworks",
    "gpu-step": "gpu_step:run",
    "gpu-memory": "steady:large_models",
    "gpu-faults": "faults:run",
}
CONTESTANTS = ("elf", "ddp", "torchft", "torchrun")

_FOR_A_GPU = ("gpu-step", "gpu-memory", "gpu-faults", "transfer", "sharded-step", "frameworks")
_FOR_A_CPU = tuple(name for name in MEASURES if not name.startswith("gpu-"))
_WITH_PEERS = {"steady", "pauses", "churn", "sharded-pauses"}
_TORCHFT_PYTHON = Path(".venv-torchft/bin/python")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="docs/performance.md has the method.")
    add = parser.add_argument
    add("measures", nargs="*", metavar="MEASURE", help=f"{', '.join(MEASURES)} (default: all for the device)")
    add("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    add("--trials", type=int, metavar="N", help="how often to repeat, or how many launches or faults")
    add("--seconds", type=float, metavar="S", help="for a steady heat, churn, a resting controller, or all faults")
    add("--only", default="", metavar="TEXT", help="the steady heats with this in their name, or this one pause")
    add("--plain", action="store_true", help="leave the variants of elf and DDP out of the steady step")
    add("--profile", action="store_true", help="gpu-step: find the GPU's idle time, which slows the later shapes")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--tiny", action="store_true", help="small models and sizes, to try the harness")
    add("--together", action="store_true", help="run elf and torchft through churn at the same time")
    add("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER", help="for the raw results")
    arguments = parser.parse_args()
    allowed = _FOR_A_GPU if arguments.device == "cuda" else MEASURES
    if wrong := [name for name in arguments.measures if name not in allowed]:
        parser.error(f"{wrong[0]!r} is no measure for {arguments.device}: choose from {', '.join(allowed)}")
    if any(number is not None and not number > 0 for number in (arguments.trials, arguments.seconds)):
        parser.error("--trials and --seconds must be more than 0")
    arguments.measures = arguments.measures or (_FOR_A_GPU if arguments.device == "cuda" else _FOR_A_CPU)
    if not _WITH_PEERS.intersection(arguments.measures):
        arguments.contestants = [name for name in arguments.contestants if name in ("elf", "ddp")]
    if "torchft" in arguments.contestants and not _TORCHFT_PYTHON.exists():
        parser.error("torchft is not installed: run `make bench-install`, or leave it out of --contestants")
    return arguments


def isolate(python: Path | str) -> None:
    """torchft and torchrun listen on every interface, so the run starts again where there is only loopback."""
    if os.environ.get("ELF_BENCH_ISOLATED"):
        socket.sethostname("localhost")  # the name under which they advertise themselves
        return
    os.environ["ELF_BENCH_ISOLATED"] = "1"
    script = 'ip link set lo up && exec "$@"'
    os.execvp("unshare", ["unshare", "-rnu", "sh", "-c", script, "sh", python, "-m", "benchmarks", *sys.argv[1:]])


def main() -> int:
    arguments = parse()
    if {"torchft", "torchrun"}.intersection(arguments.contestants):
        isolate(_TORCHFT_PYTHON.absolute() if "torchft" in arguments.contestants else sys.executable)

    # Only now, so that torch is not imported twice.
    import torch

    from benchmarks import arena, contestants
    from benchmarks.report import Options, Report

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trial's processes are ended
    measures = {name: f"benchmarks.{MEASURES[name]}" for name in vars(arguments).pop("measures")}
    modules = [target.partition(":")[0] for target in measures.values()]
    modules += ["elf.lightning", "elf.transformers"] if list(measures) == ["frameworks"] else []  # for a quicker start
    arena.preload([*modules, *map(contestants.module_name, arguments.contestants), "torch.distributed.run"])
    options = Options(**vars(arguments) | {"device": torch.device("cuda:0" if arguments.device == "cuda" else "cpu")})
    options.output.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__} on {options.device}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    failed = False
    for name, target in measures.items():
        report, began = Report(name, options), time.monotonic()
        with report.attempt(name):
            pkgutil.resolve_name(target)(options, report)
        report.save()
        failed |= report.failed
        print(f"\nThat took {time.monotonic() - began:.0f} s.", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
