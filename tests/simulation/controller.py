"""The controller's shell, and the streams to it."""

from elf_controller._core.job import Job
from elf_controller._core.record import JobRecord

TICK = 0.25


class Stream:
    """Delivers in order each way, until an end closes it. A partition holds messages back."""

    def __init__(self, world, process, hello):
        self.process, self.hello = process, hello
        self._world = world
        self._last = {"up": 0.0, "down": 0.0}

    def carry(self, way, action, *args):
        arrival = max(self._world.now, self.process.cut_until) + self._world.delay()
        self._last[way] = arrival = max(arrival, self._last[way])
        self._world.at(arrival, action, self, *args)


class Host:
    def __init__(self, run):
        self.job = None  # None while the controller is down
        self.stored = None
        self._run, self._world = run, run.world
        self._streams = {}
        self._incarnations = 0
        self._flush_due = False
        self.start()
        self._tick()

    def start(self):
        if self.stored is None:
            self._incarnations += 1
            record = JobRecord("job", f"file{self._incarnations}")
        else:
            record = JobRecord.from_json(self.stored)
        self.job = Job(record, 1.0, self._world.now)
        self._run.referee.controller_started(record, fresh=self.stored is None)

    def crash(self):
        self.job = None
        for stream in list(self._streams.values()):
            self._close(stream)

    def reset(self, stream):
        """The connection breaks, and each end learns that in its own time."""
        stream.carry("up", self.hang_up)
        stream.carry("down", stream.process.lose)

    def accept(self, stream, status, state):
        if self.job is None:
            self._close(stream)
            return
        if replaced := self._streams.get(stream.hello.worker):
            self._close(replaced)
        self._streams[stream.hello.worker] = stream
        self._world.say("controller", "greets", stream.hello.worker, status)
        self._run.referee.told(self.job.record, stream.hello.worker, status, state)
        self.job.on_hello(stream.hello, status, self._world.now)
        self._touch()

    def hear(self, stream, status, state):
        worker = stream.hello.worker
        if self._streams.get(worker) is stream:
            self._world.say("controller", "hears", worker, status)
            self._run.referee.told(self.job.record, worker, status, state)
            self.job.on_status(worker, status, self._world.now)
            self._touch()

    def hang_up(self, stream):
        worker = stream.hello.worker
        if self._streams.get(worker) is stream:
            del self._streams[worker]
            self._world.say("controller", "loses", worker)
            self.job.on_disconnect(worker, self._world.now)
            self._touch()

    def remove(self, worker):
        if self.job:
            self.job.remove(worker, self._world.now)
            self._touch()

    def _close(self, stream):
        if self._streams.get(stream.hello.worker) is stream:
            del self._streams[stream.hello.worker]
        stream.carry("down", stream.process.lose)

    def _tick(self):
        self._world.after(TICK, self._tick)
        if self.job:
            self.job.tick(self._world.now)
            self._touch()

    def _touch(self):
        self._run.referee.decided(self.job.record)
        if self._flush_due:
            return
        if self._world.chance(0.9):
            self._flush()
        else:  # several decisions go in one write, and a crash may come first
            self._flush_due = True
            self._world.after(0.01, self._flush)

    def _flush(self):
        self._flush_due = False
        if self.job is None:
            return
        effects = self.job.drain()
        if effects.store:
            self.stored = self.job.record.to_json()
            for event in effects.events:
                self._world.say("controller", "stores", event)
            self._run.referee.stored(self.job.record, effects.events)
            self._run.faults.tempt()
        for worker, orders in effects.orders.items():
            if stream := self._streams.get(worker):
                self._run.referee.sent(orders)
                stream.carry("down", stream.process.receive, orders)
                if orders.HasField("dismissal"):
                    del self._streams[worker]
