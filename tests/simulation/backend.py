"""A back end with NCCL's manners.

Results come late, and a missing peer is waited for without end. An abort is slow, and then what was under way ends
normally with wrong data, here and perhaps on the peers.
"""

from collections import Counter, defaultdict
from datetime import timedelta

from elf._comm.backends.nccl import Nccl
from simulation.threads import Event, current_process, sleep
from simulation.world import require

GARBAGE = 77


class Work:
    def __init__(self, process, output):
        self.process, self.output = process, output
        self.done = Event()

    def deliver(self, values, parties):
        """What was on its way from a process is lost with it."""
        if all(party.process.alive for party in parties) or self.process.world.chance(0.3):
            self.finish(values)

    def finish(self, values=None):
        """With no values, it is spoiled."""
        if not self.done.is_set():
            if self.output is not None:
                self.output.fill_(GARBAGE) if values is None else self.output.copy_(values)
            self.done.set()


class Communicator:
    def __init__(self):
        self.ranks, self.built = set(), Event()
        self.calls = defaultdict(list)  # the parties to each: a tensor to send, if any, and their work


class Backend:
    abort_seconds = Nccl.abort_seconds
    timeout = timedelta(days=1)
    runs_in_order, abort_spoils_data = False, True

    def __init__(self, store, rank, size, _host, _settings):
        process = self._process = current_process()
        self.process_group, self._rank, self._size, self._world = self, rank, size, process.world
        rendezvous = getattr(store, "underlying_store", store)._rendezvous
        self._shared = process.run.communicators[rendezvous.incarnation, rendezvous.generation, process.shard]
        self._counts, self._open = Counter(), []
        self._aborted = False
        if process.bad_build_until > self._world.now:
            raise RuntimeError("out of memory")
        self._shared.ranks.add(rank)
        if len(self._shared.ranks) == size:
            self._shared.built.set()
        self._shared.built.wait()
        sleep(self._world.delay())

    def allreduce(self, tensors, _options):
        return self._post("all", self._size, tensors[0], tensors[0])

    def broadcast(self, tensors, options):
        is_root = options.rootRank == self._rank
        return self._post("all", self._size, *((tensors[0], None) if is_root else (None, tensors[0])))

    def send(self, tensors, peer, _tag):
        self._process.run.faults.tempt(0.1, self._process)
        return self._post((self._rank, peer), 2, tensors[0], None)

    def recv(self, tensors, peer, _tag):
        return self._post((peer, self._rank), 2, None, tensors[0])

    def _post(self, lane, parties, source, output):
        """Once all parties have posted, each output gets the sum of the sources."""
        if self._aborted:
            raise RuntimeError("the communicator was aborted")
        self._counts[lane] += 1
        call, work = self._shared.calls[lane, self._counts[lane]], Work(self._process, output)
        call.append((source if source is None else source.clone(), work))
        self._open = [each for each in self._open if not each[0].done.is_set()] + [(work, call)]
        if len(call) == parties:
            sources = [source for source, _ in call if source is not None]
            require(len({source.shape for source in sources}) == 1, "the members' collectives do not match")
            total = sum(sources[1:], sources[0])
            works = [work for _, work in call]
            for each in works:
                self._world.after(self._world.short_delay(), each.deliver, total, works)
        return work

    def start(self, collective, *arguments):
        return getattr(self, collective)(*arguments)

    def poll(self, work):
        return work.done.wait(0.25)

    poll_transfer = poll

    def abort(self):
        sleep(self._world.delay())
        self._aborted = True
        for work, call in self._open:
            if not work.done.is_set():
                for _, each in call:
                    if each is work or self._world.chance(0.5):
                        each.finish()
        sleep(self._world.delay())

    def close(self):
        pass
