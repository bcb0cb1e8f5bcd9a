"""One join, from hello to dismissal: the shell that gives a `Member` its stream, its groups and its waits."""

import threading
import time
from collections.abc import Callable

from elf._base.settings import Settings
from elf._client.stream import KeyStore, Link, own_address
from elf._client.telemetry import Meter
from elf._comm.group import BUILD_SECONDS, Group, Wiring
from elf._protocol.member import Member
from elf.testing import FaultPlan
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client
from elf_proto._errors import ControllerError, ElfError, UsageError

_WAKE_SECONDS = 0.1
_FAREWELL_SECONDS = 2.0


class Membership:
    """Hold `lock` to touch `member`, and call `sync` after changing it."""

    def __init__(
        self, client: Client, hello: pb.Hello, settings: Settings, meter: Meter, faults: FaultPlan | None
    ) -> None:
        self.member = Member()
        self.lock = threading.Condition()
        self.incarnation = ""
        self.has_quit = False
        self.groups: dict[int, Group] = {}
        self._dropped: list[Group] = []
        self._client, self._settings, self._meter = client, settings, meter
        self._wiring = Wiring(settings, faults, self._on_built, self._on_failure)
        self._host = ""
        self._lease = 0.0
        self._waiting = False
        with self.lock:
            self.link = Link(client, hello, self._report, self._on_orders, self._on_loss)

    def connect(self, timeout: float, give_up: Callable[[], bool]) -> None:
        """Waits for the controller's first answer."""
        deadline, link = time.monotonic() + timeout, self.link
        with self.lock:
            while not (self._lease or give_up()):
                if link.turned_down or time.monotonic() > deadline:
                    raise link.error
                self.lock.wait(_WAKE_SECONDS)
        if self._lease:
            try:
                host = own_address(self._client, self._settings.host)
            except OSError as error:
                name = self._settings.host or self._client.address.host
                raise UsageError(f"cannot find this worker's address from {name!r}: {error}") from None
            with self.lock:
                self._host = host
                self.sync()

    def wait(self, done: Callable[[], bool]) -> None:
        """With the lock held: waits for something that takes the controller."""
        began, settings = time.monotonic(), self._settings
        self._waiting = True
        try:
            while not done():
                now, down_since = time.monotonic(), self.link.down_since
                if down_since and now - max(began, down_since) > settings.controller_timeout:
                    raise ControllerError(f"gave up after {settings.controller_timeout:g} s: {self.link.error}")
                if now - began > settings.join_timeout:
                    raise ElfError(f"the job had no place for this worker after {settings.join_timeout:g} s")
                self.lock.wait(_WAKE_SECONDS)
        finally:
            self._waiting = False

    def sync(self) -> None:
        """Makes the groups match the member, and tells the training thread and the controller."""
        if self.member.phase != pb.Status.RUNNING:  # that it runs can wait for the next heartbeat
            self.link.nudge()
        seats = {seat.generation: seat for seat in self.member.seats()}
        for generation in self.groups.keys() - seats.keys():
            self._dropped = [group for group in self._dropped if not group.freed()] + [self.groups.pop(generation)]
            self._dropped[-1].abort(self._why_dropped())
        for generation in seats.keys() - self.groups.keys() if self._host else ():
            group = self.groups[generation] = Group(seats[generation], self._wiring)
            rendezvous = pb.Rendezvous(job=self._settings.job, incarnation=self.incarnation, generation=generation)
            # A little over the lease, so that a host that is cut off from everyone is the controller's to judge.
            group.start(KeyStore(self._client, rendezvous, BUILD_SECONDS), self._host, self._lease + 1)
        self.lock.notify_all()

    def _why_dropped(self) -> str:
        member = self.member
        for source in (member.dismissal, member.failure, member.verdict):
            if source and source.reason:
                return source.reason
        return "its generation is over"

    def fail_builds(self, failure: pb.Failure, older_than: float = 0) -> None:
        with self.lock:
            for group in list(self.groups.values()):
                if not group.ready and time.monotonic() - group.created >= older_than:
                    self._on_built(group, failure)

    def quit(self, failure: pb.Failure | None = None) -> None:
        with self.lock:
            self.has_quit |= not self.member.over
            self.member.quit(failure)
            self.sync()

    def close(self, patience: float) -> None:
        """Says farewell, and gives the groups `patience` seconds to be freed."""
        self.quit()
        member = self.member
        with self.lock:
            self.lock.wait_for(lambda: member.finished or member.dismissal or self.link.down_since, _FAREWELL_SECONDS)
        self.link.close()
        deadline = time.monotonic() + patience
        for group in self._dropped:
            group.freed(max(0, deadline - time.monotonic()))

    # Called from the link's and the groups' threads

    def _report(self) -> pb.Report:
        with self.lock:
            return pb.Report(status=self.member.status(), telemetry=self._meter.telemetry())

    def _on_orders(self, orders: pb.Orders) -> None:
        with self.lock:
            self._lease = orders.lease_seconds
            if not orders.HasField("dismissal"):  # which may come from a job that has taken this one's name
                self.incarnation = orders.incarnation
            group = self.groups.get(self.member.seat.generation)
            self.member.obey(orders, busy=not (self._waiting or (group is not None and group.waiting)))
            # Large jobs beat more slowly, to spare the controller.
            self.link.heartbeat_seconds = min(self._lease / 4, max(0.5, self.member.seat.size / 400))
            self.sync()

    def _on_loss(self) -> None:
        # A controller that restarts has lost the keys of unfinished builds.
        self.fail_builds(pb.Failure(reason="the controller was lost while a group was being built"))
        with self.lock:
            self.lock.notify_all()

    def _on_built(self, group: Group, failure: pb.Failure | None) -> None:
        with self.lock:
            if self.groups.get(group.generation) is group:
                self.member.built(group.generation, failure)
                if group.generation != self.member.seat.generation:  # a proposal, whose go waits for this
                    self.link.nudge()
                self.sync()

    def _on_failure(self, group: Group, failure: pb.Failure) -> None:
        with self.lock:
            self.member.fail(group.generation, failure)
            self.sync()
