"""What the SDK uses of `threading`, `queue`, `time` and `concurrent.futures`, on greenlets and the world's clock.

One thread runs at a time. It is switched out when it waits, and by chance before it takes a lock or after it has let
go of one, so a seed fixes the order of everything.
"""

import itertools
import math
import queue
import traceback
from collections import deque
from types import SimpleNamespace

import torch
from greenlet import GreenletExit, getcurrent, greenlet

from simulation.world import Violation

current_thread = getcurrent


def current_process():
    return getcurrent().process


def monotonic():
    return getcurrent().world.now + 1000  # the SDK takes a time of 0 for none


def sleep(seconds):
    wait_for(lambda: False, [], seconds)


def wait_for(condition, waiters, timeout=None):
    """Whoever may make `condition` true calls `wake(waiters)`. Returns false if the time runs out first."""
    thread = getcurrent()
    deadline = math.inf if timeout is None else thread.world.now + timeout
    while not condition():
        if thread.world.now >= deadline:
            return False
        waiters.append(thread)
        try:
            thread.suspend(deadline)
        finally:
            if thread in waiters:
                waiters.remove(thread)
    return True


def wake(waiters):
    while waiters:
        waiters.pop().wake()


class Thread(greenlet):
    def __init__(self, target, args=(), name="", daemon=True, process=None):
        self.process = process or current_process()
        super().__init__(parent=self.process.run.scheduler)
        self.world, self.name, self.ident = self.process.world, name, 1
        self._target, self._args = target, args
        self._turn = 0  # counts its suspensions, so that a wake-up from an earlier one does nothing
        self._started, self._joiners = False, []
        self._grad_mode = True
        self.pause_due = 0.0  # before it next enters a Condition

    def start(self):
        self._started = True
        self.process.run.threads.append(self)
        self.wake()

    def run(self):
        try:
            self._target(*self._args)
        except Exception:
            if self.process.alive:
                raise Violation(f"{self.process.name}'s thread {self.name} raised:\n{traceback.format_exc()}") from None
        finally:
            self._started = False
            wake(self._joiners)

    def is_alive(self):
        return self._started

    def join(self, timeout=None):
        if self is getcurrent():
            raise RuntimeError("cannot join current thread")
        wait_for(lambda: not self._started, self._joiners, timeout)

    def wake(self):
        self.world.after(self.world.short_delay(), self._resume, self._turn)

    def suspend(self, deadline):
        if not self.process.alive:
            raise GreenletExit
        if deadline < math.inf:
            self.world.at(deadline, self._resume, self._turn)
        self._grad_mode = torch.is_grad_enabled()
        self.parent.switch()
        if self is self.process.main_thread:
            self.process.handle_signals()

    def _resume(self, turn):
        if turn != self._turn or not self.process.alive:
            return
        if self.world.now < self.process.frozen_until:
            self.world.at(self.process.frozen_until, self._resume, turn)
            return
        self._turn += 1
        torch._C._set_grad_enabled(self._grad_mode)  # torch keeps it for each real thread, and we have one
        self.switch()

    def maybe_yield(self):
        # Autograd's engine, too, has state for each real thread, so a backward pass runs to its end.
        if self.world.chance(self.world.preemption) and torch._C._current_graph_task_id() < 0:
            keeps_the_lease = self.name in ("elf-stream", "grpc")
            sleep(self.world.short_delay() if keeps_the_lease else self.world.delay() / 2)

    def unwind(self):
        """At the end of a run."""
        while self:
            self.throw()


class RLock:
    def __init__(self):
        self._owner, self._depth, self._waiters = None, 0, []

    def acquire(self, timeout=None):
        thread = getcurrent()
        if self._owner is not thread:
            thread.maybe_yield()
            if not wait_for(lambda: self._owner is None, self._waiters, timeout):
                return False
        self._owner, self._depth = thread, self._depth + 1
        return True

    def release(self):
        self._depth -= 1
        if not self._depth:
            self._owner = None
            wake(self._waiters)

    __enter__ = acquire

    def __exit__(self, kind, *_):
        self.release()
        if kind is None and not self._depth and (thread := getcurrent()).name != "grpc":
            thread.maybe_yield()


class Lock(RLock):
    def acquire(self, timeout=None):
        if self._owner is getcurrent():
            return wait_for(lambda: False, [], timeout)
        return super().acquire(timeout)

    __enter__ = acquire


class Condition(RLock):
    def __init__(self):
        super().__init__()
        self._sleepers, self._notices = [], 0

    def __enter__(self):
        thread = getcurrent()
        if pause := thread.pause_due:
            thread.pause_due = 0.0
            sleep(pause)
        self.acquire()

    def notify_all(self):
        self._notices += 1
        wake(self._sleepers)

    def wait(self, timeout=None):
        notices, depth = self._notices, self._depth
        self._depth = 1
        self.release()
        try:
            return wait_for(lambda: self._notices != notices, self._sleepers, timeout)
        finally:
            wait_for(lambda: self._owner is None, self._waiters)
            self._owner, self._depth = getcurrent(), depth

    def wait_for(self, predicate, timeout):
        world = getcurrent().world
        deadline = world.now + timeout
        while not (result := predicate()) and self.wait(deadline - world.now):
            pass
        return result


class Event:
    def __init__(self):
        self._set, self._waiters = False, []

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        wake(self._waiters)

    def wait(self, timeout=None):
        return wait_for(self.is_set, self._waiters, timeout)


class SimpleQueue:
    def __init__(self):
        self._items, self._waiters = deque(), []

    def empty(self):
        return not self._items

    def put(self, item):
        self._items.append(item)
        wake(self._waiters)

    def get(self, timeout=None):
        if not wait_for(lambda: self._items, self._waiters, timeout):
            raise queue.Empty
        return self._items.popleft()


class Future:
    def __init__(self):
        self.done = Event()
        self._value = self._error = None

    def set_result(self, value):
        self._value = value
        self.done.set()

    def set_exception(self, error):
        self._error = error
        self.done.set()

    def result(self, timeout=None):
        if not self.done.wait(timeout):
            raise TimeoutError
        if self._error:
            raise self._error
        return self._value


def wait(futures, timeout):
    (future,) = futures
    return SimpleNamespace(done=future.done.wait(timeout))


def main_thread():
    return current_process().main_thread


_idents = itertools.count()


def get_ident():
    return vars(getcurrent()).setdefault("ident", next(_idents))
