"""A seeded simulator: the shipped `Trainer`, `Worker` and `Job`, in a world of made-up time, threads and networks.

    python -m simulation --runs 1000   (with tests/ on the path)
    python -m simulation --seed 17     prints that run's trace

Each worker runs a user's program from `programs`, and under it all of the SDK. `stand_ins` replaces only its I/O and
time, by `threads`, `sockets`, `rpc`, `backend` and `disk`. `controller` is the shell around the real `Job`. `faults`
does the damage, and `referee` checks the promises with what `observer` shows it. A lease is one second.
"""
