import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from simulation import stand_ins
from simulation.run import Run

SEEDS_A_TASK = 200


def play(replica_size, seeds, *, show=False):
    """Returns the faults that were dealt, and the first seed that failed, if one did."""
    faults = Counter()
    with stand_ins.installed():
        for seed in seeds:
            run = Run(seed, replica_size)
            try:
                run.play()
            except Exception:
                print(*run.world.trace(), traceback.format_exc(), sep="\n", flush=True)
                return faults, seed
            if show:
                print(*run.world.trace(), sep="\n")
            faults += run.faults.done
    return faults, None


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description="Simulates elf's protocol.")
    parser.add_argument("--runs", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="run this one alone, and print its trace")
    parser.add_argument("--replica-size", type=int, default=1, help="how many processes shard the model: 1 to 4")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many processes to use")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.seed is not None:
        sys.exit(play(arguments.replica_size, [arguments.seed], show=True)[1] is not None)
    seeds, faults, began = range(arguments.first, arguments.first + arguments.runs), Counter(), time.monotonic()
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for dealt, failed in pool.map(
            partial(play, arguments.replica_size),
            [seeds[i : i + SEEDS_A_TASK] for i in range(0, len(seeds), SEEDS_A_TASK)],
        ):
            if failed is not None:
                pool.shutdown(cancel_futures=True)
                options = f"--seed {failed} --replica-size {arguments.replica_size}"
                sys.exit(f"Seed {failed} fails. To see it again: python -m simulation {options}")
            faults += dealt
    print(", ".join(f"{kind} {count:,}" for kind, count in sorted(faults.items())))
    print(f"{len(seeds):,} runs with {faults.total():,} faults broke no promise ({time.monotonic() - began:.0f} s).")


if __name__ == "__main__":
    main()
