"""The clock, the dice and the trace."""

import heapq
import itertools
import random

from google.protobuf import text_format
from google.protobuf.message import Message
from greenlet import getcurrent


class Violation(Exception):
    """A promise was broken."""


def require(condition, message):
    """From a simulated thread the error goes straight to the simulator, past any handler in the code under test."""
    if condition:
        return
    if not hasattr(thread := getcurrent(), "process"):
        raise Violation(message)
    if thread.process.alive:
        thread.parent.throw(Violation(f"{thread.process.name}: {message}"))


class World:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.now = 0.0
        self._agenda = []
        self._order = itertools.count()
        self._trace, self._ended = [], False
        self._lag = self.dice.choice([0.0, 0.05, 0.3])
        self.preemption = self.dice.choice([0.0, 0.02, 0.2])  # how often a thread is held up beside a lock

    def at(self, time, action, *args):
        heapq.heappush(self._agenda, (time, next(self._order), action, args))

    def after(self, delay, action, *args):
        self.at(self.now + delay, action, *args)

    def advance(self):
        self.now, _, action, args = heapq.heappop(self._agenda)
        action(*args)

    def chance(self, probability):
        return self.dice.random() < probability

    def delay(self):
        """Mostly short against a step, but at times as long as several. Never enough to lose a lease."""
        return self.dice.random() * (0.4 if self.dice.random() < self._lag else 0.02)

    def short_delay(self):
        """For what happens many times in a step."""
        return self.delay() / 8

    def say(self, who, *words):
        if not self._ended:
            self._trace.append((self.now, who, words))

    def end(self):
        self._ended = True

    def trace(self):
        return [f"{time:8.3f}  {who:<10} {' '.join(map(_text, words))}" for time, who, words in self._trace]


def _text(word):
    return text_format.MessageToString(word, as_one_line=True) if isinstance(word, Message) else str(word)
