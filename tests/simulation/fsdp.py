"""A replica's own process group, with FSDP's manners: nothing interrupts a collective, and none may be left out."""

import math
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch

from simulation.threads import current_process, sleep, wait_for, wake
from simulation.world import require


class Replica:
    def __init__(self, size):
        self.size, self.processes = size, []
        self.starts = {}  # the state that its processes have set up, by how often they had done that before
        self._calls, self._counts, self._waiters = defaultdict(dict), Counter(), []

    def all_gather(self, call, value):
        """If a sibling is dead it raises, as gloo does, or never returns, as NCCL may."""
        process = current_process()
        self._counts[process] += 1
        posted = self._calls[self._counts[process]]
        posted[process.shard] = call, value
        calls = {each for each, _ in posted.values()}
        require(calls == {call}, f"siblings are in different collectives: {sorted(calls)}")
        wake(self._waiters)

        def is_hopeless():
            return any(not each.alive and each.shard not in posted for each in self.processes)

        wait_for(lambda: len(posted) == self.size or is_hopeless(), self._waiters)
        if len(posted) < self.size:
            sleep(math.inf if process.world.chance(0.5) else 0)
            raise RuntimeError("Connection closed by peer")
        sleep(process.world.short_delay())
        return [posted[shard][1] for shard in range(self.size)]

    def waits_for(self, process):
        """Whether a live sibling is in a collective that `process` has not come to."""
        return any(each.alive and self._counts[each] > self._counts[process] for each in self.processes)

    def on_exit(self):
        wake(self._waiters)


class Sharding:
    """In the place of elf's. The model's `weight` is this process's slice of the whole."""

    units, mesh, is_gathered = (), None, False

    def __init__(self, weight):
        self._weight = weight
        self._replica, self.rank = current_process().replica, current_process().shard
        self.size, self._is_zeroed = self._replica.size, False

    def hold(self, modules):
        pass

    def unshard(self, purpose):
        self._whole = torch.cat(self._replica.all_gather(purpose, self._weight.detach().clone())).requires_grad_()
        return self._whole

    def _backward(self, loss, **_):
        (gradient,) = torch.autograd.grad(loss, self._whole)
        total = sum(self._replica.all_gather("a reduce-scatter", gradient * (not self._is_zeroed)))
        self._weight.grad = total.chunk(self.size)[self.rank]
        for hook in self._weight._post_accumulate_grad_hooks.values():
            hook(self._weight)

    def reshard(self):
        pass

    def backward_order(self):
        return {}

    def require_sharded(self, parameters, names):
        pass

    def gradient_divisor(self):
        return _Divisor(self._backward)

    @contextmanager
    def gradients_zeroed(self):
        self._is_zeroed = True
        yield
        self._is_zeroed = False

    def exchange(self, value):
        return self._replica.all_gather("an exchange", value)


class _Divisor:
    """A loss times this has FSDP's backward pass, in two halves: no thread can wait inside autograd's engine here."""

    def __init__(self, backward):
        self._backward = backward

    def __rmul__(self, loss):
        return SimpleNamespace(backward=partial(self._backward, loss))


def sharding_of(model):
    return getattr(model, "sharding", None)


def dump_traceback_later(seconds, **_):
    process = current_process()
    process.exit_at = process.world.now + seconds
    process.world.at(process.exit_at, lambda: process.exit_at <= process.world.now and process.exit())
