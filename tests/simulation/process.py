"""A worker's process: its main thread, its signals, its descriptors, and the faults that it is under."""

import itertools
import math
import signal

from simulation.threads import Thread, sleep

GRACE = 30


class Process:
    def __init__(self, run, name, replica):
        self.replica, self.shard = replica, len(replica.processes)
        replica.processes.append(self)
        self.starts, self.exit_at = 0, math.inf
        self.run, self.world, self.name = run, run.world, name
        self.total_steps = run.total_steps
        self.alive, self.has_succeeded = True, False
        self.descriptors = []
        self.readers = []  # the threads that wait for any of them
        self.member = self.stream = None  # the newest
        self.state = None  # the lineage of what is in its memory, even after an eviction
        self.finished_jobs = set()
        # Faults
        self.frozen_until = self.cut_until = self.flaky_until = self.unreachable_until = self.bad_build_until = 0.0
        self.troubled_until = -math.inf  # the end of the last fault that kept it from the controller
        self.mishap = None  # befalls its next batch
        self.gpu_failed = False

        self._identities = itertools.count(1)
        self._handlers, self._pending = {}, []
        self.main_thread = Thread(self._main, name="main", process=self)
        self.main_thread.start()

    @property
    def identity(self):
        """As the controller knows it."""
        return self.stream and self.stream.hello and self.stream.hello.worker

    def new_identity(self):
        return f"{self.name}_{next(self._identities)}"

    def _main(self):
        try:
            sleep(self.world.delay())
            self.run.program(self)
            self.has_succeeded = True
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self.world.say(self.name, "raises", repr(error))
            self.run.referee.raised(self, error)
        self.exit()

    def exit(self):
        if self.alive:
            self.world.say(self.name, "exits")
            self.alive = False
            self.run.processes.remove(self)
            for descriptor in self.descriptors:
                descriptor.close()
            self.replica.on_exit()
            if self.replica.size > 1 and not self.has_succeeded:
                self.world.after(GRACE, self._kill_siblings)

    def _kill_siblings(self):
        """As a launcher does."""
        for sibling in self.replica.processes:
            if sibling.alive:
                self.run.referee.outlived_its_replica(sibling)
                sibling.exit()

    def set_handler(self, number, handler):
        previous, self._handlers[number] = self._handlers.get(number), handler
        return previous

    def signal(self, number):
        self._pending.append(number)
        self.main_thread.wake()

    def handle_signals(self):
        """On the main thread, whenever it runs again."""
        while self._pending and self.alive:
            number = self._pending.pop(0)
            if callable(handler := self._handlers.get(number)):
                handler(number, None)
            elif number == signal.SIGINT:
                raise KeyboardInterrupt
            else:
                self.exit()
                sleep(math.inf)
