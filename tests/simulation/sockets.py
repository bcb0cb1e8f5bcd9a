"""What the control channel uses of `socket` and `select`: TCP between simulated processes, each a host of its own."""

from select import POLLIN, POLLOUT, POLLRDHUP  # noqa: F401
from socket import (  # noqa: F401
    AF_INET,
    IPPROTO_TCP,
    MSG_NOSIGNAL,
    SHUT_RDWR,
    SO_KEEPALIVE,
    SOCK_DGRAM,
    SOL_SOCKET,
    TCP_KEEPCNT,
    TCP_KEEPIDLE,
    TCP_KEEPINTVL,
    TCP_NODELAY,
)

from simulation.threads import current_process, sleep, wait_for, wake
from simulation.world import require


class _Socket:
    def __init__(self, process):
        self.process, self.waiters = process, process.readers
        self.closed, self._timeout = False, None
        process.descriptors.append(self)

    def settimeout(self, seconds):
        self._timeout = seconds

    def setblocking(self, _):
        self._timeout = 0

    def setsockopt(self, *_):
        pass

    def _await(self, condition):
        require(not self.closed, "a descriptor is used after it was closed")
        if not wait_for(condition, self.waiters, self._timeout):
            raise TimeoutError("timed out") if self._timeout else BlockingIOError


class Listener(_Socket):
    def __init__(self, process):
        super().__init__(process)
        self.backlog, self._address = [], (process.name, len(process.descriptors))
        process.run.listeners[self._address] = self

    def getsockname(self):
        return self._address

    def readable(self):
        return self.backlog

    def accept(self):
        self._await(self.readable)
        return self.backlog.pop(0), None

    def close(self):
        self.closed = True
        while self.backlog:
            self.backlog.pop().close()


class Connection(_Socket):
    """What was sent before a close is still delivered, in order."""

    def __init__(self, process):
        super().__init__(process)
        self.peer = None
        self._unread, self._last_arrival = b"", 0.0
        self._shut = self._at_end = False

    def readable(self):
        return self._unread or self._at_end

    def send(self, data, _flags=0):
        require(not self.closed, "a descriptor is used after it was closed")
        if self._shut or (self._at_end and self.process.world.chance(0.5)):
            raise BrokenPipeError
        self._carry(bytes(data))
        return len(data)

    sendall = send

    def recv(self, size):
        self._await(self.readable)
        if self.process.mishap == "ballot" and self.process.member and self.process.member.undecided:
            self.process.mishap = None
            raise ConnectionResetError
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    def recv_into(self, memory):
        data = self.recv(len(memory))
        memory[: len(data)] = data
        return len(data)

    def shutdown(self, _how=None):
        require(not self.closed, "a descriptor is used after it was closed")
        if not self._shut:
            self._shut = self._at_end = True
            wake(self.waiters)
            self._carry(b"")

    def close(self):
        if not self.closed:
            self.shutdown()
            self.closed = True

    def _carry(self, data):
        world = self.process.world
        delay = world.delay() if world.chance(0.1) else world.short_delay()  # a packet was lost
        self._last_arrival = max(self._last_arrival, world.now + delay)
        world.at(self._last_arrival, self.peer._arrive, data)

    def _arrive(self, data):
        if not self._at_end:
            self._unread, self._at_end = self._unread + data, not data
            wake(self.waiters)


class poll:
    def __init__(self):
        self._reading, self._watched = [], []

    def register(self, connection, event):
        assert event in (POLLIN, POLLRDHUP), "a simulated send never has to wait"
        (self._reading if event == POLLIN else self._watched).append(connection)

    def poll(self, milliseconds):
        if self._watched:
            return any(each._at_end for each in self._watched)
        # It oversleeps, as a busy host may, which spares the simulator many idle turns.
        waiters = self._reading[0].process.readers
        return wait_for(lambda: any(each.readable() for each in self._reading), waiters, max(0.25, milliseconds / 1000))


def create_server(_address, family, backlog):
    return Listener(current_process())


def create_connection(address, timeout):
    process = current_process()
    listener = process.run.listeners[address]
    if max(process.unreachable_until, listener.process.unreachable_until) > process.world.now:
        sleep(timeout)
        raise TimeoutError("timed out")
    sleep(process.world.short_delay())
    if listener.closed:
        raise ConnectionRefusedError("refused")
    ours, theirs = Connection(process), Connection(listener.process)
    ours.peer, theirs.peer = theirs, ours
    listener.backlog.append(theirs)
    wake(listener.waiters)
    return ours


def gethostname():
    return current_process().name


def getaddrinfo(host, port, type):
    return [(AF_INET, type, 0, "", (host, port))]
