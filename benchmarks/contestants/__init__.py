"""One module for each contestant, with two functions.

`coordinate(pipe, terms)` runs its coordinator and sends the address. `train(rig, seat)` is its training loop as a user
would write it, and yields after each committed step.
"""

import importlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.arena import Arena


@dataclass(frozen=True)
class Terms:
    folder: Path
    workers: int  # at the start
    fewest: int  # with which training goes on
    lease: float


@dataclass(frozen=True)
class Seat:
    terms: Terms
    address: str
    number: int = 0  # from `terms.workers` up for those that join later
    shuffle: bool = True
    # For elf only.
    micro_batch_size: int | None = None
    checksums: bool = False
    options: dict[str, Any] = field(default_factory=dict)


class Commit(NamedTuple):
    step: int
    workers: int  # whose samples are in it
    transfer: float = 0.0  # how long the state took to arrive, in the first commit of a joiner of elf's
    checksum: float = 0.0  # of the weights after it, if the seat asks for one


def module_name(contestant: str) -> str:
    return f"{__name__}.with_{contestant}"


def module(contestant: str) -> ModuleType:
    """Imported on demand: torchft may be missing, and a restart of torchrun's should not pay for importing elf."""
    return importlib.import_module(module_name(contestant))


def open_job(arena: Arena, contestant: str, workers: int, *, fewest: int | None = None, lease: float = 10.0) -> Seat:
    """Starts a coordinator, and returns the first worker's seat."""
    terms = Terms(Path(tempfile.mkdtemp(dir=arena.folder)), workers, fewest or workers, lease)
    return Seat(terms, arena.spawn(f"{contestant}'s coordinator", module(contestant).coordinate, terms).receive())
