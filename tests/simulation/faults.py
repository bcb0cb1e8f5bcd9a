"""What befalls a run. Each seed draws a few kinds, so that rare ones get runs to themselves."""

import math
import signal
from collections import Counter

from simulation.programs import with_trainer

CHURN = ["join", "crowd", "leave", "remove", "preempt"]
DAMAGE = [
    *["crash", "crash_all", "freeze", "partition", "blackout", "reset", "restart", "lose_file"],
    *["collective", "ballot", "stall", "exception", "flaky", "unreachable", "end_early", "raise_total"],
    *["interrupt", "gpu", "bad_build"],
]


class Faults:
    def __init__(self, run):
        self._run, self._world, self._dice = run, run.world, run.world.dice
        self.done = Counter()
        self.weather = self._dice.choices(["churn", "outage", "storm"], [10, 3, 87])[0]
        self.kinds = self._dice.sample(CHURN, self._dice.randint(1, 3))
        if self.weather == "storm":
            self.kinds += self._dice.sample(DAMAGE, self._dice.randint(1, 4))
        self._left = 0 if self.weather == "outage" else self._dice.randint(2, 8)
        for _ in range(self._left // 2):
            self._world.after(self._dice.random() * (run.step_time + 0.05) * run.total_steps * 1.5, self._strike)

    def tempt(self, odds=0.25, victim=None):
        """Something has just been decided or begun, which is the worst time for a fault."""
        if self._left and self._world.chance(odds):
            self._world.after(self._world.short_delay() if victim else self._world.delay(), self._strike, victim)

    def _strike(self, victim=None):
        if self._left and self._run.processes:
            self._left -= 1
            kind, process = self._dice.choice(self.kinds), self._dice.choice(self._run.processes)
            process = victim if victim and victim.alive else process
            self.done[kind] += 1
            self._world.say("FAULT", kind, process.name)
            getattr(self, kind)(process)

    def _until(self):
        """Within a lease, just past it, or past the controller's patience."""
        return self._world.now + self._dice.random() * self._dice.choices([1, 3, 45], [10, 10, 1])[0]

    # Churn

    def join(self, _):
        self._run.spawn()

    def crowd(self, _):
        for _ in range(self._dice.randint(2, 6)):
            self._world.after(self._dice.random() * 0.5, self._run.spawn)

    def leave(self, process):
        process.signal(signal.SIGTERM)

    def remove(self, process):
        self._run.controller.remove(process.identity)

    def preempt(self, _):
        for process in self._run.processes:
            self.leave(process)

    # Workers and their links

    def crash(self, process):
        process.exit()

    def crash_all(self, _):
        for process in list(self._run.processes):
            process.exit()

    def freeze(self, process):
        process.frozen_until = max(process.frozen_until, self._until())
        process.troubled_until = max(process.troubled_until, process.frozen_until)

    def partition(self, process, until=None):
        process.cut_until = max(process.cut_until, until or self._until())
        process.troubled_until = max(process.troubled_until, process.cut_until)

    def blackout(self, _):
        until = self._until()
        for process in self._run.processes:
            self.partition(process, until)

    def reset(self, process):
        if process.identity:
            process.troubled_until = max(process.troubled_until, self._world.now)
            self._run.controller.reset(process.stream)

    def interrupt(self, process):
        """Ctrl-C, perhaps twice."""
        for _ in range(self._dice.randint(1, 2)):
            self._world.after(self._world.delay(), process.signal, signal.SIGINT)

    def gpu(self, process):
        process.gpu_failed = True

    def flaky(self, process):
        process.flaky_until = self._dice.choice([self._until(), math.inf])

    def unreachable(self, process):
        process.unreachable_until = self._dice.choice([self._until(), math.inf])

    def bad_build(self, process):
        process.bad_build_until = self._dice.choice([self._until(), math.inf])
        self._run.spawn()  # so that there is a group to build

    def collective(self, process):
        process.mishap = "collective"

    def ballot(self, process):
        process.mishap = "ballot"

    def stall(self, process):
        process.mishap = "stall"

    def exception(self, process):
        process.mishap = "exception"

    def end_early(self, process):
        process.mishap = "break"

    def raise_total(self, _):
        if self._run.program is with_trainer:  # a Worker does not tell the job its total
            self._run.total_steps += 2
        self._run.spawn()

    # The controller

    def restart(self, _, downtime=None):
        controller = self._run.controller
        if controller.job:
            controller.crash()
            self._world.after(downtime or self._dice.random() * self._dice.choice([0.1, 2]), controller.start)

    def lose_file(self, process):
        self.restart(process)
        self._run.controller.stored = None
