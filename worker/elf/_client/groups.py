"""The groups of one membership: the current generation's, the next one's while it is built, and those being freed."""

import time

from elf._base.settings import Settings
from elf._client.relay import KeyRelay
from elf._client.rendezvous import RendezvousStore
from elf._comm.backends.nccl import BUILD_SECONDS
from elf._comm.faults import FaultPlan
from elf._comm.group import Group, GroupCallbacks
from elf._comm.sharded_group import ShardedGroup
from elf._protocol.member import Member
from elf_proto import elf_pb2 as pb
from elf_proto._client import Client


class GroupPool:
    """It has no lock of its own: its membership's guards it."""

    def __init__(self, client: Client, settings: Settings, faults: FaultPlan | None, callbacks: GroupCallbacks) -> None:
        self._client, self._settings, self._faults, self._callbacks = client, settings, faults, callbacks
        self._host = ""
        self._live: dict[int, Group] = {}
        self._dropped: list[Group] = []

    def listen_on(self, host: str) -> None:
        """No group is built before this."""
        self._host = host

    def get(self, generation: int) -> Group | None:
        return self._live.get(generation)

    def under_construction(self, older_than: float) -> list[Group]:
        now = time.monotonic()
        return [group for group in self._live.values() if not group.ready and now - group.created >= older_than]

    def with_hanging_abort(self) -> Group | None:
        return next((group for group in [*self._dropped, *self._live.values()] if group.abort_hangs), None)

    def match(self, member: Member, relay: KeyRelay) -> None:
        """Aborts the groups that `member` no longer wants, and starts to build those that it lacks."""
        wanted = {assignment.generation: assignment for assignment in member.wanted_groups()}
        for generation in self._live.keys() - wanted.keys():
            self._dropped = [group for group in self._dropped if not group.freed()] + [self._live.pop(generation)]
            self._dropped[-1].abort(_why_dropped(member))
        for generation in wanted.keys() - self._live.keys() if self._host else ():
            kind = ShardedGroup if self._settings.replica_size > 1 else Group
            group = self._live[generation] = kind(wanted[generation], self._settings, self._faults, self._callbacks)
            rendezvous = pb.Rendezvous(job=self._settings.job, incarnation=member.incarnation, generation=generation)
            # A little over the lease, so that a host that is cut off from everyone is the controller's to judge.
            group.start(RendezvousStore(self._client, relay, rendezvous, BUILD_SECONDS), self._host, member.lease + 1)

    def wait_until_freed(self, timeout: float) -> None:
        """For those that were dropped. Call this without the lock, which their threads may need."""
        deadline = time.monotonic() + timeout
        for group in self._dropped:
            group.freed(max(0, deadline - time.monotonic()))


def _why_dropped(member: Member) -> str:
    for source in (member.dismissal, member.failure, member.verdict):
        if source and source.reason:
            return source.reason
    return "its generation is over"
