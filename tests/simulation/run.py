"""One job, from its first worker to its end."""

import itertools
import random
from collections import defaultdict

from greenlet import getcurrent

from elf_controller._core.record import Stage
from simulation import programs
from simulation.backend import Communicator
from simulation.controller import Controller
from simulation.faults import Faults
from simulation.fsdp import Replica
from simulation.process import Process
from simulation.referee import Referee
from simulation.world import World, require

TIME_LIMIT = 400


class Run:
    """Make and play it inside `stand_ins.installed()`."""

    def __init__(self, seed, replica_size=1):
        self.replica_size = replica_size
        self.world, self.scheduler = World(seed), getcurrent()
        dice = self.world.dice
        self.total_steps = dice.randint(1, 10)
        self.step_time = dice.choice([0.03, 0.1, 0.3])
        self.evaluations = {step for step in range(1, self.total_steps + 1) if dice.random() < 0.2}
        self.initial_workers = dice.choice([1, 2, 2, 3, 3, 4])
        self.program = programs.with_trainer if dice.random() < 0.7 or replica_size > 1 else programs.with_worker
        self.checkpoints = self.program is programs.with_trainer and dice.random() < 0.8
        self.sums_on_channel = seed % 4 == 0  # as on the CPU
        self._plan_long_run(random.Random(f"long run {seed}"))
        self.processes, self.threads = [], []
        # What processes share.
        self.listeners, self.communicators, self.files, self.ballots = {}, defaultdict(Communicator), {}, {}
        self.shards = defaultdict(dict)  # of checkpoints
        self._names = (f"w{number}" for number in itertools.count())
        self._over = False
        self.referee = Referee(self)
        self.faults = Faults(self)
        self.controller = Controller(self)

    def _plan_long_run(self, dice):
        """`phases` has the length of each but the last, and how it ends."""
        is_long = self.program is programs.with_trainer and dice.random() < 0.5
        ends = sorted(dice.sample(range(1, self.total_steps), min(dice.randint(1, 2), self.total_steps - 1)))
        endings = ["limit", "limit", "break", "break first", "leader breaks"]
        self.phases = [(b - a, dice.choice(endings)) for a, b in itertools.pairwise([0, *ends]) if is_long]
        self.first_evaluations = {step for step in range(self.total_steps) if is_long and dice.random() < 0.2}
        self.gathers = is_long and dice.random() < 0.3 and self.replica_size == 1
        self.micro_batch_size = dice.choice([None, 1]) if self.replica_size > 1 else None
        # Large enough for several replicas to have several parts each, so that a failure can come between two.
        self.batch_size = programs.SAMPLES if self.micro_batch_size else programs.BATCH_SIZE

    def play(self):
        """Raises `Violation` if a promise is broken or the job does not end."""
        try:
            self._supervise()
            while not self._over:
                self.world.advance()
        finally:
            self.world.end()
            for process in self.processes:
                process.alive = False
            for thread in self.threads:
                thread.unwind()

    def spawn(self):
        name, replica = next(self._names), Replica(self.replica_size)
        for shard in range(replica.size):
            self.processes.append(Process(self, name + ("abcd"[shard] if replica.size > 1 else ""), replica))

    def _supervise(self):
        """Starts workers, as a cluster's scheduler would, until the job has ended."""
        require(self.world.now < TIME_LIMIT, "the job never ends")
        self.world.after(1, self._supervise)
        if not self.processes and self.referee.is_over():
            self._over = True
        elif self.controller.job:
            wanted = self.initial_workers if self.controller.job.record.stage is Stage.WAITING else 1
            for _ in range(wanted - len({process.replica for process in self.processes})):
                self.spawn()
