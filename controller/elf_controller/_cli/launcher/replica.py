"""The workers that a launcher starts and restarts together. Without `--replica-size`, each is by itself."""

import math
import socket
from collections.abc import Sequence

from elf_controller._cli.launcher.processes import Exit

# A process group of one. Accelerate, and so `TrainingArguments`, starts a group wherever LOCAL_RANK is set.
ALONE = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


class Replica:
    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = ranks  # each worker's LOCAL_RANK
        self.restarts = 0
        self.exits: list[Exit] = []  # since its last start
        self.kill_at = math.inf

    @property
    def running(self) -> list[int]:
        ended = {each.rank for each in self.exits}
        return [rank for rank in self.ranks if rank not in ended]

    def process_group_variables(self) -> list[dict[str, str]]:
        """For each worker's `init_process_group()`, as torchrun sets them. Each start has a port of its own."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(len(self.ranks)))
        return [store | sizes | {"RANK": str(place)} for place in range(len(self.ranks))]
