"""One job, from its first worker to its end."""

import itertools

from elf_controller._core.record import Stage
from simulation.faults import Faults
from simulation.host import Host
from simulation.process import Process
from simulation.referee import Referee
from simulation.world import World, require

TIME_LIMIT = 400


class Run:
    def __init__(self, seed):
        self.world = World(seed)
        dice = self.world.dice
        self.total_steps = dice.randint(1, 10)
        self.step_time = dice.choice([0.03, 0.1, 0.3])
        self.evaluations = {step for step in range(1, self.total_steps + 1) if dice.random() < 0.2}
        self.initial_workers = dice.choice([1, 2, 2, 3, 3, 4])
        self.separate_transfers = dice.random() < 0.7  # as Trainer's are; a bare Worker's ride on a batch
        self.checkpoints = dice.random() < 0.7
        self.checkpoint = None
        self.groups = {}
        self.processes = []
        self._names = (f"w{number}" for number in itertools.count())
        self._over = False
        self.referee = Referee(self)
        self.faults = Faults(self)
        self.host = Host(self)

    def play(self):
        """Raises `Violation` if a promise is broken or the job does not end."""
        self._supervise()
        while not self._over:
            self.world.advance()

    def spawn(self):
        self.processes.append(Process(self, next(self._names)))

    def save(self, state):
        if self.checkpoints and state and (self.checkpoint is None or state.step >= self.checkpoint.step):
            self.checkpoint = state

    def _supervise(self):
        """Starts workers, as a cluster's scheduler would, until the job has ended."""
        require(self.world.now < TIME_LIMIT, "the job never ends")
        self.world.after(1, self._supervise)
        if not self.processes and self.referee.is_over():
            self._over = True
        elif self.host.job:
            wanted = self.initial_workers if self.host.job.record.stage is Stage.WAITING else 1
            for _ in range(wanted - len(self.processes)):
                self.spawn()
